"""What holds on the real simulator and on the stand-in alike."""

import gymnasium
import numpy as np
import psutil
import pytest

import simd_client
from tests.support.daemon import wait_until_gone

STATE = {
    "joint_velocities": 7,
    "joint_positions": 7,
    "joint_forces": 7,
    "gripper_open": 1,
    "gripper_pose": 7,
    "gripper_joint_positions": 2,
    "gripper_touch_forces": 6,
    "task_low_dim_state": 3,
}
STILL = np.array([0] * 7 + [0.04], np.float32)


def placement(result):
    return result[0]["task_low_dim_state"].round(4).tolist()


def test_a_state_id_has_the_keys_and_spaces_of_rlbenchs_own_wrapper(daemon, transport):
    with daemon.make("rlbench/reach_target-state-v0", transport=transport) as env:
        observation, info = env.reset(seed=0)
        assert [(key, value.shape, value.dtype) for key, value in observation.items()] == [
            (key, (size,), np.float32) for key, size in STATE.items()
        ]
        assert observation in env.observation_space
        low, high = np.float32([-0.1] * 7 + [0]), np.float32([0.1] * 7 + [0.04])
        assert env.action_space == gymnasium.spaces.Box(low, high)
        assert info["text_descriptions"] and {type(text) for text in info["text_descriptions"]} == {str}
        assert env.step(STILL)[1:] == (0.0, False, False, {"is_success": False})
        assert env.spec.nondeterministic


def test_a_vision_id_adds_the_wrappers_four_cameras(daemon):
    with daemon.make("rlbench:rlbench/push_button-vision-v0") as env:
        observation, info = env.reset()
        assert info["task"] == "push_button"
        assert list(observation)[8:] == ["left_shoulder_rgb", "right_shoulder_rgb", "wrist_rgb", "front_rgb"]
        assert env.observation_space["front_rgb"] == gymnasium.spaces.Box(0, 255, (128, 128, 3), np.uint8)
        assert observation["front_rgb"].any()
        assert daemon.admin.frame(env.instance_id).startswith(b"\x89PNG")


def test_kwargs_choose_cameras_their_sizes_and_the_state(daemon):
    cameras = {
        "front": {"depth": True, "mask": True, "image_size": (64, 48)},
        "overhead": {"rgb": False, "point_cloud": True},
        "wrist": {"rgb": False, "mask": True},
    }
    more = {"state": ["gripper_matrix"], "camera_matrices": True}
    with daemon.make("reach", cameras=cameras, image_size=32, renderer="opengl", **more) as env:
        observation, _ = env.reset()
        assert {key: value.shape for key, value in observation.items()} == {
            "gripper_matrix": (4, 4),
            "front_rgb": (48, 64, 3),
            "front_depth": (48, 64),
            "front_mask": (48, 64),
            "wrist_mask": (32, 32),
            "overhead_point_cloud": (32, 32, 3),
            **{f"{name}_camera_intrinsics": (3, 3) for name in cameras},
            **{f"{name}_camera_extrinsics": (4, 4) for name in cameras},
        }
        assert observation in env.observation_space


def test_render_gives_a_frame_and_the_time_limit_truncates(daemon):
    with daemon.make("reach", render_mode="rgb_array", render_size=[80, 60], max_episode_steps=2) as env:
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(STILL)
        env.reset()
        frame = env.render()
        assert (frame.shape, frame.dtype) == ((60, 80, 3), np.uint8) and frame.any()
        assert [env.step(STILL)[3] for _ in range(2)] == [False, True]
        assert env.spec.max_episode_steps == 2


def test_seeding_once_is_enough_even_across_recycling(daemon):
    def episodes(env, seed):
        resets = [env.reset(seed=seed), env.reset(), env.reset()]
        return [(placement(result), result[1]["variation"]) for result in resets]

    with daemon.make("reach", variation="random") as env:
        first = episodes(env, 7)
        assert len({str(place) for place, _ in first}) == 3 and len({variation for _, variation in first}) > 1
        assert episodes(env, 2**40) == episodes(env, 2**40) != first
    with daemon.make("reach", variation="random", recycle_after_episodes=2) as env:
        assert episodes(env, 7) == first
        assert daemon.admin.instance(env.instance_id)["generation"] > 1


