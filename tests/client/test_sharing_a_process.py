"""Several envs in one process."""

import functools
import gc
import random

import gymnasium
import mujoco
import numpy as np
import probes
import pytest
import scenes
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from misbehaving import FINE, HOLD_GIL, SEGFAULT

import simd_client
from simd.host.cgroups import usable_cores
from simd.supervision.policy import group_sizes
from tests.client.test_vector import rollout
from tests.support.equality import assert_same

COUNTER, MISBEHAVING = "probes:Counter-v0", "misbehaving:Misbehaving-v0"
BALL = {"id": "scenes:Ball-v0", "pixels": True, "kwargs": {"colour": [0, 1, 0]}}
CONFIG = {
    "envs": {
        "pairs": {"id": COUNTER, "envs_per_process": 2},
        "balls": BALL,
        "osmesa-balls": {**BALL, "gl": "osmesa"},
    }
}


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v5", "stateful:Workshop-v0", "probes:Noise-v0"])
def test_output_equals_sync_vector_envs(daemon, transport, mode, env_id):
    remote = daemon.make_vec(env_id, 5, autoreset_mode=mode, envs_per_process=3, transport=transport)
    local = SyncVectorEnv([lambda: gymnasium.make(env_id)] * 5, autoreset_mode=mode)
    assert_same(rollout(remote, 60), rollout(local, 60))


def test_each_env_keeps_its_id_and_memory_is_counted_once(daemon):
    with daemon.make_vec(COUNTER, 5, envs_per_process=3, memory="50MB") as envs:
        envs.reset()
        envs.send([0], [1])
        envs.recv()
        instances = [daemon.admin.instance(instance_id) for instance_id in envs.instance_ids]
        assert envs.call("pid") == tuple(instance["pid"] for instance in instances)
        assert [(one["envs_in_process"], one["steps"]) for one in instances] == [(3, 0), (3, 1), (3, 0), (2, 0), (2, 0)]
        assert instances[0]["ram_bytes"] == instances[0]["process_ram_bytes"] // 3
        assert daemon.admin.status()["memory"]["reserved_bytes"] == 250 * 10**6


def test_auto_gives_a_process_to_each_core(daemon):
    with daemon.make_vec(COUNTER, 7, envs_per_process="auto") as envs:
        assert len(set(envs.call("pid"))) == min(usable_cores(), 7)


def test_the_config_sets_the_default_and_the_most(daemon):
    with daemon.make_vec("pairs", 4) as envs, daemon.make_vec("pairs", 2, envs_per_process=1) as apart:
        assert (len(set(envs.call("pid"))), len(set(apart.call("pid")))) == (2, 2)
    with pytest.warns(simd_client.SimdWarning, match="operator's 2"):
        daemon.make_vec("pairs", 4, envs_per_process=4).close()
    assert {instance["envs_in_process"] for instance in daemon.admin.spawn("pairs", 2)} == {1}


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "many"])
def test_a_wrong_number_is_named(daemon, value):
    with pytest.raises(simd_client.SimdError, match=r"envs_per_process.*whole number from 1 up"):
        daemon.make_vec(COUNTER, 2, envs_per_process=value)


def test_an_exception_is_the_envs_own(daemon, transport):
    with daemon.make_vec("probes:Arm-v0", 3, envs_per_process=3, transport=transport) as envs:
        envs.reset()
        with pytest.raises(simd_client.RemoteError, match=f"in instance {envs.instance_ids[1]}") as caught:
            envs.step(np.array([1, 9, 1]))
        assert caught.value.indices == [1] and list(envs.step(np.zeros(3, int))[0][:, 0]) == [2, 1, 2]


@pytest.mark.parametrize(
    ("action", "error"), [(SEGFAULT, simd_client.SimulatorCrashed), (HOLD_GIL, simd_client.SimulatorTimeout)]
)
def test_a_loss_takes_the_envs_of_one_process_and_names_the_one_that_ran(daemon, transport, action, error):
    with daemon.make_vec(MISBEHAVING, 4, envs_per_process=2, step_timeout=0.5, transport=transport) as envs:
        envs.reset()
        with pytest.raises(error, match=f"instance {envs.instance_ids[3]}, in one process with 1 more") as caught:
            envs.step(np.array([FINE, FINE, FINE, action]))
        assert (caught.value.indices, caught.value.instance_id) == ([2, 3], envs.instance_ids[3])
        assert list(envs.step(np.zeros(4, int))[0][:, 0]) == [2, 2, 0, 0]


