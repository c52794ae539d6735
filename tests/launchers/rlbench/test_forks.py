"""The fork that PerAct and RVT use, and what papers need of either version."""

import numpy as np
import pytest

import simd_client
from simd_client import demos

UPRIGHT = [0, 1, 0, 0]


def test_planning_on_the_fork_takes_the_ninth_number(daemon):
    arm = {"name": "ee_pose_planning", "frame": "world", "clip_to_workspace": True}
    state = ["gripper_pose", "ignore_collisions"]
    with daemon.make("fork", arm_action_mode=arm, state=state, on_invalid_action="terminate") as env:
        assert (env.action_space.shape, env.action_space.low[8], env.action_space.high[8]) == ((9,), 0, 1)
        assert env.reset()[0]["ignore_collisions"].shape == (1,)
        for ignore in (0, 1):
            observation, _, terminated, _, _ = env.step([5, 0, 1, *UPRIGHT, 1, ignore])
            assert env.get_wrapper_attr("task_env._scene.ignored_collisions") is bool(ignore)
        assert not terminated and observation["gripper_pose"][:3] == pytest.approx([2, 0, 1])
        with pytest.raises(simd_client.RemoteError, match=r"shape must be \(9,\).*ignore_collisions"):
            env.step([0, 0, 1, *UPRIGHT, 1])
        with pytest.raises(ValueError, match="Did you mean stack_blocks"):
            env.task = "stack_block"


@pytest.mark.parametrize(
    ("kwargs", "action", "moved"),
    [
        ({}, [0.1] * 7 + [1], "joint_positions"),
        (
            {"arm_action_mode": {"name": "ee_pose_ik", "absolute_mode": False, "frame": "ee"}},
            [0.1, 0, 0, *UPRIGHT, 1],
            "gripper_pose",
        ),
    ],
)
def test_the_forks_other_modes_work_though_its_own_pairing_breaks_them(daemon, kwargs, action, moved):
    with daemon.make("fork", **kwargs) as env:
        before = env.reset()[0][moved][0]
        assert np.float32(action) in env.action_space
        assert env.step(action)[0][moved][0] == pytest.approx(before + 0.1)


def test_what_a_version_lacks_fails_the_start_by_name(daemon):
    lacking = {"arm_action_mode": "er_joint_ik", "gripper_action_mode": "joint_position", "arm_max_velocity": 2}
    with pytest.raises(simd_client.SpawnFailed, match=r"fork.*has no.*er_joint_ik.*joint_position.*arm_max_velocity"):
        daemon.make("fork", **lacking)
    with pytest.raises(simd_client.SpawnFailed, match=r"makers.*has no.*ignore_collisions"):
        daemon.make("standin", state=["ignore_collisions"])


def test_a_demo_of_the_fork_is_recorded_and_its_start_replayed(daemon, standin, tmp_path):
    standin.inject("bad_demo")
    reports = []
    (episode,) = demos.collect("fork", 1, tmp_path, variation=3, progress=reports.append, **daemon.keywords)
    assert "Could not get a path for waypoint 0." in reports[1].problem
    assert episode.variation == 3 and episode["ignore_collisions"].shape == (episode.length,)
    with daemon.make("fork") as env:
        assert env.reset(options={"reset_to_demo": episode.start})[1]["text_descriptions"] == episode.descriptions


def test_is_success_tells_a_solved_task_from_a_lost_one_whatever_the_reward(daemon):
    with daemon.make("standin", arm_action_mode="joint_position", shaped_rewards=True) as env:
        for joints, outcome in [([0.5, 0], (False, False)), ([1.5, 0], (True, True)), ([3, -2], (True, False))]:
            assert env.reset()[1]["is_success"] is False
            _, _, terminated, _, info = env.step([*joints, 0, 0, 0, 0, 0, 1])
            assert (terminated, info["is_success"]) == outcome and type(info["is_success"]) is bool


def test_an_invalid_action_can_end_the_episode_as_a_failure(daemon, standin):
    with daemon.make("standin", arm_action_mode="ee_pose_planning", on_invalid_action="terminate") as env:
        for position, cause in [(5, "outside of the workspace"), (np.nan, "NaN"), (0, "no solution")]:
            env.reset()
            last = env.step([0.1, 0, 1, *UPRIGHT, 1])[0]
            standin.inject("no_ik", position == 0)
            observation, *outcome, info = env.step([position, 0, 1, *UPRIGHT, 1])
            assert outcome == [0.0, True, False] and not info["is_success"] and cause in info["invalid_action"]
            np.testing.assert_equal(observation, last)


def test_a_task_may_be_a_class_outside_rlbench_but_a_reset_option_imports_nothing(daemon):
    with daemon.make("standin") as env:
        with pytest.raises(ValueError, match="a reset option imports nothing"):
            env.reset(options={"task": "lab_tasks:WipeBench"})
        for name, cause in [
            ("no_such_module:Wipe", "No module named 'no_such_module'"),
            ("lab_tasks:Wipe", "lab_tasks has no subclass of RLBench's Task named Wipe"),
            ("pathlib:Path", "pathlib has no subclass"),
        ]:
            with pytest.raises(ValueError, match=cause):
                env.task = name
        env.task = "lab_tasks:WipeBench"
        _, info = env.reset(options={"task": "lab_tasks:WipeBench", "variation": 1})
        assert (info["task"], info["text_descriptions"][0]) == ("lab_tasks:WipeBench", "wipe_bench 1")
