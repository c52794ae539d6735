"""RLBench's own dataset layout: written by simd, and read by the stand-in's reader and by an evaluation."""

import pickle
import pickletools
import shutil
import subprocess
import sys

import numpy as np
import pytest

from simd_client import demos
from simd_client.demos import writer
from tests.launchers.rlbench.support import STANDIN
from tests.support.daemon import ROOT

READER = """
import pickle, sys
from rlbench.observation_config import ObservationConfig
from rlbench.utils import get_stored_demos
demos = get_stored_demos(-1, False, sys.argv[1], int(sys.argv[2]), sys.argv[3], ObservationConfig(), False, 0)
pickle.dump([{**vars(demo), "_observations": list(map(vars, demo))} for demo in demos], sys.stdout.buffer)
"""
POLICY = """
def policy(observations, episodes):
    assert observations["front_camera_intrinsics"].shape == (len(episodes), 3, 3)
    assert (observations["front_rgb"][..., 2] == 1).all()  # The stand-in's shade for opengl.
    reaches = [0.4 if one.task == "reach_target" else [9, -9][one.info["variation"]] for one in episodes]
    return [[0.3, reach, 1, 0, 1, 0, 0, 1, 1] for reach in reaches]  # Outside the workspace, unless it is clipped.
"""


def read_as_a_trainer(standin, name, task, variation):
    environ = {"PYTHONPATH": f"{STANDIN}:{ROOT}/tests/support", "LD_LIBRARY_PATH": str(standin.home)}
    environ.update(standin.entry(fork=name == "fork")["environment"])
    command = [sys.executable, "-c", READER, standin.dataset, str(variation), task]
    return pickle.loads(subprocess.run(command, env=environ, check=True, stdout=subprocess.PIPE).stdout)


@pytest.fixture(scope="module")
def dataset(module_daemon, shared_standin):
    """Two tasks from the fork, and a user's own from the makers' version."""
    root = shared_standin.dataset
    keywords = {"layout": "rlbench", "image_size": [8, 6], "seed": 1, **module_daemon.keywords}
    demos.collect("fork", 3, root, task="push_button", all_variations=True, parallel=2, **keywords)
    demos.collect("fork", 2, root, variation="random", **keywords)
    demos.collect("standin", 3, root, task="lab_tasks:WipeBench", all_variations=True, **keywords)
    return root


def episodes(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("*/episodes/*"))


def test_each_version_gets_the_folders_that_its_reader_knows(dataset, standin):
    assert episodes(dataset / "push_button") == [f"all_variations/episodes/episode{n}" for n in range(3)]
    assert episodes(dataset / "wipe_bench") == [f"variation{v}/episodes/episode{n}" for v, n in ("00", "01", "10")]
    stored = read_as_a_trainer(standin, "fork", "push_button", -1)
    assert [demo["variation_number"] for demo in stored] == [0, 1, 2]
    first = stored[2]["_observations"][0]
    assert first["misc"]["descriptions"][0] == "push_button 2" and first["ignore_collisions"].shape == ()
    told = pickle.loads((dataset / "wipe_bench/variation1/variation_descriptions.pkl").read_bytes())
    assert told[0] == "wipe_bench 1"


def test_the_reader_gets_back_the_images_and_state_that_were_seen(daemon, dataset, standin):
    demo = read_as_a_trainer(standin, "standin", "wipe_bench", 0)[1]
    keywords = {"task": "lab_tasks:WipeBench", "observation_mode": "dataset", "image_size": [8, 6]}
    with daemon.make("standin", camera_matrices=True, **keywords) as env:
        seen, _ = env.reset(options={"reset_to_demo": 1})
        with pytest.raises(ValueError, match="has no demo 2 of wipe_bench in variation0"):
            env.reset(options={"reset_to_demo": 2})
        with pytest.raises(ValueError, match="only the fork reads all_variations"):
            env.reset(options={"reset_to_demo": 0, "variation": "all"})
    first, last = demo["_observations"][0], demo["_observations"][-1]
    assert len(seen) == 8 + 5 * 5
    for name, value in seen.items():
        np.testing.assert_allclose({**first, **first["misc"]}[name], value, rtol=1e-6, err_msg=name)
    assert last["wrist_rgb"][0, 0, 1] == int(last["joint_positions"][0] * 200) > 0
    assert seen["front_camera_intrinsics"].diagonal().tolist() == [8, 6, 1]
    assert first["front_point_cloud"] is None and demo["random_seed"][1].dtype == np.uint32


