"""Simulators that step a whole batch, served by simd, against the same simulator in the trainer's process."""

import gymnasium

from benchmarks.bench import CHEETAH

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


WORKS = (batched,)
