"""One state folder on several nodes. Each node is a daemon whose host name and locks are replaced at its start."""

import contextlib
import os
import subprocess

import pytest

from tests.support.daemon import ENVS, SIMD, Daemon

NO_LOCKS = """
import errno, fcntl, os
def refuse(file, *_):
    if os.readlink(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}").startswith("/proc/"):
        return flock(file, *_)
    raise OSError(errno.ENOSYS, "Function not implemented")
flock, fcntl.flock, fcntl.lockf = fcntl.flock, refuse, refuse
"""
LOCKS = {"failing": NO_LOCKS, "on one node": "import fcntl; fcntl.lockf = lambda *_: None", "working": ""}


def on_node(tmp_path, name, locks):
    site = tmp_path / f"site-{name}"
    site.mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(f"import socket; socket.gethostname = lambda: {name!r}\n{LOCKS[locks]}")
    return {"PYTHONPATH": f"{site}:{ENVS}"}


class NodeDaemon(Daemon):
    def __init__(self, tmp_path, name, locks):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / "home").mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (tmp_path / name / "state").symlink_to(tmp_path / "home")
        super().__init__(tmp_path / name, {"defaults": {"gl": "none"}}, on_node(tmp_path, name, locks))

    def leftover_files(self):
        return []  # Another node's are none of its business.


@pytest.mark.parametrize("locks", ["failing", "on one node", pytest.param("working", marks=pytest.mark.proof)])
def test_nodes_start_side_by_side_and_never_sweep_each_other(tmp_path, locks):
    with NodeDaemon(tmp_path, "a", locks) as first, first.make("CartPole-v1") as env:
        (scratch,) = tmp_path.glob("home/scratch/*")
        with NodeDaemon(tmp_path, "b", locks) as second, second.make("CartPole-v1", transport="local") as other:
            assert (other.reset(seed=0)[0] == env.reset(seed=0)[0]).all() and second.token == first.token
        assert scratch.exists()
        with first.make("CartPole-v1", transport="local") as later:
            later.reset()
    assert not [*tmp_path.glob("home/**/scratch"), *tmp_path.glob("home/**/lent"), *tmp_path.glob("home/**/*.sock")]


def test_without_locks_a_node_still_has_one_daemon_and_sweeps_what_its_last_one_left(tmp_path):
    with NodeDaemon(tmp_path, "a", "failing") as daemon:
        command = [*SIMD, "serve", f"--state-dir={tmp_path / 'home'}", "--port=0"]
        environ = {**os.environ, **on_node(tmp_path, "a", "failing")}
        rival = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=60)
        assert f"another simd daemon (pid {daemon.pid})" in rival.stderr
        daemon.admin.spawn("CartPole-v1")
        daemon.kill()
        assert list(tmp_path.glob("home/scratch/*"))
        daemon.start()
        assert not list(tmp_path.glob("home/scratch/*"))


def test_a_private_daemon_starts_where_locks_fail(node):
    with open(node.folder / "site/sitecustomize.py", "a") as file:
        file.write(NO_LOCKS)
    assert node.run("import simd_client\nsimd_client.make('CartPole-v1').reset()") == 1
