"""envpool, JAX and Playground, which take gigabytes. Each program runs in their virtualenv, beside the same one."""

import pytest

from tests.support.daemon import ROOT, venv_python

pytestmark = pytest.mark.timeout(900)  # MJX compiles for a minute in each process.
PRELUDE = """
import sys, warnings
import gymnasium, numpy as np, simd_client
from tests.client.batched.support import assert_same_run
from tests.support.equality import assert_same
BATCH = {"batched": True, "python": sys.executable}
POOL = {**BATCH, "factory": "envpool:make_gymnasium", "kwargs": {"task_id": "Hopper-v5"}}
"""


@pytest.fixture
def run(daemon):
    path = f"{ROOT / 'clients'}:{ROOT}"
    return lambda code: daemon.python(PRELUDE + code, venv_python("batched"), 850, PYTHONPATH=path)


def test_envpool_gives_its_own_data_however_it_is_divided(run, transport):
    run(f"""
import envpool
for most, seed, without in ((6, {{}}, ()), (4, {{}}, ("env_id", "players")), (2, {{"seed": 7}}, ("env_id", "players"))):
    with simd_client.make_vec(POOL, 6, envs_per_process=most, transport={transport!r}, **seed) as envs:
        local = envpool.make_gymnasium("Hopper-v5", num_envs=6, **seed)
        assert assert_same_run(envs, local, 300, seed=None, without=without) > 20
        expected, mask = envs.step(np.zeros((6, 3)))[0], np.arange(6) % 5 == 0
        local.step(np.zeros((6, 3)))
        expected[mask] = local.reset(options={{"reset_mask": mask}})[0]
        assert_same(envs.reset(options={{"reset_mask": mask}})[0], expected)
        assert_same(envs.step(np.ones((6, 3)))[:4], local.step(np.ones((6, 3)))[:4])
""")


def test_envpools_seeds_differ_though_its_factory_fixes_them_and_after_a_crash(run):
    run("""
def build(num_envs):
    import envpool
    return envpool.make("Hopper-v5", "gymnasium", num_envs=num_envs, seed=1)

with simd_client.make_vec({**BATCH, "factory": build}, 4, envs_per_process=2, on_crash="truncate") as envs:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first = envs.reset(seed=0)[0]
    assert "ignores the seed" in str(caught[0].message)
    assert_same(first, build(4).reset()[0])
    simd_client.Admin().restart(envs.instance_ids[0])
    assert envs.step(np.zeros((4, 3)))[3].tolist() == [True, True, False, False]
    assert len(np.unique([*first, *envs.step(np.zeros((4, 3)))[0][:2]], axis=0)) == 6
""")


def test_jax_gets_its_own_arrays_and_the_trainer_numpys(run):
    run("""
import jax

def build(num_envs):
    class OnlyJax(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            assert isinstance(actions, jax.Array)
            return self.env.step(actions)

    return OnlyJax(gymnasium.make_vec("phys2d/CartPole-v1", num_envs))

with simd_client.make_vec({**BATCH, "factory": build}, 8) as envs:
    local, ended = build(8), 0
    assert_same(envs.reset(seed=2), jax.tree.map(np.asarray, local.reset(seed=2)))
    for actions in np.random.default_rng(0).integers(2, size=(60, 8)):
        assert_same(found := envs.step(actions), jax.tree.map(np.asarray, local.step(jax.numpy.asarray(actions))))
        ended += found[2].sum()
    assert ended > 8
""")


def test_playground_gives_what_its_own_training_wrappers_do_however_it_is_divided_and_outlives_a_kill(run):
    run("""
import os, jax
from mujoco_playground import registry, wrapper

table = {**BATCH, "id": "mujoco_playground:CartpoleBalance", "kwargs": {"impl": "jax", "episode_length": 20}}
local = wrapper.wrap_for_brax_training(registry.load("CartpoleBalance", None, {"impl": "jax"}), 20)
reset, step = jax.jit(local.reset), jax.jit(local.step)
with simd_client.make_vec(table, 8, envs_per_process=4, on_crash="truncate") as envs:
    states = [reset(jax.vmap(jax.random.PRNGKey)(first + np.arange(4))) for first in (5, 9)]
    joined = lambda part: np.concatenate([part(state) for state in states])
    assert_same(envs.reset(seed=5)[0], joined(lambda state: state.obs))
    for count, actions in enumerate(np.random.default_rng(0).uniform(-1, 1, (65, 8, 1)).astype(np.float32), 1):
        observations, rewards, terminated, truncated, infos = envs.step(actions)
        states = list(map(step, states, np.split(actions, 2)))
        assert_same((observations, rewards), (joined(lambda state: state.obs), joined(lambda state: state.reward)))
        assert not terminated.any() and truncated.tolist() == [count % 20 == 0] * 8
        assert ("final_obs" in infos) == truncated.any() and not (infos.get("final_obs") == observations).all(1).any()
    os.kill(simd_client.Admin().instance(envs.instance_ids[7])["pid"], 9)
    *_, truncated, infos = envs.step(actions)
    assert truncated.tolist() == infos["_final_obs"].tolist() == [False] * 4 + [True] * 4
    assert_same(infos["final_obs"][4:], observations[4:])
    assert not envs.step(actions)[3].any()
""")


def test_ppo_learns_on_playground(daemon):
    from stable_baselines3 import PPO

    import simd_client

    table = {"id": "mujoco_playground:CartpoleBalance", "batched": True, "python": venv_python("batched")}
    venv = simd_client.sb3.make_vec_env(table, 64, seed=0, impl="jax", episode_length=200, **daemon.keywords)
    model, means = PPO("MlpPolicy", venv, n_steps=50, batch_size=400, learning_rate=1e-3, seed=0), []
    for steps in (12_800, 115_200):
        model.learn(steps, reset_num_timesteps=False)
        means.append(sum(episode["r"] for episode in model.ep_info_buffer) / len(model.ep_info_buffer))
    venv.close()
    assert means[1] > 1.2 * means[0], means


def test_ppo_learns_on_envpool(daemon):
    from stable_baselines3 import PPO

    import simd_client

    pool = {"factory": "envpool:make_gymnasium", "batched": True, "python": venv_python("batched")}
    keywords = {"address": daemon.address, "token": daemon.token, "task_id": "CartPole-v1"}
    venv = simd_client.sb3.make_vec_env(pool, 16, **keywords)
    model = PPO("MlpPolicy", venv, n_steps=64, batch_size=256, learning_rate=1e-3, seed=0).learn(30_000)
    venv.close()
    assert sum(episode["r"] for episode in model.ep_info_buffer) / len(model.ep_info_buffer) > 80


def test_the_gpu_proofs_mjx_check_passes_on_the_cpu(run):
    run("""
from tests.gpu import mjx
assert "outlive a kill" in mjx.batch(simd_client.make_vec, simd_client.Admin(), None, 0.1)
""")
