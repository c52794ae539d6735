"""The hangs that people meet today. Each trainer is a program of its own, as pytest must not fork."""

import pytest

PRELUDE = """
import copy, functools, multiprocessing, os, pickle, gymnasium, numpy as np, simd_client
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers import AddRenderObservation
make = functools.partial(simd_client.make, transport={transport!r})
def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0
"""


@pytest.fixture
def run(daemon, transport):
    return lambda code, **environ: daemon.python(PRELUDE.format(transport=transport) + code, **environ)


def test_pixel_envs_work_inside_a_default_async_vector_env(run):
    run("""
build = lambda: AddRenderObservation(make("Reacher-v5", render_mode="rgb_array", width=32, height=32))
envs = AsyncVectorEnv([build] * 2)
envs.reset(seed=0)
frames = envs.step(envs.action_space.sample())[0]
assert frames.shape == (2, 32, 32, 3) and frames.mean((1, 2, 3)).min() > 10
envs.close()
""")


def test_an_env_made_before_a_fork_gives_each_child_an_instance_of_its_own(run):
    run("""
env = make("probes:Counter-v0")
env.gain = 3.0
env.reset(seed=0)
env.step(0)
parents = env.instance_id
def work():
    try:
        env.step(0)
        raise SystemExit("stepped the parent's instance")
    except gymnasium.error.ResetNeeded:
        env.reset()
    assert env.instance_id != parents and env.step(1)[1] == 3.0
    env.close()
for _ in range(3):
    in_child(work)
in_child(env.close)
assert env.step(0)[0][0] == 2 and env.instance_id == parents
""")


def test_a_child_that_outlives_its_parents_close_does_not_hold_the_lease(run):
    run("""
import time
env, admin = make("probes:Counter-v0"), simd_client.Admin()
env.reset()
child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,), daemon=True)
child.start()
del env
while admin.instances():
    time.sleep(0.02)
assert child.is_alive()
""")


def test_an_env_pickled_into_a_spawned_process_or_copied_gets_its_own_instance(run):
    run("""
env = make("probes:Counter-v0", token=os.environ.pop("SIMD_TOKEN"))
first = env.reset(seed=0)[0]
env.step(0)
import operator
with multiprocessing.get_context("spawn").Pool(1) as pool:
    assert (pool.apply(operator.methodcaller("reset", seed=0), (env,))[0] == first).all()
twin = copy.deepcopy(env)
assert (twin.reset(seed=0)[0] == first).all() and twin.instance_id != env.instance_id
assert env.step(0)[0][0] == 2
""")


def test_training_and_evaluation_envs_run_side_by_side(daemon, transport):
    kwargs = {"colour": [0, 1, 0], "transport": transport}
    with daemon.make_vec("scenes:Ball-v0", 2, **kwargs) as training:
        training.reset(seed=0)
        with daemon.make("scenes:Ball-v0", **kwargs) as evaluation:
            evaluation.reset(seed=0)
            frame = evaluation.render()
        assert (training.render()[0] == frame).all() and frame.max() > 100


@pytest.mark.parametrize("rounds", [2, pytest.param(50, marks=pytest.mark.proof)])
def test_rounds_of_a_proxy_and_then_a_forking_vector_env(run, rounds):
    run(f"""
for wrapper in [gymnasium.Wrapper, AddRenderObservation] * {rounds // 2}:
    build = lambda: wrapper(make("probes:Counter-v0", render_mode="rgb_array"))
    env = build()
    envs = AsyncVectorEnv([build] * 2, context="fork")
    envs.reset()
    assert list(envs.step([1, 1])[1]) == [1, 1]
    env.reset()
    assert env.step(1)[1] == 1
    envs.close()
    env.close()
""")


def test_a_child_forked_in_the_middle_of_a_grpc_call_fails_at_once_with_advice(daemon):
    daemon.python(
        PRELUDE.format(transport="grpc")
        + """
envs = simd_client.make_vec("probes:Counter-v0", 1, transport="grpc")
envs.async_reset()
def work():
    try:
        make("probes:Counter-v0").reset()
    except simd_client.SimdError as error:
        assert 'context="spawn"' in str(error)
    else:
        raise SystemExit("gRPC was used")
in_child(work)
assert len(envs.recv()[5]) == 1
"""
    )


def test_no_thread_of_grpcs_is_still_running_at_a_fork(daemon):
    daemon.python("""
import os, threading
counts = []
os.register_at_fork(before=lambda: counts.append(threading.active_count()))  # Runs after simd's own handler.
import simd_client
env = simd_client.make("probes:Echo-v0", transport="grpc")
for _ in range(40):
    env.reset()
    os.waitpid(os.fork() or os._exit(0), 0)
assert counts == [1] * 40, counts
""")
