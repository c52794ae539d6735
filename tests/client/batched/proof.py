"""envpool and JAX, which take gigabytes. Each program runs in their virtualenv, beside the same simulator."""

import pytest

from tests.support.daemon import ROOT, venv_python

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
    return lambda code: daemon.python(PRELUDE + code, venv_python("batched"), PYTHONPATH=path)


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


def test_ppo_learns_on_envpool(daemon):
    from stable_baselines3 import PPO

    import simd_client

    pool = {"factory": "envpool:make_gymnasium", "batched": True, "python": venv_python("batched")}
    keywords = {"address": daemon.address, "token": daemon.token, "task_id": "CartPole-v1"}
    venv = simd_client.sb3.make_vec_env(pool, 16, **keywords)
    model = PPO("MlpPolicy", venv, n_steps=64, batch_size=256, learning_rate=1e-3, seed=0).learn(30_000)
    venv.close()
    assert sum(episode["r"] for episode in model.ep_info_buffer) / len(model.ep_info_buffer) > 80
