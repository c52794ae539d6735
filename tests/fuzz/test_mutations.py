"""A quick, seeded stand-in for `make fuzz`."""

import random

import pytest

from tests.fuzz.mutations import change_bytes, change_layout
from tests.fuzz.targets import TARGETS, is_read, watching


@pytest.mark.parametrize("name", TARGETS)
def test_a_changed_input_is_read_or_refused_clearly(name):
    target, draws = TARGETS[name], random.Random(0)
    with watching():
        assert all(is_read(target, seed) for seed in target.seeds)
        for _ in range(400):
            change = draws.choice([change_bytes, change_layout]) if target.has_layout else change_bytes
            is_read(target, change(draws.choice(target.seeds), draws))
