"""Real trainers and suites, each against its local twin. `make proof` runs these; `make test` does not collect them."""

import io
import os
import pickle
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

from tests.support.daemon import ROOT, venv_python
from tests.support.equality import assert_same
from tests.trainers.twins import run_twins

pytestmark = pytest.mark.timeout(900)
SCRIPTS = Path(__file__).with_name("scripts")
ZOO = ["-m", "rl_zoo3.train", "--seed=1", "--eval-episodes=1", "--num-threads=1"]


def weights(folder):
    (saved,) = folder.glob("logs/*/*/*-v?.zip")
    with zipfile.ZipFile(saved) as archive:
        return {name: value.numpy() for name, value in torch.load(io.BytesIO(archive.read("policy.pth"))).items()}


def assert_zoo_learns_the_same(folder, arguments, tuned):
    local, served = run_twins(venv_python("torch"), folder, arguments, [*arguments, "simd_client.takeover"])
    assert tuned in next(served.glob("logs/*/*/*/config.yml")).read_text()
    assert_same(weights(served), weights(local))


def test_zoos_ppo_keeps_its_tuned_settings_and_learns_the_same_weights(tmp_path):
    arguments = [*ZOO, "--algo=ppo", "--env=HalfCheetah-v4", "--n-timesteps=1024", "--gym-packages", "gymnasium"]
    assert_zoo_learns_the_same(tmp_path, arguments, "2.0633e-05")


def test_zoos_her_learns_the_same_weights(tmp_path):
    # Zoo's settings are keyed by a version of the env that no longer exists.
    (tuned,) = ROOT.glob(".venvs/torch/lib/*/site-packages/rl_zoo3/hyperparams/tqc.yml")
    (tmp_path / "her.yml").write_text(yaml.dump({"FetchReach-v4": yaml.safe_load(tuned.read_text())["FetchReach-v1"]}))
    arguments = [*ZOO, "--algo=tqc", "--env=FetchReach-v4", "--n-timesteps=1100", f"--conf-file={tmp_path}/her.yml"]
    assert_zoo_learns_the_same(tmp_path, [*arguments, "--gym-packages", "gymnasium_robotics"], "HerReplayBuffer")


def test_skipping_keeps_to_robosuites_sampling_rates_and_delays(tmp_path):
    command = [venv_python("robosuite"), SCRIPTS / "robosuite_skipping.py"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "SIMD_AUTOSTART": "1"}, check=True)


def assert_same_results(local, served):
    assert_same(*(pickle.loads((folder / "results.pickle").read_bytes()) for folder in (served, local)))


@pytest.mark.parametrize(
    ("venv", "name"),
    [
        ("torch", "torchrl_collect"),
        ("metaworld", "metaworld_tasks"),
        ("robosuite", "robosuite_lift"),
        ("robosuite", "robosuite_bare"),
    ],
)
def test_a_script_that_changes_one_line_gets_the_same_data(tmp_path, venv, name):
    script = SCRIPTS / f"{name}.py"
    assert_same_results(*run_twins(venv_python(venv), tmp_path, [script, "local"], [script, "simd"]))


def test_metaworlds_mt10_gives_the_same_data_unchanged(tmp_path):
    script = SCRIPTS / "metaworld_mt10.py"
    assert_same_results(*run_twins(venv_python("metaworld"), tmp_path, [script], ["-m", "simd", "run", script]))
