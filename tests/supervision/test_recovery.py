"""Deaths and hangs reach the trainer with their reasons, and a reset mends them."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from misbehaving import END, EXIT, FINE, FLOOD, FORK, HOLD_GIL, SEGFAULT, SLOW, STOP

import simd_client
from simd.host.logs import LOG_BYTES
from tests.support.daemon import TRANSPORTS, wait_until_gone
from tests.support.equality import assert_same
from tests.support.waiting import wait_until

ENV = "misbehaving:Misbehaving-v0"
CONFIG = {"envs": {"fragile": {"id": ENV, "max_restarts": 2}, "by-exec": {"id": ENV, "template": False}}}

pytestmark = pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")


def interrupt_when(condition):
    """Ctrl-C for this thread."""
    target = threading.get_ident()

    def watch():
        wait_until(condition)
        signal.pthread_kill(target, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


@pytest.mark.parametrize("name", [ENV, "by-exec"])
def test_a_segfault_is_explained_and_a_reset_mends_it(daemon, transport, name):
    with daemon.make(name, transport=transport, memory_limit="2GB") as env:
        first, instance_id = env.reset(seed=0)[0], env.instance_id
        env.gain = 2.0
        env.step(FINE)
        with pytest.raises(simd_client.SimulatorCrashed, match=r"SIGSEGV in step 2 \(RAM .* of 2 GB\)") as caught:
            env.step(SEGFAULT)
        error = caught.value
        assert (error.instance_id, error.signal) == (instance_id, "SIGSEGV") and error.ram_bytes > 10**6
        assert "about to touch address 0" in str(error) and "in misbehave" in error.log_tail
        with pytest.raises(simd_client.SimulatorCrashed):
            env.step(FINE)
        assert env.reset()[0][1] != first[1], "an earlier episode was replayed"
        assert (env.step(FINE)[1], env.instance_id) == (2.0, instance_id)
        instance = daemon.admin.instance(instance_id)
        assert (instance["generation"], instance["steps"], instance["last_exit"]["signal"]) == (2, 2, "SIGSEGV")


def test_the_episodes_after_a_crash_follow_from_the_seed(daemon):
    def run():
        with daemon.make(ENV, on_crash="truncate") as env:
            env.reset(seed=0)
            return [(env.step(EXIT)[0], env.reset()[0]) for _ in range(2)]

    record = run()
    assert_same(run(), record)
    assert record[0][1][1] != record[1][1][1]


def test_an_unasked_exit_is_a_crash_even_with_code_0(daemon, transport):
    with daemon.make(ENV, transport=transport) as env:
        env.reset()
        with pytest.raises(simd_client.SimulatorCrashed, match="exited with code 0") as caught:
            env.step(EXIT)
        assert (caught.value.code, caught.value.signal) == (0, None)


@pytest.mark.parametrize("how", [HOLD_GIL, STOP, "stopped while idle"])
def test_a_hang_ends_at_its_deadline_and_is_not_retried(daemon, transport, how):
    with daemon.make(ENV, transport=transport, step_timeout=1) as env:
        env.reset()
        env.step(FINE)
        tree = daemon.tree(env.instance_id)
        if how == "stopped while idle":
            tree[1].suspend()
        with pytest.raises(simd_client.SimulatorTimeout, match="step 2 within its step_timeout of 1 s") as caught:
            env.step(how if isinstance(how, int) else FINE)
        assert how != HOLD_GIL or "stuck in the solver" in caught.value.log_tail
        wait_until_gone(tree)
        assert env.reset()[0][0] == 0 and daemon.admin.instance(env.instance_id)["steps"] == 1


def test_reset_and_start_have_deadlines_of_their_own(daemon):
    def hang_in_a_reset(env):
        env.reset(options={"do": SLOW})
        with pytest.raises(simd_client.SimulatorTimeout, match="reset within its reset_timeout"):
            env.reset(options={"do": HOLD_GIL})
        env.close()

    envs = [daemon.make(ENV, transport=name, step_timeout=0.2, reset_timeout=4) for name in TRANSPORTS]
    with ThreadPoolExecutor() as pool:  # The deadlines run out side by side.
        resets = pool.map(hang_in_a_reset, envs)
        with pytest.raises(simd_client.SpawnFailed, match=r"(?s)start_timeout of 6 s.*stuck in the solver"):
            daemon.make(ENV, on_start=HOLD_GIL, start_timeout=6)  # Time to get that far on a busy machine.
        list(resets)


def test_a_death_between_episodes_costs_only_a_warning(daemon, transport):
    with daemon.make(ENV, transport=transport) as env:
        env.reset()
        daemon.tree(env.instance_id)[1].kill()
        assert env.compute_reward(3, 1, None) == 2
        daemon.tree(env.instance_id)[1].kill()
        with pytest.warns(simd_client.SimdWarning, match="SIGKILL"):
            assert env.reset()[1]["simd"]["reason"] == "crashed"


def test_a_crash_can_pass_for_a_truncation(daemon, transport):
    with daemon.make(ENV, transport=transport, on_crash="truncate") as env:
        env.reset()
        last = [env.step(FINE)[0] for _ in range(3)][-1]
        with pytest.warns(simd_client.SimdWarning, match="SIGSEGV"):
            *result, info = env.step(SEGFAULT)
        assert_same(result, [last, 0.0, False, True])
        assert info["simd"]["reason"] == "crashed" and env.reset()[0][0] == 0


@pytest.mark.parametrize("on_crash", ["raise", "truncate"])
def test_a_spent_restart_budget_fails_the_instance(daemon, transport, on_crash):
    with daemon.make("fragile", transport=transport, on_crash=on_crash) as env:
        with pytest.raises(simd_client.SpawnFailed, match=r"SIGSEGV.*spent its 2 restarts"):
            for _ in range(5):
                try:
                    env.reset(options={"do": SEGFAULT})
                except simd_client.SimulatorCrashed:
                    continue
        assert daemon.wait_for(env.instance_id, state="failed")["generation"] == 3


def test_restarts_that_cannot_start_spend_the_budget_too(daemon, tmp_path):
    with daemon.make("fragile", on_start=EXIT, fuse=tmp_path / "blown") as env:
        env.reset()
        (tmp_path / "blown").touch()
        with pytest.raises(simd_client.SimulatorCrashed):
            env.step(EXIT)
        with pytest.raises(simd_client.SpawnFailed, match="while starting"):
            env.reset()


def test_an_env_that_finishes_episodes_is_always_restarted(daemon):
    with daemon.make("fragile", on_crash="truncate") as env:
        for _ in range(5):
            env.reset()
            env.step(END)
            env.reset()
            assert env.step(EXIT)[3]


def test_one_crash_leaves_the_other_envs_episodes_and_results(daemon, transport):
    with daemon.make_vec(ENV, 4, transport=transport) as envs:
        envs.reset(seed=0)
        for _ in range(49):
            envs.step(np.zeros(4, int))
        with pytest.raises(simd_client.SimulatorCrashed, match="step 50") as caught:
            envs.step(np.array([FINE, FINE, SEGFAULT, FINE]))
        observations, rewards, _, truncated, _ = caught.value.results
        assert (caught.value.indices, caught.value.instance_id) == ([2], envs.instance_ids[2])
        assert (list(observations[:, 0]), list(rewards), truncated[2]) == ([50, 50, 49, 50], [1, 1, 0, 1], True)
        assert list(envs.step(np.zeros(4, int))[0][:, 0]) == [51, 51, 0, 51]


@pytest.mark.parametrize(("mode", "steps"), [("next_step", [[2, 1], [3, 0]]), ("same_step", [[2, 0], [3, 1]])])
def test_a_vector_env_that_truncates_carries_on(daemon, transport, mode, steps):
    with daemon.make_vec(ENV, 2, transport=transport, on_crash="truncate", autoreset_mode=mode) as envs:
        envs.reset()
        envs.step(np.zeros(2, int))
        observations, _, terminated, truncated, infos = envs.step(np.array([FINE, SEGFAULT]))
        assert (list(terminated), list(truncated)) == ([False, False], [False, True])
        assert infos.get("final_info", infos)["simd"]["reason"][1] == "crashed"
        assert [list(observations[:, 0]), list(envs.step(np.zeros(2, int))[0][:, 0])] == steps


def test_a_crash_in_an_automatic_reset_does_not_lose_the_last_step(daemon, transport):
    with daemon.make_vec(ENV, 2, transport=transport, autoreset_mode="same_step") as envs:
        envs.reset()
        envs.set_attr("on_reset", [FINE, SEGFAULT])
        with pytest.raises(simd_client.SimulatorCrashed, match="in reset") as caught:
            envs.step(np.array([END, END]))
        assert (list(caught.value.results[1]), list(caught.value.results[2])) == ([1, 1], [True, True])


def test_first_ready_raises_a_crash_and_keeps_the_other_results(daemon, transport):
    with daemon.make_vec(ENV, 3, transport=transport) as envs:
        envs.reset()
        envs.send([FINE, SEGFAULT, FINE])
        with pytest.raises(simd_client.SimulatorCrashed) as caught:
            envs.recv(3)
        assert sorted(envs.recv(2)[5]) == [0, 2]
        envs.send([FINE], caught.value.indices)
        assert envs.recv(1)[0][0, 0] == 0


@pytest.mark.parametrize(("action", "line"), [(SLOW, "taking my time"), (HOLD_GIL, "stuck in the solver")])
def test_after_ctrl_c_a_reset_gets_its_own_result(daemon, transport, action, line):
    with daemon.make(ENV, transport=transport, step_timeout=3) as env:
        first = env.reset(seed=0)[0]
        env.step(FINE)
        interrupt_when(lambda: line in daemon.admin.logs(env.instance_id))
        with pytest.raises(KeyboardInterrupt):
            env.step(action)
        assert_same(env.reset(seed=0)[0], first)
        assert env.step(FINE)[0][0] == 1


def test_after_ctrl_c_a_step_asks_for_a_reset_since_an_episode_may_have_ended_unseen(daemon, transport):
    with daemon.make_vec(ENV, 2, transport=transport, step_timeout=3) as envs:
        envs.reset()
        interrupt_when(lambda: "stuck in the solver" in daemon.admin.logs(envs.instance_ids[1]))
        with pytest.raises(KeyboardInterrupt):
            envs.step(np.array([END, HOLD_GIL]))
        for _ in range(2):
            with pytest.raises(ResetNeeded, match="interrupted"):
                envs.step(np.array([FINE, FINE]))
            assert envs.get_attr("gain") == (1, 1)
        envs.reset()
        assert list(envs.step(np.array([FINE, FINE]))[0][:, 0]) == [1, 1]


def test_ctrl_c_at_any_moment_never_shifts_results(daemon, transport):
    daemon.python(f"""
