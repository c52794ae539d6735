import socket
import ssl
import subprocess
from pathlib import Path

import grpc
import httpx
import pytest
import tomli_w
from cryptography.hazmat.primitives import serialization

import simd_client
from simd.config.models import Server
from simd.errors import SetupError
from simd.serving.identity import set_up_tls
from simd_client.daemons.host import Host
from tests.serving.security.servers import Forwarder
from tests.support.daemon import SIMD, Daemon
from tests.support.waiting import wait_until

COUNTER = "probes:Counter-v0"


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory, certificates):
    config = {"server": {"tls_certificate": certificates.certificate, "tls_key": certificates.key}}
    with Daemon(tmp_path_factory.mktemp("d"), config) as daemon:
        daemon.keywords["ca_file"] = certificates.ca
        daemon.admin = simd_client.Admin(**daemon.keywords)
        yield daemon


def test_an_env_runs_over_tls(daemon, transport):
    assert daemon.address.startswith("https://")
    with daemon.make(COUNTER, transport=transport) as env:
        env.reset(seed=0)
        assert env.step(1)[1] == 1.0
        assert env.simd_transport == transport


def test_both_ports_present_the_certificate(daemon, certificates):
    context = ssl.create_default_context(cafile=certificates.ca)
    context.set_alpn_protocols(["h2", "http/1.1"])
    for port in (daemon.port, daemon.grpc_port):
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="127.0.0.1") as sock:
            assert sock.getpeercert(True) == ssl.PEM_cert_to_DER_cert(Path(certificates.certificate).read_text())


def test_neither_port_speaks_in_the_clear(daemon):
    answer = httpx.get(
        f"http://127.0.0.1:{daemon.port}/v1/status",
        headers={"Authorization": f"Bearer {daemon.token}"},
        trust_env=False,
    )
    assert (answer.status_code, answer.json()["error"]) == (426, "tls_required")
    channel = grpc.insecure_channel(f"127.0.0.1:{daemon.grpc_port}", [("grpc.enable_http_proxy", 0)])
    with channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        channel.unary_unary("/simd.v1.Gateway/Identify")(b"", timeout=30)


def test_the_ca_can_come_from_the_environment_and_the_token_is_still_found(daemon, certificates):
    code = f"import simd_client; print(simd_client.make('{COUNTER}', transport='grpc').reset()[0][0])"
    assert daemon.python(code, SIMD_CA_FILE=certificates.ca, SIMD_TOKEN="") == "0.0\n"


def test_a_certificate_that_does_not_check_out_is_refused_with_advice(daemon, certificates):
    for ca_file in (None, certificates.other_ca):
        with pytest.raises(simd_client.DaemonUnavailable, match="SIMD_CA_FILE"):
            daemon.make(COUNTER, ca_file=ca_file)
    with pytest.raises(simd_client.SimdError, match="cannot read the CA file"):
        daemon.make(COUNTER, ca_file=daemon.folder / "missing.pem")
    with Forwarder(daemon.port) as other_name, pytest.raises(simd_client.DaemonUnavailable, match="mismatch"):
        daemon.make(COUNTER, address=f"https://{other_name.address}")


def test_a_spawn_may_outlast_the_socket_timeout_though_session_tickets_arrive_first(daemon):
    checks = []
    with Host(**daemon.keywords).connect() as connection:
        assert connection.socket.version() == "TLSv1.3"
        connection.socket.settimeout(1)
        request = {"env": "exhibits:Talker-v0", "kwargs": {"start_seconds": 2}}
        answer = connection.request("POST", "/v1/instances", request, lambda: checks.append(None))
        assert connection.socket.session.has_ticket
    assert answer["instances"][0]["state"] == "ready"
    assert len(checks) >= 2


def test_a_lease_over_tls_outlives_a_fork_and_ends_with_its_client(daemon, certificates):
    code = f"""
import os, simd_client
env = simd_client.make("{COUNTER}")
if os.fork() == 0:
    raise SystemExit
os.wait()
env.reset()
os._exit(0)
"""
    daemon.python(code, SIMD_CA_FILE=certificates.ca)
    wait_until(lambda: not daemon.admin.instances())


def test_one_file_can_hold_both_and_a_stop_waits_for_no_silent_peer(start_daemon, certificates):
    daemon = start_daemon({"server": {"tls_certificate": certificates.both}})
    with daemon.make(COUNTER, ca_file=certificates.ca, transport="grpc") as env:
        env.reset()
        with socket.create_connection(("127.0.0.1", daemon.port)):
            daemon.stop()
    assert "ERROR" not in daemon.log()


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        ("missing", "key", "missing.pem: No such file"),
        ("certificate", "other_key", "another certificate's"),
        ("certificate", None, "server.tls_key is not set"),
        ("certificate", "locked", "passphrase"),
        (None, "key", "server.tls_certificate is not"),
    ],
)
def test_bad_tls_files_are_refused_with_the_cause(tmp_path, certificates, certificate, key, cause):
    private = serialization.load_pem_private_key(Path(certificates.key).read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"x")
    (tmp_path / "locked.pem").write_bytes(private.private_bytes(*form))
    names = {"tls_certificate": certificate, "tls_key": key}
    files = {setting: getattr(certificates, name, tmp_path / f"{name}.pem") for setting, name in names.items() if name}
    with pytest.raises(SetupError, match=cause):
        set_up_tls(Server(**files), "127.0.0.1")


def test_a_bad_tls_file_stops_the_daemon_with_one_line(tmp_path):
    server = {"tls_certificate": "missing.pem", "port": 0, "state_dir": "state"}
    (tmp_path / "simd.toml").write_text(tomli_w.dumps({"server": server}))
    result = subprocess.run([*SIMD, "serve", "-c", tmp_path / "simd.toml"], capture_output=True, text=True, timeout=90)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "missing.pem: No such file" in line


def test_a_certificate_and_no_tls_contradict_each_other(certificates):
    with pytest.raises(SetupError, match="turns TLS off"):
        set_up_tls(Server(tls=False, tls_certificate=certificates.both), "127.0.0.1")


def test_the_daemons_own_certificate_is_private_and_kept_and_damage_is_named(tmp_path):
    settings = Server(state_dir=tmp_path)
    assert set_up_tls(settings, "127.0.0.1") is None
    assert set_up_tls(settings, "0.0.0.0").own_certificate == set_up_tls(settings, "::").own_certificate
    (file,) = tmp_path.glob("tls/*")
    assert file.stat().st_mode & 0o777 == 0o600
    file.write_text(file.read_text()[:-100])
    with pytest.raises(SetupError, match="is damaged"):
        set_up_tls(settings, "0.0.0.0")
