"""Simulators that need a virtualenv of their own, or minutes. `make proof` runs these."""

import pytest
import stacks

from tests.worker.carrying.handing_over import hand_over
from tests.worker.carrying.test_carrying import hand_over_in, printed_in


@pytest.mark.parametrize(
    ("venv", "name"), [("robosuite", "lift"), ("robosuite", "randomized_lift"), ("metaworld", "reach")]
)
def test_it_is_carried_whole(venv, name):
    assert hand_over_in(venv, name) == []


def test_composer_repeats_and_its_elements_are_named():
    assert any("_mjcf_root" in name for name in hand_over(stacks.manipulation, episodes=3))


ROBOSUITES_MISSING_NAMES = """
import pkgutil, stacks
from simd.simulators.robosuite import carrying

env = stacks.lift().env
observable = next(iter(env._observables.values()))
missing = {"_sampling_timestep", "_time_since_last_sample", "_sampled", "_delayer"} - vars(observable).keys()
missing |= {"_model"} - vars(env.sim.model).keys()
for name, skipped in carrying.SKIPPED.items():
    (owner,) = (one for one in (env, observable) if isinstance(one, pkgutil.resolve_name(name)))
    missing |= skipped(owner) - vars(owner).keys()
for name in (*carrying.HANDLES, "robosuite.utils.observables.NO_DELAY"):
    pkgutil.resolve_name(name)
print(sorted(missing))
"""


def test_the_private_names_of_robosuite_exist():
    assert printed_in("robosuite", ROBOSUITES_MISSING_NAMES) == []
