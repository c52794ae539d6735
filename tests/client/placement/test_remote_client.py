"""One daemon, and a client in another network namespace."""

import subprocess
import sys
import time

import pytest

from tests.client.placement.checks import COUNTER
from tests.support.daemon import Daemon, wait_until_gone
from tests.support.netns import OWN_IP, Machine, isolated
from tests.support.waiting import wait_until

LEASE_SECONDS = 3

TRAINER = f"""
import sys, simd_client
used, unused = (simd_client.make({COUNTER!r}, transport="grpc") for _ in range(2))
used.reset()
print(used.instance_id, unused.instance_id, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path, {"server": {"lease_timeout": LEASE_SECONDS}}, args=[f"--host={OWN_IP}"]) as daemon:
        yield daemon


@isolated
def test_a_client_that_is_cut_off_loses_its_lease_in_time_and_an_idle_one_does_not(daemon):
    with Machine() as machine, daemon.make(COUNTER, transport="grpc") as idle:
        idle.reset()
        command, pipe = [*machine.prefix, sys.executable, "-c", TRAINER], subprocess.PIPE
        with subprocess.Popen(command, env=daemon.client_environ, stdin=pipe, stdout=pipe, text=True) as trainer:
            ids = trainer.stdout.readline().split()
            assert len(ids) == 2
            processes = [process for instance_id in ids for process in daemon.tree(instance_id)]
            machine.cut_off()
            cut_at = time.monotonic()
            wait_until(lambda: all(daemon.admin.instance(i)["state"] in ("stopping", "stopped") for i in ids))
            assert time.monotonic() - cut_at < LEASE_SECONDS + 5  # The margin is for polling on a busy host.
            wait_until_gone(processes)
            assert trainer.poll() is None
            trainer.kill()
        assert idle.step(1)[0][0] == 1
