"""The main job in the Pythons that labs have, each with a private daemon of that Python."""

import json
import subprocess
import sys

import pytest

from tests.support.daemon import ROOT, venv_python

SOURCE = f"{ROOT}:{ROOT / 'clients'}"
WITHOUT_LINUX_NAMES = """
import fcntl, os, signal
for module in (os, fcntl, signal):
    for name in dir(module):
        if any(part in name.lower() for part in ("memfd", "mfd_", "pidfd", "seal", "unshare", "setns")):
            delattr(module, name)
"""
CONDA = ROOT / ".venvs/conda/bin/python"


def run(node, python, *arguments, **environ):
    environ = {**node.environ, "PYTHONPATH": f"{node.environ['PYTHONPATH']}:{SOURCE}", **environ}
    done = subprocess.run([python, *arguments], env=environ, cwd=node.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_all_works(node, python, **environ):
    run(node, python, ROOT / "tests/labs/main_job.py", **environ)
    findings = json.loads(run(node, python, "-m", "simd", "doctor", "--json"))["findings"]
    assert [finding["verdict"] for finding in findings if finding["subject"] == "worker"] == ["ok"]


def test_a_python_that_was_built_without_linuxs_names(node):
    with open(node.folder / "site/sitecustomize.py", "a") as file:
        file.write(WITHOUT_LINUX_NAMES)
    run(node, sys.executable, ROOT / "tests/labs/main_job.py")


@pytest.mark.skipif(not CONDA.exists(), reason="neither micromamba nor conda was on PATH")
def test_a_conda_environment(node):
    assert_all_works(node, CONDA)


def test_the_lowest_declared_versions_which_have_gymnasium_029(node):
    python = venv_python("lowest")
    assert run(node, python, "-c", "import gymnasium; print(gymnasium.__version__)") == "0.29.1\n"
    assert_all_works(node, python, ENV_ID="HalfCheetah-v4")
    assert "Usage" in run(node, python, "-m", "simd", "ps", "--help")


def test_the_lowest_declared_stable_baselines3(daemon):
    code = """
import sys, unittest.mock
sys.modules["matplotlib"] = sys.modules["matplotlib.figure"] = unittest.mock.Mock()  # Only its logger imports them.
import gymnasium, numpy, stable_baselines3, simd_client.sb3
assert stable_baselines3.__version__ == "2.4.0"
wider = lambda: gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), numpy.float64, None)
envs = simd_client.sb3.SubprocVecEnv([wider] * 2)
assert envs.reset().dtype == envs.step([0, 1])[0].dtype == numpy.float64
"""
    daemon.python(code, PYTHONPATH=str(ROOT / ".venvs/lowest-sb3"))


def test_a_client_and_its_workers_on_python_38(start_daemon):
    """Its callables need workers of its own version, which a table's `python` gives."""
    python = venv_python("old")
    code = f"""
import gymnasium, simd_client
from tests.labs.main_job import episodes, make_env, readme_example
from tests.support.equality import assert_same
readme_example({{"id": "CartPole-v1", "python": {python!r}}}, allow_pickle=True)
served = simd_client.AsyncVectorEnv([{{"factory": make_env, "python": {python!r}}}] * 2)
assert_same(episodes(served), episodes(gymnasium.vector.AsyncVectorEnv([make_env] * 2)))
"""
    start_daemon().python(code, python, PYTHONPATH=SOURCE)


def test_simd_run_on_gymnasium_029_gives_what_its_own_classes_give(node):
    script = node.folder / "train.py"
    script.write_text("""
import pickle, sys, gymnasium
from tests.labs.main_job import episodes, make_env
kinds = (gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv)
served = [kind([make_env] * 2, None, None) for kind in kinds]
served.append(gymnasium.wrappers.VectorListInfo(gymnasium.vector.make("CartPole-v1", 2, asynchronous=False)))
served.append(gymnasium.vector.VectorEnvWrapper(kinds[0]([make_env] * 2)))
with open(sys.argv[1], "wb") as file:
    pickle.dump([episodes(envs) for envs in served], file)
print(*(hasattr(envs, "instance_ids") for envs in served))
""")
    python = venv_python("lowest")
    assert run(node, python, script, "local") == "False False False False\n"
    assert run(node, python, "-m", "simd", "run", "--sync", script, "served") == "True True True True\n"
    compare = "from tests.support.equality import assert_same as s; import pickle as p"
    run(node, python, "-c", f"{compare}; s(*(p.load(open(name, 'rb')) for name in ('served', 'local')))")
