"""Test hosts in network namespaces, on a bridge with no route out.

A test marked `@isolated` runs in a second pytest process, inside a namespace of its own, which holds the
bridge. Entering it with setns would not do: gRPC's threads would stay outside. The machine's own network is
never touched.
"""

import contextlib
import functools
import itertools
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from tests.support.daemon import ROOT, Daemon, is_running
from tests.support.waiting import wait_until

SUBNET = "10.77.0"
OWN_IP = f"{SUBNET}.1"

_HUB_VARIABLE = "TEST_NETWORK"
_FILE_SECONDS = 600
_numbers = itertools.count(2)


def _run(*command, text=None):
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, f"{' '.join(command)}: {result.stderr}"
    return result.stdout


class Namespace:
    def __init__(self, name):
        self.name = name
        self.prefix = ["ip", "netns", "exec", name]

    def create(self):
        _run("ip", "netns", "add", self.name)
        self.configure("link set lo up")

    def configure(self, *commands):
        _run("ip", "-netns", self.name, "-batch", "-", text="\n".join(commands))

    def nft(self, script):
        _run(*self.prefix, "nft", "-f", "-", text=script)

    def processes(self):
        """Only the test has started any in here."""
        found = []
        for pid in _run("ip", "netns", "pids", self.name).split():
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return list(filter(is_running, found))

    def kill_all(self):
        def none_left():
            processes = self.processes()
            for signal in (psutil.Process.suspend, psutil.Process.kill):  # None may see another go, and say so.
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        signal(process)
            return not processes

        wait_until(none_left, what=self.processes)

    def remove(self):
        try:
            self.kill_all()
        finally:
            _run("ip", "netns", "delete", self.name)


class Machine(Namespace):
    """Another host on the test's network."""

    def __init__(self):
        number = next(_numbers)
        self._hub, self._table = Namespace(os.environ[_HUB_VARIABLE]), f"inet cut{number}"
        super().__init__(f"{self._hub.name}-{number}")
        self.ip = f"{SUBNET}.{number}"
        self.create()
        self._hub.configure(
            f"link add veth{number} type veth peer name eth0 netns {self.name}",
            f"link set veth{number} master bridge0 up",
        )
        self.configure(f"address add {self.ip}/24 dev eth0", "link set eth0 up")

    def daemon(self, folder, config=None, **options):
        return Daemon(folder, config, args=[f"--host={self.ip}"], prefix=self.prefix, **options)

    def cut_off(self):
        """Packets vanish both ways, and neither side is told."""
        for side, match in ((self, 'iifname "eth0"'), (self._hub, f"ip saddr {self.ip}")):
            chain = f"chain arriving {{ type filter hook input priority 0; {match} drop; }}"
            side.nft(f"table {self._table} {{\n{chain}\n}}\n")

    def reconnect(self):
        for side in (self, self._hub):
            side.nft(f"delete table {self._table}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remove()


def isolated(test):
    """The selected tests of one file share a process and a network. They cannot be parametrized."""
    if _HUB_VARIABLE in os.environ:
        return test

    def report(request):
        if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "nft"))):
            pytest.skip("making network namespaces needs root, iproute2 and nftables")
        mates = [item for item in request.session.items if item.path == request.path]
        names = tuple(item.name for item in mates if getattr(item.function, "is_isolated", False))
        cases, output = _run_inside(request.path, names)
        assert request.node.name in cases, output
        for outcome in cases[request.node.name]:
            if outcome.tag == "skipped":
                pytest.skip(outcome.get("message"))
            if outcome.tag in ("failure", "error"):
                pytest.fail(outcome.text, pytrace=False)

    report.is_isolated = True
    return pytest.mark.timeout(_FILE_SECONDS + 60)(report)


@functools.cache
def _run_inside(path, names):
    """Each test's JUnit elements, and all that was printed."""
    hub = Namespace(f"simd-{secrets.token_hex(4)}")
    try:
        hub.create()
    except AssertionError as error:
        pytest.skip(f"network namespaces cannot be made here: {error}")
    with tempfile.TemporaryDirectory(prefix="simd-net-") as folder, open(Path(folder, "output"), "w+") as output:
        try:
            hub.configure("link add bridge0 type bridge", f"address add {OWN_IP}/24 dev bridge0", "link set bridge0 up")
            command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short", "--durations=0"]
            command += [f"--basetemp={folder}/t", f"--junitxml={folder}/report.xml"]
            environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run(
                    [*hub.prefix, *command, *(f"{path}::{name}" for name in names)],
                    env={**environ, _HUB_VARIABLE: hub.name, "XDG_STATE_HOME": f"{folder}/state"},
                    cwd=ROOT,
                    stdout=output,
                    stderr=output,
                    timeout=_FILE_SECONDS,
                )
        finally:
            with contextlib.ExitStack() as stack:
                for line in _run("ip", "netns", "list").splitlines():
                    if line.startswith(hub.name):
                        stack.callback(Namespace(line.split()[0]).remove)
        output.seek(0)
        text, report, cases = output.read(), Path(folder, "report.xml"), {}
        print(text)
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            cases.setdefault(case.get("name"), []).extend(case)
        return cases, text


needs_private_networks = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-Urn", "true"], capture_output=True).returncode != 0,
    reason="this host refuses user namespaces",
)