import random, signal, numpy as np, simd_client
envs = simd_client.make_vec("probes:Echo-v0", 2, transport={transport!r})
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
n = 0
def step():
    global n
    n += 1
    assert (envs.step(np.full((2, 2), n, "f4"))[0] == n).all()
for _ in range(100):
    envs.reset()
    step()
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
        for _ in range(2000):
            step()
    except KeyboardInterrupt:
        pass
assert {{instance["generation"] for instance in simd_client.Admin().instances()}} == {{1}}
""")


@pytest.mark.parametrize("name", [ENV, "by-exec"])
def test_a_child_that_the_env_forks_never_answers_for_it(daemon, transport, name):
    with daemon.make(name, transport=transport, on_start=FORK, start_timeout=30, step_timeout=30) as env:
        env.reset(options={"do": FORK})
        assert [env.step(action)[0][0] for action in (FINE, FORK, FINE, FINE)] == [1, 2, 3, 4]
        assert len(daemon.tree(env.instance_id)) == 2
        wait_until(lambda: daemon.admin.logs(env.instance_id).count("the env forked") == 3)


def test_close_ends_a_call_that_hangs_on_another_thread(daemon, transport):
    env = daemon.make({"id": ENV, "stop_timeout": 0.5}, transport=transport)
    env.reset()
    tree = daemon.tree(env.instance_id)
    with ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(env.step, HOLD_GIL)
        wait_until(lambda: "stuck" in daemon.admin.logs(env.instance_id))
        with pytest.raises(simd_client.InstanceLost, match="killed at its stop_timeout"):
            env.close()
        env.close()
        assert isinstance(stepping.exception(30), (ClosedEnvironmentError, simd_client.InstanceLost))
    wait_until_gone(tree)


def test_an_operators_restart_and_kill_reach_the_client(daemon, transport):
    with daemon.make(ENV, transport=transport) as env:
        env.reset()
        first_id = env.instance_id
        assert daemon.admin.restart(first_id)["generation"] == 2
        with pytest.raises(simd_client.InstanceLost, match="restarted by an operator"):
            env.step(FINE)
        env.reset()
        daemon.admin.kill(first_id)
        with pytest.raises(simd_client.InstanceLost, match="killed by an operator"):
            env.step(FINE)
        env.reset()
        assert env.step(FINE)[0][0] == 1 and env.instance_id != first_id


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_after_the_daemon_restarts_a_reset_spawns_anew(start_daemon, ending):
    daemon = start_daemon()
    with contextlib.ExitStack() as stack:
        singles = [stack.enter_context(daemon.make(ENV, transport=name)) for name in TRANSPORTS]
        vectors = [stack.enter_context(daemon.make_vec(ENV, 2, transport=name)) for name in TRANSPORTS]
        for env, envs in zip(singles, vectors):
            env.reset()
            envs.reset()
            env.gain = 2.0
        getattr(daemon, ending)()
        wait_until_gone(daemon.processes())
        for env in singles:
            with pytest.raises(simd_client.InstanceLost, match="daemon"):
                env.step(FINE)
            with pytest.raises(simd_client.DaemonUnavailable, match="simd serve"):
                env.reset()
        daemon.start()
        for env, envs in zip(singles, vectors):
            env.reset()
            assert env.step(FINE)[1] == 2.0
            assert list(envs.reset()[1]["simd"]["reason"]) == ["daemon_lost"] * 2
            assert list(envs.step([FINE, FINE])[0][:, 0]) == [1, 1]


def test_a_frozen_daemon_hangs_neither_a_step_nor_close(start_daemon, monkeypatch):
    def step_and_close(env):
        with pytest.raises(simd_client.DaemonLost):
            env.step(STOP)
        env.close()

    daemon = start_daemon({"server": {"lease_timeout": 2}})
    envs = [daemon.make(ENV, transport=name, step_timeout=1) for name in TRANSPORTS]
    for env in envs:
        env.reset()
    monkeypatch.setattr("simd_client.transport.local._DAEMON_PATIENCE_SECONDS", 2.0)
    monkeypatch.setattr("simd_client.core.instances._CLOSE_SECONDS", 1.0)
    os.kill(daemon.pid, signal.SIGSTOP)
    pool = ThreadPoolExecutor()
    try:
        list(pool.map(step_and_close, envs))
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
        pool.shutdown()
    wait_until(lambda: not daemon.admin.instances())


def test_a_templates_death_ends_no_worker(daemon):
    with daemon.make(ENV) as env:
        env.reset()
        template = daemon.tree(env.instance_id)[0].parent()
        assert "simd.worker.bootstrap.template" in template.cmdline()
        template.kill()
        wait_until(lambda: not template.is_running())
        assert env.step(FINE)[0][0] == 1
        with pytest.raises(simd_client.SimulatorCrashed, match="SIGSEGV"):
            env.step(SEGFAULT)
        assert env.reset()[0][0] == 0


def test_a_flood_of_output_neither_stalls_nor_is_kept(daemon):
    def stored():
        return sum(path.lstat().st_size for path in daemon.state_dir.glob("*") if path.is_file())

    with daemon.make(ENV) as env:
        env.reset()
        before = stored()
        assert env.step(FLOOD)[0][0] == 1
        assert LOG_BYTES / 2 < len(daemon.admin.logs(env.instance_id)) <= LOG_BYTES
        assert stored() < before + 10_000


def test_nothing_spins_while_idle(daemon, transport):
    with daemon.make(ENV, transport=transport) as env:
        env.reset()
        for _ in range(20):
            env.step(FINE)
        worker = daemon.tree(env.instance_id)[1]
        wait_until(lambda: worker.status() == psutil.STATUS_SLEEPING)
        before, rounds = worker.num_ctx_switches(), time.time() + 1
        wait_until(
            lambda: (
                daemon.http("GET", "/v1/instances?history=true").json()["instances"][0]["history"][-1]["time"] > rounds
            )
        )
        assert worker.num_ctx_switches() == before
