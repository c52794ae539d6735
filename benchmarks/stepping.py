"""Steps a second, against Gymnasium's vector envs, SB3's and envpool."""

import functools
import os
import time

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv

import simd
import simd_client
from benchmarks.bench import CHEETAH, PIXELS
from benchmarks.measuring import compare, rate, stepper
from simd_client.core.even_steps import EvenSteps
from simd_client.wire import ops
from simd_client.wire.columns import Block, join_alike


def a_process_each(bench):
    for env_id, count in ((CHEETAH, 8), ("Hopper-v5", 8), ("CartPole-v1", 25), (CHEETAH, 1)):
        bench.race(f"{count} x {env_id}, a process each", bench.a_process_each(env_id, count))


def _sharing_processes(env_id, count):
    def work(bench):
        bench.race(f"{count} x {env_id}", bench.sharing_processes(env_id, count))

    work.__name__ = f"{env_id.partition('-')[0].lower()}{count}"
    return work


def odd_info(bench):
    info = dict.fromkeys(("x_position", "x_velocity", "reward_forward", "reward_ctrl"), np.float64(1))
    even = EvenSteps(gymnasium.spaces.Box(-1, 1, (17,), np.float64), tuple(range(64)))

    def batches(odd_row):
        infos = [{**info, "note": "fell"} if row == odd_row else info for row in range(64)]
        rows = [Block.of(ops.STEPPED, row, (np.zeros(17), 1.0, False, False, own)) for row, own in enumerate(infos)]
        blocks = join_alike(sorted(rows, key=lambda block: block.layout))
        return functools.partial(rate, lambda: bool(even.read(blocks)), bench.seconds)

    measures = {"numbers only": batches(None), "one text info": batches(40)}
    compare("Batching the results of 64 envs", "batches/s", measures, bench.rounds)


def cliffs(bench):
    """Each of these must cost only its own share."""
    for title, kwargs in (("an info that changes", {"changing": True}), ("10,000 info keys", {"keys": 10_000})):
        bench.race(f"8 x {CHEETAH} with {title}", bench.a_process_each("benchmarks.envs:Chatty-v0", 8, **kwargs))
    with simd.local() as second:
        contenders = {name: bench.remote(CHEETAH, 8, "grpc") for name in ("plain", "after an async_reset")}
        contenders["after an async_reset"].async_reset()
        contenders["after an async_reset"].recv()
        contenders["on two daemons"] = simd_client.make_vec(CHEETAH, 8, address=[bench.daemon.address, second.address])
        bench.race(f"8 x {CHEETAH} over gRPC", contenders)


def sb3(bench):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    remote = functools.partial(simd_client.sb3.make_vec_env, CHEETAH, address=bench.daemon.address)
    contenders = {"SubprocVecEnv": make_vec_env(CHEETAH, 8, vec_env_cls=SubprocVecEnv), "simd": remote(8)}
    bench.race(f"SB3, 8 x {CHEETAH}, a process each", contenders)
    contenders = {"DummyVecEnv": make_vec_env(CHEETAH, 64), "simd": remote(64, envs_per_process="auto")}
    bench.race(f"SB3, 64 x {CHEETAH}", contenders)


def ppo(bench):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    def seconds_to_learn(venv):
        model = PPO("MlpPolicy", venv, n_steps=256, batch_size=512, n_epochs=4, seed=0)
        started = time.perf_counter()
        model.learn(16_384)
        return time.perf_counter() - started

    torch.set_num_threads(1)  # Its idle threads spin, and would slow whichever contender has processes.
    contenders = {
        "DummyVecEnv": make_vec_env(CHEETAH, 16),
        "SubprocVecEnv": make_vec_env(CHEETAH, 16, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}),
        "simd": simd_client.sb3.make_vec_env(CHEETAH, 16, address=bench.daemon.address, envs_per_process="auto"),
    }
    measures = {name: functools.partial(seconds_to_learn, venv) for name, venv in contenders.items()}
    compare(f"PPO, 16,384 steps of 16 x {CHEETAH}", "seconds", measures, min(bench.rounds, 3))
    for venv in contenders.values():
        venv.close()


def make_reacher():
    env = gymnasium.make("Reacher-v5", render_mode="rgb_array", **PIXELS["kwargs"])
    return gymnasium.wrappers.AddRenderObservation(env)


def pixels(bench):
    with bench.remote("reacher", 1) as probe:
        os.environ.update(MUJOCO_GL=probe.call("mujoco_renderer.viewer.backend")[0])
    contenders = {
        "AsyncVectorEnv": AsyncVectorEnv([make_reacher] * 4, context="spawn"),
        "simd": bench.remote("reacher", 4),
    }
    bench.race("4 x Reacher-v5, 84 x 84 pixels", contenders)
    contenders = {f'render_quality = "{name}"': bench.remote(f"cheetah-{name}", 4) for name in ("full", "fast")}
    bench.race(f"4 x {CHEETAH}, 84 x 84 pixels", contenders)
    bench.race("8 cheap envs with four 640 x 480 cameras", bench.a_process_each("benchmarks.envs:Cameras-v0", 8))


def first_ready(bench):
    uneven = "benchmarks.envs:Uneven-v0"
    with bench.remote(uneven, 8) as lockstep, bench.remote(uneven, 8) as eager:
        eager.async_reset(seed=0)

        def step_first_four():
            eager.send(np.zeros((4, 4), np.float32), eager.recv(4)[5])
            return 4

        steps = {"lockstep": stepper(lockstep), "first 4 ready": step_first_four}
        measures = {name: functools.partial(rate, step, bench.seconds) for name, step in steps.items()}
        compare("8 envs with uneven step times", "steps/s", measures, bench.rounds)


SHARING = ((CHEETAH, 8), ("Hopper-v5", 8), (CHEETAH, 64), ("CartPole-v1", 64))
WORKS = (a_process_each, *(_sharing_processes(*case) for case in SHARING), cliffs, sb3, ppo, pixels, first_ready)
WORKS += (odd_info,)
