"""What `simd check` says of `skip_unseen_frames`."""

from simd.config.models import Config
from simd.diagnostics import experiments
from simd.diagnostics.check import Check
from simd.diagnostics.experiments import Subject
from simd.simulators.gym.launcher import GymConfig
from tests.support.daemon import ENVS


def test_the_whole_check_passes_an_env_with_chunks_and_gives_the_gain():
    keys = {"action_chunk": 3, "skip_unseen_frames": True, "render_quality": "fast"}
    env = GymConfig(factory="chunked:Rolling", path=[ENVS], **keys)
    trial = Check("rolling", Config(envs={"rolling": env}), {"ends_at": 20}, steps=4)
    findings = {finding.subject: finding for finding in trial.run()}
    assert [finding for finding in findings.values() if finding.verdict == "failed"] == []
    assert "the results are the same, and chunks of 3 run" in findings["skip_unseen_frames"].detail
    assert findings["same as direct"].verdict == "ok" and trial.figures.skipping_gain > 0


def test_an_env_that_skipping_would_change_is_named(daemon, reconfigure):
    env = GymConfig(factory="chunked:Rolling", wrappers=["chunked:Glaring"], skip_unseen_frames=True)
    entries = experiments.skipping_entries(env).items()
    reconfigure({"envs": {name: one.model_dump(mode="json", exclude_unset=True) for name, one in entries}})
    finding, gain = experiments.judge_skipping(Subject("", daemon.keywords), env)
    assert (finding.verdict, gain) == ("warning", None) and "gives other results" in finding.detail
