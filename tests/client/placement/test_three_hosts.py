"""Three hosts and a trainer, each in a network namespace of its own."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import simd_client
from simd_client import DaemonLost, NoCapacity, SimdWarning
from tests.client.placement.checks import COUNTER, assert_equals_sync_vector_env, spread_of, step
from tests.client.placement.conftest import TOKEN, Fleet
from tests.support.daemon import wait_until_gone
from tests.support.netns import Machine, isolated

pytestmark = pytest.mark.proof

BUDGETS = ("1200MB", "2400MB", "3600MB")


@pytest.fixture(scope="module")
def machines():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Machine()) for _ in BUDGETS]


@pytest.fixture(scope="module")
def daemons(machines, tmp_path_factory):
    def start(machine, folder, budget):
        config = {"resources": {"memory": budget}, "server": {"lease_timeout": "3s"}}
        return stack.enter_context(machine.daemon(folder, config, token=TOKEN))

    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield Fleet(pool.map(start, machines, [tmp_path_factory.mktemp("d") for _ in machines], BUDGETS))
    assert [machine.processes() for machine in machines] == [[], [], []]


@pytest.fixture
def fleet(daemons):
    yield daemons
    daemons.wait_until_empty()


@isolated
def test_one_vector_env_spans_the_hosts_and_equals_sync_vector_env(fleet):
    with simd_client.make_vec("Pendulum-v1", 6, max_episode_steps=15, **fleet.keywords) as envs:
        assert spread_of(envs, fleet) == [1, 2, 3]
        assert_equals_sync_vector_env(envs, "Pendulum-v1", max_episode_steps=15)
        peers = [connection.raddr for connection in psutil.Process().net_connections()]
        gateways = [(daemon.address.split(":")[1].lstrip("/"), daemon.grpc_port) for daemon in fleet]
        assert [[(p.ip.removeprefix("::ffff:"), p.port) for p in peers if p].count(g) for g in gateways] == [1, 1, 1]


@isolated
def test_a_killed_hosts_envs_fail_and_come_back_on_the_others(fleet, machines):
    with simd_client.make_vec(COUNTER, 6, length=100, **fleet.keywords) as envs:
        envs.reset(seed=0)
        envs.set_attr("gain", 2.0)
        machines[1].kill_all()
        try:
            with pytest.raises(DaemonLost) as caught:
                step(envs)
            assert list(caught.value.indices) == [1, 2]
            assert caught.value.results[1].tolist() == [2, 0, 0, 2, 2, 2]
            with pytest.warns(SimdWarning, match=f"skipping the host {fleet[1].address}"):
                envs.reset(options={"reset_mask": np.isin(range(6), [1, 2])})
            observations, rewards, *_ = step(envs)
            assert observations[:, 0].tolist() == [2, 1, 1, 2, 2, 2] and rewards.tolist() == [2] * 6
            assert sum(spread_of(envs, [fleet[0], fleet[2]])) == 6
        finally:
            fleet[1].process.wait()
            fleet[1].start()


@isolated
def test_envs_that_find_no_room_after_a_loss_come_back_with_their_host(fleet, machines):
    with simd_client.make_vec(COUNTER, 6, length=100, memory="1200MB", **fleet.keywords) as envs:
        envs.reset(seed=0)
        machines[0].kill_all()
        try:
            with pytest.raises(DaemonLost):
                step(envs)
            with pytest.warns(SimdWarning), pytest.raises(NoCapacity, match=f"{fleet[0].address}: unreachable"):
                step(envs)
        finally:
            fleet[0].process.wait()
            fleet[0].start()
        assert step(envs)[0][:, 0].tolist() == [0, 3, 3, 3, 3, 3]
        assert spread_of(envs, fleet) == [1, 2, 3]


@isolated
def test_a_partitioned_host_truncates_its_envs_holds_up_no_close_and_ends_its_own_instances(fleet, machines):
    def seconds_to_close(envs):
        began = time.monotonic()
        envs.close()
        return time.monotonic() - began

    with (
        simd_client.make_vec(COUNTER, 6, length=100, on_crash="truncate", **fleet.keywords) as envs,
        simd_client.make_vec(COUNTER, 3, **fleet.keywords) as others,
        ThreadPoolExecutor() as pool,
        pytest.MonkeyPatch.context() as patch,
    ):
        envs.reset(seed=0)
        others.reset(seed=0)
        assert spread_of(others, fleet)[1]
        stranded = [process for instance in fleet[1].admin.instances() for process in fleet[1].tree(instance["id"])]
        patch.setattr("simd_client.placement.host_list.ANSWER_SECONDS", 2.5)
        machines[1].cut_off()
        try:
            closing = pool.submit(seconds_to_close, others)
            with pytest.warns(SimdWarning, match="truncated"):
                *_, truncated, infos = step(envs)
            assert truncated.tolist() == [False, True, True, False, False, False]
            assert infos["simd"]["reason"][1] == "daemon_lost"
            with pytest.warns(SimdWarning, match=f"skipping the host {fleet[1].address}"):
                assert step(envs)[0][:, 0].tolist() == [2, 0, 0, 2, 2, 2]
            assert step(envs)[1].tolist() == [1] * 6
            assert closing.result() < 9  # Five are promised; its own timeouts would take ten or more.
            assert len(fleet[0].admin.instances() + fleet[2].admin.instances()) == 6
            assert sum(spread_of(envs, [fleet[0], fleet[2]])) == 6
            wait_until_gone(stranded)
        finally:
            machines[1].reconnect()
