"""Config entries, ids, and the advice for an install that is missing or incomplete."""

from pathlib import Path

import pytest

from simd.config import loader
from simd.errors import SetupError, SpawnFailed
from simd.simulators.launchers import ENV_TYPES, LAUNCHERS
from simd.simulators.rlbench.launcher import RLBenchConfig
from simd.supervision import spawn_request
from tests.launchers.rlbench.support import Standin

LAUNCHER = LAUNCHERS["rlbench"]


@pytest.fixture(autouse=True)
def no_install(monkeypatch):
    monkeypatch.delenv("COPPELIASIM_ROOT", raising=False)


def parse(**envs):
    entries = {name: {"simulator": "rlbench", **entry} for name, entry in envs.items()}
    return loader.parse({"envs": entries}, ENV_TYPES, "simd.toml", Path("/"))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"variation": -1}, "variation: -1 is not a variation"),
        ({"variation": True}, "variation: True is not a variation"),
        ({"robot": "pandas"}, "robot: 'pandas' is unknown; did you mean 'panda'"),
        ({"cameras": ["top"]}, "cameras: 'top' is unknown; choose from left_shoulder"),
        ({"cameras": {"front": {"dept": True}}}, "cameras: front: dept: unknown key; did you mean 'depth'"),
        ({"image_size": [0, 64]}, "image_size: 0 is not a whole number from 1 up"),
        ({"image_size": [64, 64, 3]}, r"is not a side, or \[width, height\]"),
        ({"render_mode": "human"}, "choose from rgb_array"),
        ({"arm_action_mode": {"frame": "ee"}}, "give a `name`"),
        ({"arm_action_mode": {"name": "joint_velocity", "frame": "ee"}}, "frame: unknown key"),
        ({"arm_action_mode": {"name": "er_joint_ik", "commanded_joints": []}}, "at least one joint"),
        ({"gripper_action_mode": {"name": "joint_position", "absolute_mode": False}}, "RLBench ignores"),
        ({"arm_action_mode": {"name": "ee_pose_ik", "frame": "ee", "clip_to_workspace": True}}, "absolute poses"),
        ({"on_invalid_action": "ignore"}, "choose from raise, terminate"),
        ({"task": "my tasks:Wipe"}, "not the name of a task"),
        ({"state": []}, "nothing to observe"),
        ({"kwargs": {"shaped_rewards": "yes"}}, "shaped_rewards: 'yes' is not true or false"),
    ],
)
def test_a_bad_setting_is_refused_when_the_config_is_read(entry, cause):
    with pytest.raises(SetupError, match=f"simd.toml: envs.reach.*{cause}"):
        parse(reach=entry)


def test_an_id_takes_the_install_and_limits_of_an_entry_but_not_its_scene():
    config = parse(
        other={"home": "/opt/other"},
        rlbench={"home": "/opt/sim", "python": "/opt/bin/python", "memory_limit": "1GB", "robot": "ur5"},
    )
    env = LAUNCHER.resolve("rlbench/close_jar-vision-v0", config)
    assert (env.home, env.python, env.memory_limit) == (Path("/opt/sim"), "/opt/bin/python", 10**9)
    assert (env.task, env.observation_mode, env.robot) == ("close_jar", "vision", None)
    assert LAUNCHER.resolve("rlbench/close_jar-depth-v0", config) is None


def test_an_id_with_no_install_fails_with_advice():
    with pytest.raises(SpawnFailed, match=r"no CoppeliaSim install is named.*4\.1\.0.*`home`"):
        spawn_request.resolve(spawn_request.SpawnRequest(env="rlbench/reach_target-state-v0"), parse())


def test_check_tells_what_is_wrong_with_an_install_and_how_to_mend_it(tmp_path, monkeypatch):
    home = Standin(tmp_path).home
    assert LAUNCHER.check(RLBenchConfig()).state == "undetected"
    assert "does not exist" in LAUNCHER.check(RLBenchConfig(home=tmp_path / "nowhere")).detail
    assert LAUNCHER.check(RLBenchConfig(home=tmp_path)).remedy == f'Set home = "{home}".'
    monkeypatch.setenv("COPPELIASIM_ROOT", str(home))
    assert LAUNCHER.check(RLBenchConfig()).state == "healthy"
    assert "not on PATH" in LAUNCHER.check(RLBenchConfig(prefix="no-such-vglrun")).detail

    moved = home.rename(tmp_path / "moved")
    assert LAUNCHER.check(RLBenchConfig(home=moved)).state == "healthy"
    (moved / "simAddOnScript_PyRep.lua").unlink()
    health = LAUNCHER.check(RLBenchConfig(home=moved, python="/opt/bin/python"))
    assert health.state == "unhealthy" and "lacks simAddOnScript_PyRep.lua" in health.detail
    assert f"rm {moved}/libcoppeliaSim.so.1; COPPELIASIM_ROOT={moved} /opt/bin/python -m pip" in health.remedy