def test_reset_options_change_task_and_variation_for_an_episode_with_no_relaunch(daemon):
    with daemon.make("reach", task_state_size=200) as env:
        pid = daemon.admin.instance(env.instance_id)["pid"]
        _, usual = env.reset()
        assert env.reset(options={"variation": 3})[1]["text_descriptions"][0] != usual["text_descriptions"][0]
        observation, info = env.reset(options={"task": "stack_blocks", "variation": 59})
        assert (info["task"], info["variation"], env.variation_count) == ("stack_blocks", 59, 60)
        assert observation in env.observation_space and not observation["task_low_dim_state"][140:].any()
        env.step(STILL)
        assert env.reset()[1]["text_descriptions"][0] == usual["text_descriptions"][0]
        assert daemon.admin.instance(env.instance_id)["pid"] == pid


def test_the_task_and_variation_attributes_last_and_outlive_a_crash(daemon):
    with daemon.make("reach") as env:
        env.task, env.variation = "push_button", 5
        env.reset()
        psutil.Process(daemon.admin.instance(env.instance_id)["pid"]).kill()
        with pytest.raises(simd_client.SimulatorCrashed):
            env.step(STILL)
        _, info = env.reset()
        assert (info["task"], info["variation"]) == ("push_button", 5)


def test_a_bad_reset_option_or_action_is_refused_before_it_touches_the_scene(daemon, transport):
    with daemon.make("reach", transport=transport) as env:
        for options, cause in [
            ({"variation": -1}, "-1 is not a variation"),
            ({"variation": 20}, "TaskEnvironmentError.*only 20 variations"),
            ({"task": "reach_targt"}, "Did you mean reach_target"),
            ({"task": "../reach_target"}, "not the name of a task"),
            ({"varation": 1}, "unknown reset option varation"),
            ({"reset_to_demo": -1}, "takes the `start` of a collected episode"),
            ({"reset_to_demo": 0}, "only where the config names a dataset_root"),
        ]:
            with pytest.raises(simd_client.RemoteError, match=cause):
                env.reset(options=options)
        assert env.reset()[1]["task"] == "reach_target"
        before = env.reset(seed=0)[0]["joint_positions"]
        for action in (np.full(8, np.nan), np.full(8, np.inf), np.full(8, 1e300), np.full(9, 0.1), "up", None):
            with pytest.raises(simd_client.RemoteError) as raised:
                env.step(action)
            assert raised.value.remote_type == "InvalidActionError"
        np.testing.assert_allclose(env.step(STILL.tolist())[0]["joint_positions"], before, atol=0.01)
        assert daemon.admin.instance(env.instance_id)["generation"] == 1


def test_rlbenchs_own_invalid_action_error_arrives_and_the_episode_goes_on(daemon):
    with daemon.make("reach", arm_action_mode="ee_pose_planning") as env:
        pose = env.reset(seed=0)[0]["gripper_pose"]
        with pytest.raises(simd_client.RemoteError, match="non unit quaternion") as raised:
            env.step([*pose[:3], 0, 0, 0, 2, 1])
        assert raised.value.remote_type == "InvalidActionError"
        assert "arm_action_modes.py" in raised.value.remote_traceback
        target = pose - [0, 0, 0.05, 0, 0, 0, 0]
        np.testing.assert_allclose(env.step([*target, 1])[0]["gripper_pose"][:3], target[:3], atol=0.02)
        assert daemon.admin.instance(env.instance_id)["generation"] == 1


