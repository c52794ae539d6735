import json
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from PIL import Image
from typer.testing import CliRunner

import simd_client
from simd.cli import app
from simd.cli.common import console
from simd.errors import SetupError
from simd.host.folders import Folders
from tests.support.daemon import SIMD, wait_until_gone
from tests.support.waiting import wait_until

pytestmark = pytest.mark.own_daemon


@pytest.fixture
def simd(daemon, monkeypatch):
    """Runs a command in this process, which saves a second of imports."""
    monkeypatch.setattr(console, "width", 200)

    def run(*args):
        environ = {"SIMD_ADDRESS": daemon.address, "SIMD_TOKEN": daemon.token}
        result = CliRunner().invoke(app, list(map(str, args)), env=environ, catch_exceptions=False)
        return subprocess.CompletedProcess(args, result.exit_code, result.stdout, result.stderr)

    return run


def fails_in_one_line(result, message):
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1 and message in result.stderr, result.stderr


def test_an_operator_spawns_inspects_restarts_and_kills(simd, tmp_path):
    spawned = simd("spawn", "exhibits:Talker-v0", "-n", 2, "-k", "greeting=[1,2]", "--json")
    first, second = (instance["id"] for instance in json.loads(spawned.stdout)["instances"])
    table = simd("ps").stdout
    assert first in table and "ready" in table and " MB" in table
    assert "2 ready" in simd("status").stdout and second in simd("top").stdout
    assert simd("snapshot", first[:6], tmp_path / "frame.jpg").returncode == 0
    assert Image.open(tmp_path / "frame.jpg").size == (16, 16)
    assert json.loads(simd("restart", first[:6], "--json").stdout)["instances"][0]["generation"] == 2
    log = simd("logs", first).stdout
    assert log.startswith("[1, 2]\n") and "restarted by an operator" in log
    fails_in_one_line(simd("kill", first, "nobody", second), "nobody")
    assert json.loads(simd("ps", "--json").stdout) == {"instances": []}
    assert "stopped" in simd("ps", "--all").stdout


def test_an_operator_finds_last_nights_crash_and_ends_a_trainer(daemon, simd):
    with daemon.make("exhibits:Talker-v0", greeting="\x1b[2Jlast words") as env, daemon.make("exhibits:Talker-v0"):
        with pytest.raises(simd_client.SimulatorCrashed):
            env.crash()
        name, trainer = env.instance_id, daemon.admin.instances()[0]["trainer"]["id"]
        assert re.search(rf"trainer {trainer} .*pid {os.getpid()}\): 2 instances, RAM", simd("ps").stdout)
        assert simd("kill", name, "--trainer", trainer).returncode == 2
        assert simd("kill", "--trainer", trainer).stdout.count("stopped") == 2
    assert "crashed SIGSEGV, then killed" in simd("ps", "--all").stdout
    story = simd("events", "--faults", "--trainer", trainer).stdout
    assert name in story and "peak RAM" in story and "| last words" in story and "started" not in story
    assert json.loads(simd("events", name, "-n", 1, "--json").stdout)["events"][0]["kind"] == "killed"


def test_logs_are_followed_until_the_instance_ends(daemon):
    name = daemon.admin.spawn("misbehaving:Misbehaving-v0")[0]["id"]
    with subprocess.Popen([*SIMD, "logs", "-f", name], env=daemon.client_environ, stdout=subprocess.PIPE) as follower:
        assert follower.stdout.readline() == b"the simulator is starting\n"
        daemon.admin.kill(name)
        assert b"killed by an operator" in follower.stdout.read()
    assert follower.returncode == 0


def test_the_token_is_printed_and_found_unaided(daemon):
    environ = {name: value for name, value in daemon.client_environ.items() if name != "SIMD_TOKEN"}
    assert daemon.cli("token", env=environ).stdout == daemon.token + "\n"
    assert daemon.cli("token", "--state-dir", daemon.state_dir, env=environ).stdout == daemon.token + "\n"
    assert (daemon.state_dir / "token").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["spawn", "Cartpole-v1"], "Did you mean CartPole-v1"),
        (["spawn", "CartPole-v1", "--memory", "big"], "--memory: 'big' is not a size"),
        (["spawn", "CartPole-v1", "--memory-limit", "2"], "--memory-limit: '2' would mean 2 bytes"),
        (["demos", "CartPole-v1", "-n", 1, "-o", "unused", "--wait", "soon"], "--wait: 'soon' is not a duration"),
        (["spawn", "CartPole-v1", "-n", 10**6], "count"),
        (["logs", "zzz"], "no instance"),
        (["ps", "--address", "host:port"], "not a daemon's address"),
        (["kill", "--trainer", "nobody"], "no live instance has the trainer 'nobody'"),
        (["serve", "--check", "--config", "/no/such.toml"], "cannot read the config file /no/such.toml"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_1(simd, args, message):
    fails_in_one_line(simd(*args), message)


def test_the_demo_names_the_extra_that_it_lacks(simd, monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    fails_in_one_line(simd("demo"), "`mujoco` extra")


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_busy_port_is_a_one_line_error(daemon, tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = daemon.cli("serve", "--state-dir", tmp_path, "--port=0", flag, taken.getsockname()[1])
    fails_in_one_line(result, f"Address already in use; pass another {flag}")


def test_a_second_daemon_on_one_state_folder_is_a_one_line_error(daemon):
    with daemon.make("CartPole-v1") as env:
        fails_in_one_line(daemon.cli("serve", "--state-dir", daemon.state_dir, "--port=0"), f"(pid {daemon.pid})")
        assert env.reset()[0].shape == (4,) and env.simd_transport == "local"


def test_a_state_folder_of_a_later_format_is_left_alone(tmp_path):
    (tmp_path / "format").write_text("2\n")
    with pytest.raises(SetupError, match="has format '2'"), Folders(tmp_path, None, False).claim():
        pass
    assert (tmp_path / "format").read_text() == "2\n"


def test_ctrl_c_ends_a_daemon_that_is_still_starting(tmp_path):
    os.mkfifo(config := tmp_path / "simd.toml")
    command = [*SIMD, "serve", "--config", config, "--state-dir", tmp_path / "state", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process, open(config, "w"):
        try:
            process.send_signal(signal.SIGINT)
            assert (process.wait(30), process.stderr.read()) == (-signal.SIGINT, b"")
        finally:
            process.kill()


def test_ctrl_c_ends_the_demo_as_it_steps_and_leaves_nothing(tmp_path):
    options = {"cwd": tmp_path, "env": {**os.environ, "XDG_STATE_HOME": str(tmp_path), "PYTHONUNBUFFERED": "1"}}
    with subprocess.Popen([*SIMD, "demo", "--steps=100000000"], stdout=subprocess.PIPE, text=True, **options) as demo:
        try:
            address = demo.stdout.readline().split()[-1].rstrip(".")
            admin = simd_client.Admin(address, next(tmp_path.glob("simd/*/token")).read_text().strip())
            wait_until(lambda: sum(instance["steps"] > 0 for instance in admin.instances()) == 4, 120)
            everything = psutil.Process(demo.pid).children(recursive=True)
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 130
        finally:
            demo.kill()
    wait_until_gone(everything)
    assert list(tmp_path.rglob("*")) == [tmp_path / "simd"]
