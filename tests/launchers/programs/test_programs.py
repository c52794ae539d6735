"""`processes`, with programs that are small enough to misbehave on demand."""

import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import probes
import pytest

import simd_client
from simd.config import loader, placeholders
from simd.errors import SetupError
from simd.simulators.launchers import ENV_TYPES
from tests.support.daemon import ENVS
from tests.support.waiting import wait_until

SERVER = "import socket, sys\ns = socket.create_server(('', int(sys.argv[1])))\n"
SERVER += "while True: s.accept()[0].sendall(sys.argv[2].encode())"


def server(port="{port.a}", answer="{instance.id}", **more):
    return {"name": "server", "command": [sys.executable, "-Sc", SERVER, port, answer], "ready": {"port": port}, **more}


def shell(script, **more):
    return {"command": ["sh", "-c", script], **more}


def table(*processes, **more):
    return {"factory": "networked:Reporter", "gl": "none", "processes": list(processes), **more}


def test_placeholders_are_filled_in_commands_variables_and_kwargs(daemon):
    kwargs = {
        "a": "{port.a}",
        "b": ("x", "{port.b}"),
        "url": "é:{port.a}",
        "gpu": "{instance.gpu}",
        "file": "{episode}.mp4",
    }
    writer = shell('echo "$OWN ${SHARED} {{port.a}}" > seen; sleep 99', cwd="{instance.folder}", ready={"file": "seen"})
    writer["environment"] = {"OWN": "{port.b}"}
    with daemon.make(table(server(), writer, kwargs=kwargs, environment={"SHARED": "{instance.id}"})) as env:
        a, (_, b), environ = env.given["a"], env.given["b"], env.environ()
        assert dict(env.given) == {"a": a, "b": ["x", b], "url": f"é:{a}", "gpu": None, "file": "{episode}.mp4"}
        assert a != b and env.ask(a) == environ["SHARED"] == env.instance_id
        with open(f"{environ['SIMD_INSTANCE_FOLDER']}/seen") as seen:
            assert wait_until(seen.read) == f"{b} {env.instance_id} {{port.a}}\n"


def test_braces_in_an_entry_with_no_processes_keep_their_meaning(daemon):
    kwargs = {"template": "{{a.b}} {a.b} {port.a}"}
    with pytest.warns(simd_client.SimdWarning, match=r"add `processes = \[\]`"):
        env = daemon.make({"factory": "networked:Reporter", "kwargs": kwargs})
    with env:
        assert dict(env.given) == kwargs


def test_each_starts_once_the_one_before_is_ready_and_the_worker_last(daemon, tmp_path):
    flood = "head -c 3000000 /dev/zero | tr '\\0' '\\n'"
    first = shell(
        f"sleep 0.2; echo 1 >> order; echo up on {{port.a}}; {flood}; sleep 99", ready={"output": r"^up on \d+$"}
    )
    second = shell("sleep 0.2; echo 2 >> order; touch done; sleep 99", ready={"file": "done"})

    def build():
        with open("order", "a") as order:
            order.write("3\n")
        return probes.Counter()

    with daemon.make(table(first, second, factory=build, cwd=tmp_path)):
        assert (tmp_path / "order").read_text().split() == ["1", "2", "3"]


def test_a_folder_that_is_missing_fails_the_start(daemon):
    with pytest.raises(simd_client.SpawnFailed, match=r"the cwd of sh, .*nowhere, is no folder"):
        daemon.make(table(shell("sleep 99", cwd="nowhere")))


def test_a_program_can_end_its_own_child(daemon):
    code = "import subprocess as s; p = s.Popen(['sleep', '99']); p.terminate(); print(p.wait()); s.run(p.args)"
    daemon.make(
        table({"command": [sys.executable, "-uc", code], "ready": {"output": "^-15"}}), start_timeout=20
    ).close()


@pytest.mark.parametrize("pattern", [".*READY", "(x+x+)+READY"])
def test_nothing_that_a_program_prints_stalls_the_daemon(daemon, pattern):
    long_line = shell("head -c 300000 /dev/zero | tr '\\0' x; echo; sleep 99", ready={"output": pattern})
    with pytest.raises(simd_client.SpawnFailed, match="READY"):
        daemon.make(table(long_line), start_timeout=1)


def test_a_line_that_c_would_hold_back_is_seen(daemon):
    grep = shell("(echo listening; sleep 99) | grep listening", ready={"output": "listening"})
    daemon.make(table(grep), start_timeout=20).close()


@pytest.mark.parametrize(
    ("ready", "what"),
    [({"port": "{port.a}"}, r"listen on port \d+"), ({"output": "up"}, "print 'up'"), ({"file": "f"}, "make /")],
)
def test_one_that_never_becomes_ready_is_named_with_its_last_output(daemon, ready, what):
    chatty = shell("while :; do seq 40; sleep 0.05; done", name="chatty")
    with pytest.raises(simd_client.SpawnFailed, match=rf"(?s)start_timeout.*waiting for sh to {what}.*\[sh\] loading"):
        daemon.make(table(chatty, shell("echo loading; sleep 99", ready=ready)), start_timeout=2)


