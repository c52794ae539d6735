"""Other people's simulators under kills and a load, each against a local run. `make proof` runs these."""

import json
import os
import signal
import subprocess
import warnings
from pathlib import Path

import pytest
import third_party

import simd_client
from tests.support.daemon import ENVS, ROOT, venv_python

pytestmark = pytest.mark.timeout(900)
VULKAN = {"VK_ICD_FILENAMES": ":".join(map(str, ROOT.glob(".venvs/lavapipe/share/vulkan/icd.d/*.json")))}


def python_for(name):
    return venv_python("maniskill" if name in ("cube", "recorded") else "third-party")


def locally(folder, name, *arguments):
    environ = {**os.environ, **VULKAN, "PYTHONPATH": str(ENVS), "OMP_NUM_THREADS": "1"}
    command = [python_for(name), "-m", "third_party", name, *arguments]
    result = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(next(line for line in reversed(result.stdout.splitlines()) if line[:2] in ('["', '{"')))


def served(daemon, folder, name, faults):
    """Returns the run's digests, and its warnings."""

    def harm(env, episode, step):
        fault = faults.pop((episode, step), None)
        if fault == "kill":
            daemon.signal_worker(env.instance_id)
        elif fault == "kill its child":
            os.kill(daemon.tree(env.instance_id)[1].children()[0].pid, signal.SIGKILL)
        elif fault == "save":
            simd_client.save(env), simd_client.save(env, check=True)
        elif fault == "load":
            with env:
                data = simd_client.save(env)
            return simd_client.load(data, allow_pickle=True, **daemon.keywords)
        return env

    table = {"factory": f"third_party:{name}", "python": python_for(name), "cwd": folder, "environment": VULKAN}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        record = third_party.play(daemon.make(table, on_crash="replay"), name, harm)
    told = [str(warning.message) for warning in caught if warning.category is simd_client.SimdWarning]
    print(*told, sep="\n")
    assert not faults
    return record, told


@pytest.mark.parametrize("name", ["walker", "panda", "highway", "doom", "traffic", "grid", "push_t"])
def test_kills_and_a_load_change_no_result(daemon, tmp_path, name):
    faults = {(2, 1): "kill", (3, 1): "load", (4, 0): "kill its child" if name in ("doom", "traffic") else "kill"}
    before = set(Path("/dev/shm").glob("ViZDoom*"))
    record, told = served(daemon, tmp_path, name, faults)
    assert record == locally(tmp_path, name)
    assert sum("has replayed env 0 exactly" in text for text in told) == 2
    assert set(Path("/dev/shm").glob("ViZDoom*")) <= before


@pytest.mark.parametrize("faults", [{(2, 9): "save"}, {(2, 9): "kill", (4, 3): "load"}], ids=["save", "kill and load"])
def test_maniskills_results_and_its_recording_are_as_with_no_fault(daemon, tmp_path, faults):
    local, remote = tmp_path / "local", tmp_path / "served"
    local.mkdir(), remote.mkdir()
    record, told = served(daemon, remote, "cube", dict(faults))
    assert record == locally(local, "cube")
    episodes = locally(local, "recorded", remote)
    assert len(episodes) == third_party.EPISODES and episodes == locally(local, "recorded", local)
    assert all(any(path.name in text for text in told) for path in remote.glob("recorded/*before-restart*"))