@pytest.mark.parametrize(
    ("kwargs", "action", "high"),
    [
        ({"arm_action_mode": "joint_velocity"}, [0.1] * 7 + [1], [1] * 8),
        ({"arm_action_mode": "joint_torque", "action_high": [5] * 8}, [0] * 7 + [1], [5] * 8),
        ({"robot": "ur5"}, [0.01] * 6 + [1], [0.1] * 6 + [1]),
        ({"gripper_action_mode": {"name": "joint_position"}}, STILL, [0.1] * 7 + [0.04]),
        (
            {"arm_action_mode": {"name": "ee_pose_ik", "absolute_mode": False, "normalize_quaternion": True}},
            [0, 0, -0.01, 0, 0, 0, 0.5, 1],
            [0.1] * 3 + [1] * 5,
        ),
        (
            {"arm_action_mode": {"name": "er_joint_ik", "absolute_mode": False, "frame": "world"}},
            [0, 0, -0.01, 0, 0, 0, 1, 0, 1],
            [0.1] * 3 + [1] * 4 + [0.1, 1],
        ),
    ],
)
def test_each_action_mode_has_bounds_and_takes_a_step(daemon, kwargs, action, high):
    with daemon.make("reach", **kwargs) as env:
        np.testing.assert_array_equal(env.action_space.high, np.float32(high))
        assert np.float32(action) in env.action_space
        env.reset(seed=0)
        assert env.step(action)[0] in env.observation_space


def test_a_shaped_reward_is_passed_on(daemon):
    with daemon.make("reach", shaped_rewards=True, static_positions=True, arm_max_velocity=2) as env:
        env.reset()
        assert env.step(STILL)[1] < 0


def test_an_instance_opens_no_port_and_sigterm_ends_it(daemon):
    with daemon.make("reach") as env:
        env.reset()
        worker = psutil.Process(daemon.admin.instance(env.instance_id)["pid"])
        assert [socket for socket in worker.net_connections("inet") if socket.status == "LISTEN"] == []
        worker.terminate()
        wait_until_gone([worker])
        with pytest.raises(simd_client.SimulatorCrashed, match="SIGTERM"):
            env.step(STILL)


@pytest.mark.proof
@pytest.mark.timeout(600)
def test_24_training_instances_and_an_evaluation_instance_each_talk_to_their_own(daemon):
    before = set(daemon.processes())  # Another file's plain env may have left a template.
    envs = daemon.make_vec("reach", 24, task="stack_blocks")
    try:
        with daemon.make("reach", task="stack_blocks", variation=59) as evaluation:
            envs.set_attr("variation", list(range(24)))
            observations, infos = envs.reset(seed=100)
            assert list(infos["variation"]) == list(range(24))
            assert len(np.unique(observations["task_low_dim_state"], axis=0)) == 24
            alone, _ = evaluation.reset(seed=105, options={"variation": 5})
            np.testing.assert_allclose(alone["task_low_dim_state"], observations["task_low_dim_state"][5], atol=0.01)

            actions = np.tile(STILL, (24, 1))
            actions[:, 0] = np.resize([0.05, -0.05, -0.05], 24)
            moved = envs.step(actions)[0]["joint_positions"] - observations["joint_positions"]
            np.testing.assert_array_equal(np.sign(moved[:, 0]), np.sign(actions[:, 0]))

            workers = [psutil.Process(instance["pid"]).environ() for instance in daemon.admin.instances()]
            assert len({worker["DISPLAY"] for worker in workers}) == 25
            assert len({worker["COPPELIASIM_ROOT"] for worker in workers}) == 25
            processes = set(daemon.processes()) - before
    finally:
        envs.close()
    wait_until_gone(processes)


def test_a_number_of_envs_for_each_process_is_refused_and_auto_gives_a_process_each(daemon):
    with pytest.raises(simd_client.SpawnFailed, match="one simulator for each process"):
        daemon.make_vec("standin", 2, envs_per_process=2)
    with daemon.make_vec("standin", 2, envs_per_process="auto"):
        assert len({instance["pid"] for instance in daemon.admin.instances()}) == 2
