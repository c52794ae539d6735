"""Programs that name no daemon. In each of their processes, the default port leads to one that the test holds."""

import os
import socket
import subprocess
import sys

import pytest

from tests.support.daemon import SIMD
from tests.support.waiting import wait_until

ANNOUNCEMENT = "simd: started a private daemon"
REDIRECT = """
import socket
connect = socket.socket.connect
socket.socket.connect = lambda self, to: connect(self, ("127.0.0.1", {port}) if to[1:] == (7463,) else to)
"""
PRELUDE = """
import multiprocessing, os, pickle, signal, subprocess, sys, time
import gymnasium

def error_of(call, *args, **keywords):
    try:
        call(*args, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("it did not fail")
"""


class Node:
    def __init__(self, folder, port):
        self.folder, self.programs = folder, []
        self.environ = {**os.environ, "XDG_STATE_HOME": str(folder), "PYTHONPATH": str(folder / "site")}
        del self.environ["SIMD_AUTOSTART"], self.environ["SIMD_REGISTER"]
        (folder / "site").mkdir()
        self.use_as_default_port(port)

    def use_as_default_port(self, port):
        (self.folder / "site/sitecustomize.py").write_text(REDIRECT.format(port=port))

    def start(self, code, **environ):
        script = self.folder / f"train{len(self.programs)}.py"
        script.write_text(PRELUDE + code)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.programs.append(
            subprocess.Popen([sys.executable, script], env={**self.environ, **environ}, text=True, **pipes)
        )
        return self.programs[-1]

    def run(self, code, **environ):
        """Returns how many daemons it started."""
        program = self.start(code, **environ)
        _, errors = program.communicate(timeout=150)
        assert program.returncode == 0, errors
        return errors.count(ANNOUNCEMENT)

    def cli(self, *args):
        return subprocess.run([*SIMD, *args], env=self.environ, capture_output=True, text=True, check=True).stdout

    def daemon_folders(self):
        return list(self.folder.glob("simd/*"))


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def node(tmp_path, closed_port):
    node = Node(tmp_path, closed_port)
    yield node
    for program in node.programs:
        program.kill()
        program.communicate()
    wait_until(lambda: not node.daemon_folders(), what=node.daemon_folders)
