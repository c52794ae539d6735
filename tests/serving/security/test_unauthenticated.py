"""Unauthenticated and stalled connections cannot use up the daemon."""

import asyncio
import contextlib
import socket
import ssl
import sys

import pytest

from simd.serving.unauthenticated import MOST_UNAUTHENTICATED, accepting
from simd_client.wire import control
from tests.serving.rest import wire
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

COUNTER = "probes:Counter-v0"
CROWD = MOST_UNAUTHENTICATED + 150
HALF_A_GREETING = {"http": b"GET /healthz HTT", "tls": b"\x16\x03\x01\x02\x00\x01", "unix": b'{"nonce": "x"}'}
# Runs the `python -m simd ...` that follows it.
WITH_SHORT_DEADLINES = """
import runpy, sys
from simd.serving import unauthenticated
unauthenticated.HANDSHAKE_SECONDS = unauthenticated.STALL_SECONDS = 3.0
del sys.argv[:3]
runpy.run_module("simd", run_name="__main__")
"""


@pytest.fixture(scope="module")
def secure(tmp_path_factory, certificates):
    with Daemon(tmp_path_factory.mktemp("d"), {"server": {"tls_certificate": certificates.both}}) as daemon:
        yield daemon


def still_open(sockets):
    return sum(not wire.is_hung_up(sock) for sock in sockets)


def dial_unix(daemon):
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with control.short_path(str(daemon.state_dir / "run/simd.sock")) as path:
        sock.connect(path)
    return sock


@pytest.mark.parametrize("door", ["http", "tls", "unix"])
def test_connections_without_the_token_are_bounded_and_keep_no_client_out(daemon, secure, certificates, door):
    daemon = secure if door == "tls" else daemon
    with contextlib.ExitStack() as stack:
        earlier = stack.enter_context(daemon.make(COUNTER, ca_file=certificates.ca))
        earlier.reset()
        crowd = [stack.enter_context((dial_unix if door == "unix" else wire.dial)(daemon)) for _ in range(CROWD)]
        for sock in crowd:
            with contextlib.suppress(ConnectionError):
                sock.sendall(HALF_A_GREETING[door])
        with daemon.make(COUNTER, token=None, ca_file=certificates.ca) as later:
            later.reset()
            # Both of the client's connections came after the crowd, so all of that has been accepted by now.
            assert 0 < still_open(crowd) <= MOST_UNAUTHENTICATED
        assert earlier.step(1)[1] == 1.0


def test_stalled_connections_are_ended_on_every_port_but_an_idle_lease_is_not(start_daemon):
    daemon = start_daemon({"server": {"tls": True}}, prefix=[sys.executable, "-c", WITH_SHORT_DEADLINES])
    with contextlib.ExitStack() as stack:
        idle = stack.enter_context(daemon.make(COUNTER, transport="grpc"))
        idle.reset()
        ports = [daemon.port] * 5 + [daemon.grpc_port]
        stalled = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for port in ports]
        stalled.append(stack.enter_context(dial_unix(daemon)))
        for index in range(2):
            stalled[index] = stack.enter_context(ssl._create_unverified_context().wrap_socket(stalled[index]))
        stalled[0].sendall(b"POST /v1/instances HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        wire.answer(stalled[0])
        stalled[0].sendall(b" ")
        assert wire.call(stalled[1], daemon, "GET", "/v1/status")[0] == 200
        stalled[1].sendall(b"GET /v1/sta")
        stalled[2].sendall(HALF_A_GREETING["http"])
        stalled[3].sendall(HALF_A_GREETING["tls"])
        stalled[:2] = [stack.enter_context(socket.socket(fileno=sock.detach())) for sock in stalled[:2]]
        wait_until(lambda: not still_open(stalled), 60, lambda: list(map(wire.is_hung_up, stalled)))
        assert idle.step(1)[1] == 1.0


def test_a_connection_that_comes_just_as_the_daemon_stops_is_no_fault(caplog):
    async def stop_as_one_comes():
        with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
            async with accepting(listener, serve=None):
                await asyncio.sleep(0)
                client.connect(listener.getsockname())
                await asyncio.sleep(0)  # The loop sees it in the round in which this block ends.

    asyncio.run(stop_as_one_comes())
    assert caplog.text == ""
