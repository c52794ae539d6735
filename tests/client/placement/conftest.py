import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

TOKEN = "one-token-for-all-hosts"


class Fleet(list):
    """Daemons that share a token."""

    @property
    def keywords(self):
        return {"address": [daemon.address for daemon in self], "token": TOKEN}

    def wait_until_empty(self):
        wait_until(lambda: not any(daemon.admin.instances() for daemon in self), what="every instance to end")


@pytest.fixture(scope="module")
def module_fleet(request, tmp_path_factory):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        folders = [tmp_path_factory.mktemp("d") for _ in request.module.CONFIGS]

        def start(folder, config):
            return stack.enter_context(Daemon(folder, config, token=TOKEN))

        yield Fleet(pool.map(start, folders, request.module.CONFIGS))


@pytest.fixture
def fleet(module_fleet):
    """A daemon on loopback for each of the file's CONFIGS. Each test starts with no instances."""
    yield module_fleet
    for daemon in module_fleet:
        for instance in daemon.admin.instances():
            daemon.admin.kill(instance["id"])


@pytest.fixture
def dead_address():
    """A port that is this test's, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"
