"""What `simd check` says of `skip_unseen_frames`."""

import pytest

from simd.config.models import Config
from simd.diagnostics import experiments
from simd.diagnostics.check import Check
from simd.diagnostics.experiments import Subject
from simd.simulators.gym.launcher import GymConfig
from tests.support.daemon import ENVS


@pytest.fixture
def judge(daemon, reconfigure):
    def judge(**table):
        env = GymConfig(**table)
        entries, form = experiments.skipping_entries(env).items(), {"exclude_unset": True, "exclude_none": True}
        reconfigure({"envs": {name: one.model_dump(mode="json", **form) for name, one in entries}})
        return experiments.judge_skipping(Subject("", daemon.keywords), env)

    return judge


@pytest.mark.proof
def test_the_whole_check_passes_an_env_with_chunks_and_gives_the_gain():
    keys = {"action_chunk": 3, "skip_unseen_frames": True, "render_quality": "fast"}
    env = GymConfig(factory="chunked:Rolling", path=[ENVS], **keys)
    trial = Check("rolling", Config(envs={"rolling": env}), {"ends_at": 20}, steps=4)
    findings = {finding.subject: finding for finding in trial.run()}
    assert [finding for finding in findings.values() if finding.verdict == "failed"] == []
    assert "the results are the same, and chunks of 3 run" in findings["skip_unseen_frames"].detail
    assert findings["same as direct"].verdict == "ok" and trial.figures.skipping_gain > 0


def test_an_env_that_skipping_would_change_is_named(judge):
    finding, gain = judge(factory="chunked:Rolling", wrappers=["chunked:Glaring"], skip_unseen_frames=True)
    assert (finding.verdict, gain) == ("warning", None) and "gives other results" in finding.detail


@pytest.mark.parametrize(("is_asked_for", "verdict"), [(False, "absent"), (True, "warning")])
def test_an_env_that_draws_its_own_frames_is_given_no_gain(judge, is_asked_for, verdict):
    finding, gain = judge(id="CartPole-v1", pixels=True, skip_unseen_frames=is_asked_for)
    assert (finding.verdict, gain) == (verdict, None) and "nothing was skipped" in finding.detail


def test_frames_that_a_repeated_action_skips_count_too(judge):
    finding, gain = judge(factory="chunked:Rolling", action_repeat=3, skip_unseen_frames=True)
    assert finding.verdict == "ok" and "repeats of 3 run" in finding.detail and gain > 0
