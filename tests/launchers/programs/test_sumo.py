"""The real SUMO, from its makers' wheel. The oracle is the same env with a SUMO that the test starts."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import sumo

import simd_client
from tests.support.daemon import ROOT, wait_until_gone
from tests.support.equality import assert_same
from tests.support.netns import needs_private_networks
from tests.support.waiting import wait_until

EXAMPLE = ROOT / "examples/sumo"
SCENE = str(EXAMPLE / "junction.sumocfg")
SUMO = os.path.join(sumo.SUMO_HOME, "bin/sumo")


def junction(port="{port.traci}", program=SUMO, **more):
    process = {"command": [program, "-c", SCENE, "--remote-port", port], "ready": {"port": port}}
    kwargs = {"port": port, "scene": SCENE}
    return {
        "factory": "junction:Junction",
        "path": EXAMPLE,
        "gl": "none",
        "kwargs": kwargs,
        "processes": [process],
        **more,
    }


def play(env, seed, midway=lambda: None):
    """Two episodes, of which the second is unseeded."""
    results = [env.reset(seed=seed), *(env.step(step // 4 % 2) for step in range(8)), env.reset()]
    results += [env.step(0) for _ in range(6)]
    midway()
    return results + [env.step(1) for _ in range(4)]


@pytest.fixture(scope="module")
def local():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [SUMO, "-c", SCENE, "--remote-port", str(port)]
    with subprocess.Popen(command) as program, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        from junction import Junction

        wait_until(psutil.Process(program.pid).net_connections)
        with Junction(port, SCENE) as env:
            yield env


def everything_of(daemon, instance_id):
    def is_own(process):
        return process.environ().get("SIMD_INSTANCE_ID") == instance_id

    return list(filter(is_own, daemon.processes()))


def sumo_of(daemon, env):
    return next(process for process in everything_of(daemon, env.instance_id) if process.exe() == SUMO)


@pytest.mark.parametrize(
    "table",
    [junction(), pytest.param(junction(8813, private_network=True), marks=needs_private_networks)],
    ids=["free ports", "private networks"],
)
def test_eight_at_once_each_give_their_own_data_and_leave_nothing(daemon, local, table):
    with daemon.make_vec(table, 8) as envs:
        envs.reset(seed=0)
        served = [envs.step([step // 4 % 2] * 8)[0] for step in range(8)]
        processes = daemon.processes()
        assert len([process for process in processes if process.exe() == SUMO]) == 8
        assert not any(one.laddr.port == 8813 for one in psutil.net_connections())
        ids = envs.instance_ids
    assert served[-1].any()
    for seed in range(8):
        assert_same([batch[seed] for batch in served], [result[0] for result in play(local, seed)[1:9]])
    assert [daemon.admin.instance(one)["last_exit"]["fault"] for one in ids] == [False] * 8
    daemon.assert_unused()


@pytest.mark.parametrize("victim", ["sumo", "worker"])
def test_a_kill_is_replayed_exactly_and_blamed_on_the_right_process(daemon, local, transport, victim):
    """Through the wheel's start script, which is found beside the interpreter."""
    with daemon.make(junction(program="sumo"), on_crash="replay", transport=transport) as env:
        before = everything_of(daemon, env.instance_id)

        def kill():
            sumo_of(daemon, env).kill() if victim == "sumo" else daemon.signal_worker(env.instance_id)

        with pytest.warns(simd_client.SimdWarning, match="replayed") as caught:
            assert_same(play(env, 3, kill), play(local, 3))
        message = str(caught[0].message)
        assert "SIGKILL" in message and "exactly" in message and ("lost sumo" in message) == (victim == "sumo")
        wait_until_gone(before)


def test_deadlines_memory_and_recycling_take_in_the_program(daemon, local):
    with daemon.make(junction(), step_timeout=1, recycle_after_episodes=1) as env:
        first = sumo_of(daemon, env)
        worker = psutil.Process(daemon.admin.instance(env.instance_id)["pid"])
        least = worker.memory_full_info().uss + first.memory_full_info().uss
        wait_until(lambda: (daemon.admin.instance(env.instance_id)["ram_bytes"] or 0) > least)
        assert_same(*([result[0] for result in play(one, 1)] for one in (env, local)))
        wait_until_gone([first])
        sumo_of(daemon, env).send_signal(signal.SIGSTOP)
        with pytest.raises(simd_client.SimulatorTimeout):
            env.step(0)


def test_its_own_error_is_quoted_if_it_cannot_start(daemon):
    table = junction()
    table["processes"][0]["command"][2] = "absent.sumocfg"
    with pytest.raises(simd_client.SpawnFailed, match=r"(?s)lost sumo, which exited with code 1.*\[sumo\] .*absent"):
        daemon.make(table)


@pytest.mark.proof
def test_simd_check_passes_the_example(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "sumo")
    command = [sys.executable, "-m", "simd", "check", "junction", "--steps=5", f"--config={tmp_path}/sumo/simd.toml"]
    done = subprocess.run(command, env={**os.environ, "XDG_STATE_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0 and "exact in a later episode" in done.stdout, done.stdout + done.stderr
