"""Through mapped ports and tunnels, the daemon's own idea of its address is wrong."""

import pytest

import simd_client
from simd_client.transport import grpc
from tests.serving.security.servers import Forwarder, Impostor, shifted_tunnel
from tests.support.waiting import wait_until

COUNTER = "probes:Counter-v0"
CONFIG = {"server": {"lease_timeout": 3}}


def assert_steps(env):
    with env:
        env.reset(seed=0)
        assert env.step(1)[1] == 1.0


def test_ports_that_moved_together_are_found(daemon):
    with shifted_tunnel(daemon) as (rest, gateway):
        assert_steps(daemon.make(COUNTER, address=rest.address, transport="grpc"))
        assert b"Drive" in gateway.heard


@pytest.mark.parametrize("given_by", ["keyword", "variable"])
def test_a_grpc_port_that_moved_apart_can_be_given(daemon, monkeypatch, given_by):
    with Forwarder(daemon.port) as rest, Forwarder(daemon.grpc_port) as gateway:
        keywords = {"grpc_address": gateway.address} if given_by == "keyword" else {}
        monkeypatch.setenv("SIMD_GRPC_ADDRESS", "" if keywords else gateway.address)
        assert_steps(daemon.make(COUNTER, address=rest.address, transport="grpc", **keywords))
        assert gateway.heard


def test_another_daemon_at_the_likely_port_gets_no_token_and_the_unmoved_port_is_tried_next(daemon, start_daemon):
    with shifted_tunnel(daemon) as (rest, elsewhere), Forwarder(daemon.grpc_port, daemon.grpc_port):
        elsewhere.target = ("127.0.0.1", start_daemon().grpc_port)
        assert_steps(daemon.make(COUNTER, address=rest.address, transport="grpc"))
        assert b"Identify" in elsewhere.heard
        assert b"Drive" not in elsewhere.heard


def test_a_grpc_port_that_is_not_forwarded_gets_an_error_that_says_what_to_do(daemon, monkeypatch):
    monkeypatch.setattr(grpc, "_CONNECT_SECONDS", 1.0)
    with Forwarder(daemon.port) as rest, Impostor(lambda _: None) as no_gateway:
        env = daemon.make(COUNTER, address=rest.address, transport="grpc", grpc_address=no_gateway.address)
        with env, pytest.raises(simd_client.DaemonUnavailable, match=f"forward port {daemon.grpc_port}"):
            env.reset()


def test_a_tunnel_that_stops_forwarding_frees_its_instances_and_one_that_idles_does_not(daemon):
    with shifted_tunnel(daemon) as (sound, _), shifted_tunnel(daemon) as broken:
        idle = daemon.make(COUNTER, address=sound.address, transport="grpc")
        with daemon.make(COUNTER, address=broken[0].address, transport="grpc") as cut_off:
            cut_off.reset()
            assert b"Drive" in broken[1].heard
            for forwarder in broken:
                forwarder.flowing.clear()
            wait_until(lambda: [instance["id"] for instance in daemon.admin.instances()] == [idle.instance_id])
        assert_steps(idle)


def test_proxy_variables_are_ignored(daemon):
    code = f"import simd_client; print(simd_client.make('{COUNTER}', transport='grpc').reset()[0][0])"
    with Impostor(lambda _: None) as proxy:
        names = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
        environ = {case(name): f"http://{proxy.address}" for name in names for case in (str.lower, str.upper)}
        environ.update(no_proxy="", NO_PROXY="")
        assert daemon.python(code, **environ) == "0.0\n"
        assert daemon.cli("ps", env={**daemon.client_environ, **environ}).returncode == 0
        assert proxy.heard == b""