def test_the_pickles_hold_no_image_and_nothing_that_an_old_numpy_lacks(dataset):
    data = (dataset / "push_button/all_variations/episodes/episode0/low_dim_obs.pkl").read_bytes()
    assert max(op.proto for op, _, _ in pickletools.genops(data)) <= 4
    assert b"numpy" in data and b"numpy._core" not in data and b"|u1" not in data


def test_the_papers_loop_starts_from_an_episode_of_all_variations(daemon, dataset, standin):
    stored = read_as_a_trainer(standin, "fork", "push_button", -1)
    with daemon.make("fork", task="push_button") as env:
        for number in (2, 1):
            observation, info = env.reset(options={"variation": "all", "reset_to_demo": number})
            first = stored[number]["_observations"][0]
            assert (info["variation"], info["text_descriptions"]) == (number, first["misc"]["descriptions"])
            np.testing.assert_array_equal(observation["task_low_dim_state"], np.float32(first["task_low_dim_state"]))
        with pytest.raises(ValueError, match="has no variation0 of push_button; it has all_variations"):
            env.reset(options={"reset_to_demo": 0})


def test_the_command_resumes_a_dataset_with_the_episodes_that_it_lost(daemon, dataset, tmp_path):
    folder = shutil.copytree(dataset / "wipe_bench", tmp_path / "wipe_bench")
    lost = "variation1/episodes/episode0/low_dim_obs.pkl"
    shutil.rmtree(folder / "variation1")
    (folder / ".simd-partial-7/front_rgb").mkdir(parents=True)
    kwargs = ["-k", "task=lab_tasks:WipeBench", "-k", "image_size=[8, 6]", "-k", "variation=1"]
    result = daemon.cli("demos", "standin", "-n", 2, "-o", tmp_path, "--layout", "rlbench", *kwargs)
    assert f"{folder} has 4 demos (seed 1)" in result.stdout, result.stderr
    assert (folder / lost).read_bytes() == (dataset / "wipe_bench" / lost).read_bytes()
    assert len(episodes(folder)) == 4 and not list(folder.glob(".simd-partial-*"))


def test_a_dataset_never_mixes_versions_or_layouts(daemon, dataset):
    with pytest.raises(demos.BadDemoFolder, match="fork = True, not False"):
        demos.collect("standin", 1, dataset, layout="rlbench", image_size=[8, 6], **daemon.keywords)
    with pytest.raises(demos.BadDemoFolder, match="in RLBench's own layout"):
        demos.load(dataset / "push_button")
    with pytest.raises(ValueError, match="layout must be"):
        demos.collect("standin", 1, dataset, layout="hdf5")


@pytest.mark.parametrize(("name", "error"), [("front_rgb/1.png", ConnectionError), ("../out.pkl", demos.BadDemoFolder)])
def test_an_episode_that_is_cut_short_or_misnamed_leaves_nothing(tmp_path, monkeypatch, name, error):
    def read(field, start, stop):
        if start:
            raise ConnectionError
        return np.zeros(4, np.uint8)

    monkeypatch.setattr(writer, "_PIECE_BYTES", 4)
    demo = {"files": {"front_rgb/0.png": 4, name: 4}}
    with pytest.raises(error):
        writer.write_files(tmp_path, tmp_path / "variation0/episodes/episode0", demo, read)
    assert list(tmp_path.iterdir()) == []


def test_the_example_prints_each_tasks_success_rate_through_a_crash(daemon, dataset, standin, tmp_path):
    (tmp_path / "mine.py").write_text(POLICY)
    standin.inject("segfault_in_step")
    command = [sys.executable, ROOT / "examples/rlbench_evaluate.py", "fork", "reach_target", "push_button"]
    command += ["--episodes=2", "--parallel=2", "--policy=mine:policy"]
    environ = {**daemon.client_environ, "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert [line.split()[:3] for line in result.stdout.splitlines()[1:4]] == [
        ["reach_target", "2/2", "100.0%"],
        ["push_button", "1/2", "50.0%"],
        ["All", "3/4", "75.0%"],
    ], result.stderr
    assert "SIGSEGV" in result.stderr
