"""Simulators that need a virtualenv of their own, or minutes. `make proof` runs these."""

import pytest
import stacks

from tests.worker.carrying.handing_over import hand_over
from tests.worker.carrying.test_carrying import hand_over_in


@pytest.mark.parametrize(
    ("venv", "name"), [("robosuite", "lift"), ("robosuite", "randomized_lift"), ("metaworld", "reach")]
)
def test_it_is_carried_whole(venv, name):
    assert hand_over_in(venv, name) == []


def test_composer_repeats_and_its_elements_are_named():
    assert any("_mjcf_root" in name for name in hand_over(stacks.manipulation, episodes=3))
