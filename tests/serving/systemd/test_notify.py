import os
import signal
import socket
import subprocess

import pytest

import simd
from simd.serving.systemd import Notifier
from tests.support.daemon import SIMD
from tests.support.waiting import wait_until


@pytest.mark.parametrize("systemd", ["abstract"], indirect=True)  # The other tests use a path.
def test_readiness_comes_first_then_each_reload_and_stopping_last(start_daemon, systemd):
    daemon = start_daemon(environ=systemd.environ)
    ready = systemd.receive()
    assert ready["READY"] == "1" and ready["STATUS"].startswith(f"{daemon.address}: no instances")
    assert "WATCHDOG" not in systemd.receive()
    for config, failed in (({"envz": {}}, True), ({}, False)):
        daemon.write_config(config)
        daemon.process.send_signal(signal.SIGHUP)
        assert int(systemd.expect("RELOADING")["MONOTONIC_USEC"]) > 0
        assert ("the last reload failed" in systemd.expect("READY")["STATUS"]) == failed
    daemon.stop()
    assert any("STOPPING=1" in message for message in systemd.drain())


def test_the_watchdog_is_fed_and_the_status_follows_instances(start_daemon, systemd):
    daemon = start_daemon(environ={**systemd.environ, "WATCHDOG_USEC": "600000"})
    with daemon.make("probes:Counter-v0") as env:
        env.reset()
        assert systemd.expect("STATUS", "1 attached")["WATCHDOG"] == "1"
        assert not {"NOTIFY_SOCKET", "WATCHDOG_USEC"} & set(env.get_wrapper_attr("environ")())
    # Nothing was delegated to this daemon, whatever its environment says.
    assert daemon.admin.status()["accounting"] == "polling"
    assert "kept by polling: " in daemon.log()


def test_a_daemon_that_cannot_start_never_says_that_it_is_ready(systemd, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*SIMD, "serve", f"--port={taken.getsockname()[1]}", "--grpc-port=0", f"--state-dir={tmp_path}/state"]
        environ = {**os.environ, **systemd.environ}
        result = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "cannot listen" in result.stderr
    assert systemd.drain() == []


def test_a_private_daemon_does_not_speak_for_its_programs_service(systemd, monkeypatch, tmp_path):
    monkeypatch.setenv("NOTIFY_SOCKET", systemd.environ["NOTIFY_SOCKET"])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    simd.local().close()
    assert systemd.drain() == []


@pytest.mark.parametrize(
    ("environ", "seconds"),
    [
        ({"WATCHDOG_USEC": "3000000", "WATCHDOG_PID": "{own}"}, 3),
        ({"WATCHDOG_USEC": "3000000", "WATCHDOG_PID": "{own}0"}, 0),
        ({"WATCHDOG_USEC": "soon"}, 0),
    ],
)
def test_only_this_processs_own_watchdog_counts(environ, seconds):
    assert Notifier({k: v.format(own=os.getpid()) for k, v in environ.items()}).watchdog_seconds == seconds


def test_a_manager_that_does_not_read_stalls_nothing(systemd, caplog):
    notifier = Notifier(systemd.environ)
    for _ in range(2000):
        notifier.send(STATUS="one\nREADY=1")
    assert systemd.receive() == {"STATUS": "one READY=1"}
    assert caplog.text.count("cannot notify") == 1


def test_journal_lines_carry_a_priority_and_no_time(tmp_path):
    config, log = tmp_path / "simd.toml", tmp_path / "log"
    config.write_text("")
    with open(log, "w") as stream:
        environ = {**os.environ, "JOURNAL_STREAM": f"{log.stat().st_dev}:{log.stat().st_ino}"}
        command = [*SIMD, "serve", f"--config={config}", "--port=0", f"--state-dir={tmp_path}/state"]
        daemon = subprocess.Popen(command, env=environ, stderr=stream)
    try:
        wait_until(lambda: "<6>the token is" in log.read_text(), 60, log.read_text)
        config.write_text("first = 1\nsecond = 2\n")
        daemon.send_signal(signal.SIGHUP)
        wait_until(lambda: "second" in log.read_text())
    finally:
        daemon.terminate()
        daemon.wait()
    assert [line[:3] for line in log.read_text().splitlines()] == ["<6>", "<6>", "<3>", "<3>", "<6>"]
