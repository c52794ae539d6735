"""Simulators that step a whole batch, served by simd, against the same simulator in the trainer's process."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np

import simd_client
from benchmarks.measuring import race

CHEETAH, ROOT = "HalfCheetah-v5", Path(__file__).parents[1]
OWN_PROCESS, SERVED = "in the trainer's process", "served by simd"
ENVPOOL, ALE, NUMPY = f"envpool, 64 x {CHEETAH}", "ALE's vector env, 16 x Pong", "NumPy CartPole, 4,096 envs"


def _race(bench, title, local, table):
    served = {
        name: bench.remote({**table, "batched": True}, local.num_envs, transport)
        for name, transport in ((SERVED, "local"), (f"{SERVED}, gRPC", "grpc"))
    }
    bench.race(title, {OWN_PROCESS: local, **served})


def batched(bench):
    import envpool

    pool = {"factory": "envpool:make_gymnasium", "kwargs": {"task_id": CHEETAH}}
    _race(bench, ENVPOOL, envpool.make_gymnasium(CHEETAH, num_envs=64), pool)
    for title, env_id, count in ((ALE, "ale_py:ALE/Pong-v5", 16), (NUMPY, "CartPole-v1", 4096)):
        _race(bench, title, gymnasium.make_vec(env_id, count), {"id": env_id})


class _OwnLoop:
    """Playground's training wrappers under `jit`, with the results brought to NumPy as a trainer in PyTorch needs."""

    num_envs, single_action_space, action_space = 1024, gymnasium.spaces.Box(-1, 1, (1,)), None

    def __init__(self):
        import jax
        from mujoco_playground import registry, wrapper

        env = wrapper.wrap_for_brax_training(registry.load("CartpoleBalance", None, {"impl": "jax"}))
        self._step, self.reset, self.close = jax.jit(env.step), list, list
        self._state = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), self.num_envs))

    def step(self, actions):
        self._state = state = self._step(self._state, actions)
        return np.asarray(state.obs), np.asarray(state.reward), np.asarray(state.done)


def _race_playground(address, rounds, seconds):
    table = {"id": "mujoco_playground:CartpoleBalance", "batched": True, "python": sys.executable}
    contenders = {OWN_PROCESS: _OwnLoop(), SERVED: simd_client.make_vec(table, 1024, impl="jax", address=address)}
    for envs in contenders.values():  # They compile.
        envs.reset()
        envs.step(np.zeros((1024, 1), np.float32))
    race("Playground's CartpoleBalance, 1,024 envs", contenders, rounds, seconds)


def playground(bench):
    arguments = bench.daemon.address, bench.rounds, bench.seconds
    code = f"from benchmarks import batched; batched._race_playground{arguments}"
    environ = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'clients'}"}
    subprocess.run([ROOT / ".venvs/batched/bin/python", "-c", code], env=environ, check=True)


WORKS = (batched, playground)
