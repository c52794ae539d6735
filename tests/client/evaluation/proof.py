"""Real benchmarks and policies, each against its own loop. `make proof` runs these."""

import pickle
import subprocess

import numpy as np
import pytest

from tests.support.daemon import ROOT, venv_python
from tests.support.equality import assert_same
from tests.trainers.twins import run_twins

pytestmark = pytest.mark.timeout(1800)
SCRIPTS = ROOT / "tests/trainers/scripts"


def both_results(venv, folder, script, *arguments):
    local, served = ([SCRIPTS / script, *arguments, way] for way in ("local", "simd"))
    folders = run_twins(venv_python(venv), folder, local, served)
    return [pickle.loads((one / "results.pickle").read_bytes()) for one in reversed(folders)]


@pytest.mark.parametrize(("venv", "suite"), [("metaworld",) * 2, ("robosuite",) * 2, ("lerobot", "pusht")])
def test_an_evaluation_equals_a_plain_loop_through_a_kill_and_a_resume(tmp_path, venv, suite):
    served, local = both_results(venv, tmp_path, "evaluate_suite.py", suite)
    if suite == "pusht":  # Its rewards vary in their last bit, also between two plain loops.
        local = [{**episode, "reward": pytest.approx(episode["reward"], rel=1e-12)} for episode in local]
    assert served == local


def test_lerobots_policies_act_as_in_its_own_rollout(tmp_path):
    served, local = both_results("lerobot", tmp_path, "evaluate_lerobot.py")
    for name, episodes in local.items():
        assert not np.array_equal(episodes[0][0], episodes[1][0])
        assert_same([actions for actions, _ in served[name][:3]], [actions for actions, _ in episodes[:3]])
        for (actions, _), (expected, _) in zip(served[name][3:], episodes[3:], strict=True):  # In batches.
            np.testing.assert_allclose(actions, expected, rtol=1e-3, atol=1e-3, err_msg=name)


def test_openpis_client_with_its_chunk_broker_equals_a_plain_loop(tmp_path):
    assert_same(*both_results("lerobot", tmp_path, "evaluate_openpi.py"))


def test_the_successes_become_a_minari_dataset(daemon, tmp_path):
    python, minari = venv_python("lerobot"), {"MINARI_DATASETS_PATH": str(tmp_path / "datasets")}
    evaluation = f"""if True:
        import simd_client
        job = dict(action_chunk=2, success=lambda place, *_: place[0] > 0.03, out="{tmp_path}/run", quiet=True)
        report = simd_client.evaluate(lambda rows, _: [[0, 1]] * len(rows), ["CartPole-v1"], 12, **job)
        print([one["steps"] for one in report.episodes if one["success"]])"""
    steps = daemon.python(evaluation, python)
    command = [python, ROOT / "examples/rollouts_to_minari.py", tmp_path / "run", "CartPole-v1", "pole/wins-v0"]
    subprocess.run(command, env={**daemon.client_environ, **minari}, check=True)
    reading = "import minari; print([len(one.actions) for one in minari.load_dataset('pole/wins-v0')])"
    assert daemon.python(reading, python, **minari) == steps != "[]\n"
