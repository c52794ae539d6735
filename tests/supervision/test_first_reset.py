"""An env that builds its scene in reset() is admitted for what it then takes."""

import os
import signal

import numpy as np
import pytest
from chunked import Walk

import simd_client
from simd_client.text import parse_size

CONFIG = {"resources": {"memory": "700MB"}}


def scenic(megabytes):
    class Scenic(Walk):
        resets = 0

        def reset(self, **arguments):
            self.scene, self.resets = np.ones(megabytes * 10**6, np.uint8), self.resets + 1
            return super().reset(**arguments)

        def crash(self):
            np.ones(300 * 10**6, np.uint8)
            os.kill(os.getpid(), signal.SIGSEGV)

    return Scenic


def test_more_than_fit_are_refused_at_their_first_reset_and_no_other_reset_is_run(daemon):
    with daemon.make_vec(scenic(200), 4) as envs, pytest.raises(simd_client.NoCapacity, match=r"needs 2\d\d MB"):
        envs.reset()
    with daemon.make_vec(scenic(190), 2) as envs:
        assert envs.get_attr("resets") == (0, 0)
        envs.reset()
        assert envs.get_attr("resets") == (1, 1)


def test_an_evaluation_runs_as_many_as_fit(daemon):
    def policy(observations, episodes):
        return observations[:, :1]

    report = simd_client.evaluate(policy, {"a": scenic(210)}, 6, parallel=4, max_steps=2, **daemon.keywords)
    assert report.overall.errors == 0 and report.timing.instances <= 2


def test_a_crash_gives_a_peak_that_no_sample_saw(daemon):
    with daemon.make(scenic(1)) as env, pytest.raises(simd_client.SimulatorCrashed) as caught:
        env.crash()
    assert daemon.admin.instance(env.instance_id)["peak_ram_bytes"] > 300e6
    assert 300e6 < parse_size(str(caught.value).partition("peak ")[2].partition(")")[0]) < 500e6
