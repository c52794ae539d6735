"""With nothing but an address and the token, nobody on the way reads the token or can force plain text."""

import contextlib
import json
import ssl
import subprocess
import urllib.request

import gymnasium
import pytest
import trustme

import simd_client
from simd_client.daemons import challenge
from tests.serving.security.servers import Forwarder
from tests.support.daemon import SIMD, Daemon, venv_python
from tests.support.equality import assert_same
from tests.support.netns import OWN_IP, Machine, isolated


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    with Machine() as machine, machine.daemon(tmp_path_factory.mktemp("far")) as daemon:
        daemon.ip = machine.ip
        yield daemon


@contextlib.contextmanager
def relayed(daemon, host, target_host, rest_tls=None, grpc_tls=None):
    """The keywords that lead through two relays, and the relays."""
    with (
        Forwarder(daemon.port, 0, host, target_host, rest_tls) as rest,
        Forwarder(daemon.grpc_port, 0, host, target_host, grpc_tls) as gateway,
    ):
        yield {"address": rest.address, "grpc_address": gateway.address, "transport": "grpc"}, (rest, gateway)


def heard(relays):
    return b"".join(relay.heard for relay in relays)


def assert_same_as_local(daemon, **keywords):
    with daemon.make("CartPole-v1", **keywords) as env, gymnasium.make("CartPole-v1") as local:
        assert_same([env.reset(seed=0), env.step(1)], [local.reset(seed=0), local.step(1)])


def another_certificate():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert(challenge.CERTIFICATE_NAME, OWN_IP).configure_cert(context)
    context.set_alpn_protocols(["h2", "http/1.1"])
    return context


@isolated
def test_any_scheme_works_and_a_relay_records_nothing_readable(far):
    for host in (OWN_IP, "127.0.0.1"):
        with relayed(far, host, far.ip) as (keywords, relays):
            for scheme in ("", "http://", "https://"):
                assert_same_as_local(far, **{**keywords, "address": scheme + keywords["address"]})
            assert all(relay.heard for relay in relays)
            assert not any(text in heard(relays) for text in (far.token.encode(), b"CartPole", b"Drive"))


@isolated
def test_a_relay_with_another_certificate_never_gets_the_token(far):
    with relayed(far, OWN_IP, far.ip, rest_tls=another_certificate()) as (keywords, relays):
        with pytest.raises(simd_client.DaemonUnavailable, match="has presented another"):
            far.make("CartPole-v1", **{**keywords, "address": f"https://{keywords['address']}"})
        assert b"challenge" in heard(relays) and far.token.encode() not in heard(relays)
    with relayed(far, OWN_IP, far.ip, grpc_tls=another_certificate()) as (keywords, relays):
        with pytest.MonkeyPatch.context() as patch, far.make("CartPole-v1", **keywords) as env:
            patch.setattr("simd_client.transport.grpc._CONNECT_SECONDS", 1.0)
            with pytest.raises(simd_client.DaemonUnavailable, match="its gRPC port does not"):
                env.reset()
        assert relays[1].heard == b""


@isolated
def test_a_relay_that_strips_tls_never_gets_the_token(far):
    for host in (OWN_IP, "127.0.0.1"):
        with Forwarder(far.port, 0, host, far.ip, strips_tls=True) as relay:
            with pytest.raises(simd_client.Unauthorized, match="has not agreed"):
                far.make("CartPole-v1", address=relay.address)
            assert b"challenge" in relay.heard and far.token.encode() not in relay.heard


@isolated
def test_plain_text_beyond_loopback_needs_the_operators_consent(tmp_path):
    with Daemon(tmp_path / "a") as daemon, relayed(daemon, OWN_IP, "127.0.0.1") as (keywords, relays):
        with pytest.raises(simd_client.Unauthorized, match="--no-tls"):
            daemon.make("CartPole-v1", **keywords)
        env = daemon.make("CartPole-v1", **{**keywords, "address": daemon.address})
        with env, pytest.raises(simd_client.DaemonUnavailable, match="--no-tls"):
            env.reset()
        assert daemon.token.encode() not in heard(relays)
    with Daemon(tmp_path / "b", args=[f"--host={OWN_IP}", "--no-tls"]) as daemon:
        assert daemon.address.startswith("http://") and "without TLS" in daemon.log()
        assert_same_as_local(daemon, transport="grpc")
        with pytest.raises(simd_client.DaemonUnavailable, match="TLS to"):
            daemon.make("CartPole-v1", address=daemon.address.replace("http", "https"))


@isolated
def test_its_own_host_needs_no_token_and_python_38_connects(tmp_path):
    with Daemon(tmp_path, args=["--host=0.0.0.0"]) as daemon:
        assert_same_as_local(daemon, address=f"127.0.0.1:{daemon.port}", token=None)
        code = "import simd_client; print(simd_client.make('CartPole-v1', transport='grpc').reset()[1])"
        environ = {"SIMD_ADDRESS": f"{OWN_IP}:{daemon.port}", "PYTHONPATH": simd_client.__path__[0] + "/.."}
        assert daemon.python(code, venv_python("old"), **environ) == "{}\n"


@isolated
def test_the_printed_certificate_serves_other_clients_and_its_fingerprint_is_logged(far):
    printed = far.cli("token", "--certificate").stdout
    offline = subprocess.check_output([*SIMD, "token", "--certificate", f"--state-dir={far.state_dir}"], text=True)
    assert printed == offline and "PRIVATE" not in printed
    assert challenge.fingerprint(ssl.PEM_cert_to_DER_cert(printed)) in far.log()
    context = ssl.create_default_context(cadata=printed)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    assert json.load(opener.open(f"{far.address}/healthz"))["status"] == "ok"
