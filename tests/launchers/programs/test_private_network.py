"""`private_network = true`. Multicast is sent only inside such a network."""

import io
import socket
import subprocess
import sys

import pytest

import simd_client
from tests.support.daemon import ROOT
from tests.support.netns import needs_private_networks
from tests.support.waiting import wait_until

pytestmark = needs_private_networks

PRIVATE = {"factory": "networked:Reporter", "gl": "none", "private_network": True}
AS_AN_ORDINARY_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]


def assert_apart(daemon, table):
    with socket.create_server(("", 0)) as outside, daemon.make_vec(table, 2) as envs:
        assert envs.call("interfaces") == (["lo"], ["lo"])
        envs.call("listen", outside.getsockname()[1])
        envs.call("join")
        envs.call("announce_own_id")
        assert envs.call("hear_all") == tuple([instance] for instance in envs.instance_ids)
        return envs.call("identity")[0]


@pytest.mark.parametrize("template", [True, False])
def test_copies_keep_one_port_and_hear_only_their_own_discovery(daemon, template):
    assert_apart(daemon, {**PRIVATE, "template": template, "envs_per_process": "auto"})


def test_an_ordinary_user_stays_that_user_and_gains_no_capability(start_daemon):
    daemon = start_daemon(prefix=AS_AN_ORDINARY_USER)
    assert assert_apart(daemon, PRIVATE) == (1000, 0)
    server = {"command": [sys.executable, "-m", "http.server", "8000"], "ready": {"port": 8000}}
    with daemon.make({**PRIVATE, "processes": [server]}) as env:
        assert env.run(sys.executable, "-c", "import socket; socket.create_connection(('127.0.0.1', 8000))") == 0


def test_the_daemon_holds_no_network_once_its_instance_has_ended(daemon):
    def held():
        listing = subprocess.run(["ls", "-l", f"/proc/{daemon.pid}/fd"], capture_output=True, text=True).stdout
        return listing.count("net:[")

    with daemon.make(PRIVATE):
        assert held() == 1
    wait_until(lambda: not held())


def test_where_it_is_forbidden_the_start_fails_and_says_what_to_change(start_daemon):
    forbid = 'echo 0 > /proc/sys/user/max_net_namespaces; exec "$@"'  # The limit of this user namespace alone.
    daemon = start_daemon(prefix=["unshare", "-Ur", "sh", "-ec", forbid, "sh"])
    with pytest.raises(simd_client.SpawnFailed, match=r"refuses a network namespace.*sysctl user.max_net_namespaces="):
        daemon.make(PRIVATE)


def test_a_display_works_inside(daemon):
    client = "import time, tests.support.x11 as x; assert x.answers(x.connect_or_none()); print('drew'); time.sleep(99)"
    program = {"command": [sys.executable, "-c", client], "display": True, "ready": {"output": "drew"}, "cwd": ROOT}
    daemon.make({**PRIVATE, "processes": [program]}).close()


def test_a_debugger_reaches_the_trainer_from_inside_again_and_again(daemon, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("c\nc\nc\n"))
    with daemon.make({**PRIVATE, "factory": "networked:stopping_first"}) as env:
        assert [env.debug(), env.debug()] == [None, None]
    assert sys.stdin.read() == ""
