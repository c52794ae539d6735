"""A client finds the token unaided. Found or given, it sends it only to a server that proves it has it too."""

import os
import stat
import subprocess
import sys

import pytest

import simd_client
from simd_client.daemons import tokens
from simd_client.wire import link
from tests.serving.security.servers import Forwarder, Impostor

HEALTH = {"id": "x", "link": link.VERSION}


def assert_refused_without_the_token(server):
    with pytest.raises(simd_client.Unauthorized, match="simd token"):
        simd_client.make("probes:Counter-v0", address=server.address)
    assert b"/healthz" in server.heard
    assert b"authorization" not in server.heard.lower()


def test_the_same_user_needs_no_token_and_others_cannot_read_it(daemon, transport):
    with simd_client.make("probes:Counter-v0", address=daemon.address, transport=transport) as env:
        assert env.reset()[0][0] == 0
    files = (daemon.state_dir, daemon.state_dir / "token", daemon.state_dir / "run/simd.sock")
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o700, 0o600, 0o600]


@pytest.mark.parametrize("proof", [None, "", "0" * 64, ["x"], "\ud800"])
def test_a_server_that_names_the_token_file_without_proof_never_gets_the_token(daemon, proof):
    with Impostor(lambda _: {**HEALTH, "token_file": str(daemon.state_dir / "token"), "proof": proof}) as impostor:
        assert_refused_without_the_token(impostor)


def test_a_server_that_passes_the_challenge_on_to_the_daemon_never_gets_the_token(daemon):
    with Forwarder(daemon.port) as relay:
        assert_refused_without_the_token(relay)


def test_a_server_on_the_port_of_a_stopped_daemon_cannot_replay_its_proof(start_daemon):
    daemon = start_daemon()
    recorded = daemon.http("GET", "/healthz?challenge=" + "0" * 32, headers={}).json()
    assert recorded["proof"]
    admin = simd_client.Admin(daemon.address)
    admin.status()
    daemon.stop()
    with Impostor(lambda _: recorded, daemon.port) as impostor:
        with pytest.raises(simd_client.Unauthorized):
            admin.status()  # It has found the token before.
        assert_refused_without_the_token(impostor)


def test_a_server_cannot_pass_for_a_daemon_with_a_token_file_that_anyone_could_have_planted(tmp_path):
    planted = tmp_path / "token"
    planted.write_text("planted")
    planted.chmod(0o644)

    def answer(path):
        claim = f"127.0.0.1 {impostor.port}"
        proof = tokens.proof("planted", claim, path.partition("=")[2])
        return {**HEALTH, "token_file": str(planted), "claim": claim, "proof": proof}

    with Impostor(answer) as impostor:
        assert_refused_without_the_token(impostor)
        planted.chmod(0o600)
        assert simd_client.Admin(impostor.address).status()["id"] == "x"


@pytest.mark.parametrize("health", [{"id": "x"}, HEALTH, {**HEALTH, "claim": "plain \ud800", "proof": "0" * 64}])
def test_a_given_token_goes_to_no_server_that_merely_listens(health):
    with Impostor(lambda _: health) as impostor:
        with pytest.raises(simd_client.SimdError, match="was not sent" if "link" in health else "another release"):
            simd_client.make("probes:Counter-v0", address=impostor.address, token="given-token")
        assert b"given-token" not in impostor.heard


def test_importing_the_client_sends_no_token_to_such_a_server():
    with Impostor(lambda _: HEALTH) as impostor:
        environ = {**os.environ, "SIMD_ADDRESS": impostor.address, "SIMD_TOKEN": "given-token", "SIMD_REGISTER": "1"}
        subprocess.run([sys.executable, "-c", "import simd_client"], env=environ, check=True)
        assert b"/healthz" in impostor.heard and b"given-token" not in impostor.heard


def test_some_other_web_server_is_named_as_such():
    with (
        Impostor(lambda _: ["hello"]) as other,
        pytest.raises(simd_client.DaemonUnavailable, match="not a simd daemon"),
    ):
        simd_client.Admin(other.address).status()