def test_an_exit_that_nobody_asked_for_is_a_crash_and_one_at_close_is_no_fault(daemon, tmp_path):
    waiter = shell("trap 'echo > flushed; exit' TERM; until rm quit; do sleep 0.02; done 2>/dev/null; echo bye")
    with daemon.make(table(waiter, cwd=tmp_path)) as env:
        env.reset()
        (tmp_path / "quit").touch()
        with pytest.raises(simd_client.SimulatorCrashed, match=r"(?s)lost sh, which exited with code 0.*\[sh\] bye"):
            wait_until(lambda: env.step(0) is None)
        env.reset()
    assert (tmp_path / "flushed").exists() and not daemon.admin.instance(env.instance_id)["last_exit"]["fault"]


def test_an_envs_own_exception_still_arrives(daemon):
    with daemon.make(table(server())) as env, pytest.raises(TypeError, match="argument"):
        env.ask()


def test_a_strangers_listener_does_not_count_and_is_never_connected_to(daemon):
    with socket.create_server(("", 0)) as stranger:
        port = stranger.getsockname()[1]
        with pytest.raises(simd_client.SpawnFailed, match=f"Another program listens on port {port}.*private_network"):
            daemon.make(table(shell("sleep 99", ready={"port": port})), start_timeout=1.5)
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


@pytest.mark.parametrize("then", ["sleep 99", "echo Address already in use; exit 1"], ids=["runs on", "exits"])
def test_a_port_that_is_lost_to_a_race_is_tried_again(daemon, tmp_path, then):
    """The first try tells the test its port, and goes on once the test has taken that."""
    first_try = f"echo $1 > draft; mv draft port; until [ -e taken ]; do sleep 0.02; done; {then}"
    racer = server()
    racer["command"] = [
        "sh",
        "-c",
        f'[ -e port ] && shift && exec "$@"; {first_try}',
        "sh",
        "{port.a}",
        *racer["command"],
    ]
    with socket.socket() as thief, ThreadPoolExecutor() as pool:
        making = pool.submit(daemon.make, table(racer, cwd=tmp_path, kwargs={"port": "{port.a}"}))
        wait_until((tmp_path / "port").exists)
        thief.bind(("", int((tmp_path / "port").read_text())))
        thief.listen()
        (tmp_path / "taken").touch()
        with making.result() as env:
            assert env.given["port"] != thief.getsockname()[1] and env.ask(env.given["port"]) == env.instance_id


def test_a_program_gets_a_display_and_its_env_the_same_one(daemon):
    client = [sys.executable, "-c", "import os, time; print('on', os.environ['DISPLAY']); time.sleep(99)"]
    with daemon.make(table({"command": client, "display": True, "ready": {"output": "on :"}})) as env:
        assert f"on {env.environ()['DISPLAY']}" in daemon.admin.logs(env.instance_id)


def test_what_cannot_work_is_refused_before_anything_starts(daemon):
    with pytest.raises(simd_client.SpawnFailed, match="no-such-simulator is not on PATH"):
        daemon.make(table({"command": ["no-such-simulator"]}))
    with pytest.raises(simd_client.SpawnFailed, match="would share their programs"):
        daemon.make_vec(table(server()), 2, envs_per_process=2)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"processes": [{"command": "sumo -c a"}]}, "processes.0.command: no shell runs it"),
        ({"processes": ["sumo"]}, "write each process as a table"),
        ({"processes": [{"command": []}]}, "processes.0.command: "),
        ({"processes": [{"command": ["a", "{prot.x}"]}]}, "processes.0.command.1: {prot.x} is no placeholder"),
        ({"processes": [{"command": ["a"], "environment": {"A": "{id}"}}]}, "{id} is no placeholder; there are {port"),
        ({"processes": [], "kwargs": {"a": ["{port}"]}}, "kwargs: {port} is no placeholder"),
        ({"processes": [{"command": ["a"], "ready": {"prot": 1}}]}, "ready.prot: unknown key; did you mean 'port'"),
        ({"processes": [{"command": ["a"], "ready": {"port": 70000}}]}, "'70000' is not a port"),
        ({"processes": [{"command": ["a"], "ready": {"output": "("}}]}, "is not a regular expression"),
    ],
)
def test_a_bad_entry_is_an_error_when_it_is_read(entry, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        loader.parse_table({"id": "A-v0", **entry}, {}, ENV_TYPES, ENVS)


def test_paths_are_relative_to_the_config_and_other_braces_are_plain_text():
    words = ["bin/sim", 8, "${HOME}", '{"a": 1}', r"\d{3}", "{}", "{{x}}"]
    entry = {"id": "A-v0", "processes": {"command": words, "cwd": "~"}}
    (program,) = loader.parse_table(entry, {}, ENV_TYPES, ENVS).processes
    filled = [placeholders.fill_text(word, str) for word in program.command]
    assert filled == [str(ENVS / "bin/sim"), "8", *words[2:-1], "{x}"] and program.cwd == os.path.expanduser("~")