def test_the_step_timeout_is_for_each_env(daemon):
    with daemon.make_vec(COUNTER, 12, step_seconds=0.15, envs_per_process=12, step_timeout=1.2) as envs:
        envs.reset()
        assert list(envs.step(np.zeros(12, int))[0][:, 0]) == [1] * 12


@pytest.mark.parametrize(("on_crash", "lengths"), [("raise", [3, 3]), ("replay", [3, 7])])
def test_a_shared_process_is_recycled_when_all_reset_together_or_can_be_replayed(daemon, on_crash, lengths):
    local = SyncVectorEnv([lambda: gymnasium.make(COUNTER)] * 2)
    remote = daemon.make_vec(COUNTER, 2, envs_per_process=2, recycle_after_episodes=2, on_crash=on_crash)
    for envs in (remote, local):
        envs.set_attr("length", lengths)
    assert_same(*([result[:-1] for result in rollout(envs, 25)] for envs in (remote, local)))
    assert daemon.admin.instance(remote.instance_ids[1])["generation"] >= 3


@pytest.mark.parametrize("name", ["balls", "osmesa-balls"])
def test_frames_equal_those_of_envs_that_are_alone_also_after_a_neighbour_closes(daemon, name):
    def run(envs_per_process):
        venv = simd_client.sb3.make_vec_env(name, 3, seed=0, envs_per_process=envs_per_process, **daemon.keywords)
        venv.env_method("set_wrapper_attr", "model.geom_rgba", np.array([[1, 0, 0, 1.0]]), indices=1)
        frames = [venv.reset(), *(venv.step(np.array([[0.1], [-0.1], [0.3]]))[0] for _ in range(3))]
        venv.env_method("close", indices=2)
        frames.append(venv.env_method("render", indices=[0, 1, 0]))
        venv.close()
        return frames

    shared = run(3)
    assert_same(shared, run(1))
    assert [frame.mean((0, 1)).argmax() for frame in shared[-1]] == [1, 0, 1]


class Restless(gymnasium.Wrapper):
    """As robosuite does, it drops its renderer at each reset for the collector to find. It may first draw late."""

    def __init__(self, colour, first_drawn):
        super().__init__(scenes.Ball(colour, render_mode="rgb_array"))
        self.first_drawn, self.steps = first_drawn, 0

    def reset(self, **arguments):
        self.unwrapped.mujoco_renderer = Collected(self.unwrapped)
        return self.env.reset(**arguments)

    def step(self, action):
        self.steps += 1
        frame = self.env.render() if self.steps >= self.first_drawn else 0
        if self.steps % 9 < 3:
            gc.collect()
        return *self.env.step(action)[:3], self.steps % 9 == 0, {"colour": np.mean(frame, dtype=float)}


class Collected:
    def __init__(self, env):
        self.itself, self.data, self.renderer = self, env.data, None

    def render(self, _):
        if self.renderer is None:
            self.renderer = mujoco.Renderer(self.data.model, 32, 32)
        self.renderer.update_scene(self.data, "track")
        return self.renderer.render()

    def close(self):
        pass


def test_a_context_that_is_collected_or_made_late_spoils_no_neighbours_frames(daemon):
    makers = [functools.partial(Restless, (1, 0, 0), 1), functools.partial(Restless, (0, 1, 0.5), 22)]
    with daemon.make_vec(makers, 2, envs_per_process=2) as shared, daemon.make_vec(makers, 2) as apart:
        assert_same(rollout(shared, 30), rollout(apart, 30))


def test_an_env_that_draws_on_the_global_generators_gets_what_it_would_alone(daemon):
    class Global(probes.Counter):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                np.random.seed(seed), random.seed(seed)
            return super().reset(seed=seed)

        def observe(self):
            return np.array([np.random.normal(), random.gauss(0, 1)])

    with daemon.make_vec(Global, 3, envs_per_process=3) as shared, daemon.make_vec(Global, 3) as apart:
        assert_same(rollout(shared, 20), rollout(apart, 20))


def test_group_sizes():
    assert [group_sizes(7, "auto", 3), group_sizes(2, "auto", 8), group_sizes(7, 3, 1)] == [
        [3, 2, 2],
        [1, 1],
        [3, 3, 1],
    ]


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job", {"job/cpu.max": "max 100000", "cpu.max": "50000 100000"}),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "100000", "cpu/job/cpu.cfs_period_us": "100000"}),
    ],
)
def test_cores_respect_a_quota(tmp_path, line, files):
    for path, text in {"proc/self/cgroup": line, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    assert usable_cores(tmp_path) == 1
