"""Plain files stand in for the cgroup tree, and a script for systemctl. scripts/check-systemd has the real ones."""

import os

import pytest

from simd.host import cgroups
from simd.host.cgroups import Cgroup

OWN = "/system.slice/simd.service"
DELEGATED = f"Delegate=yes MainPID={os.getpid()} ControlGroup={OWN}"


@pytest.fixture
def service(tmp_path, monkeypatch):
    def make(answer=DELEGATED, procs=(), controllers="cpu memory pids", own=OWN):
        folder = tmp_path / own.lstrip("/")
        folder.mkdir(parents=True)
        (tmp_path / "cgroup.controllers").touch()
        (folder / "cgroup.controllers").write_text(controllers)
        (folder / "cgroup.procs").write_text("".join(f"{pid}\n" for pid in (os.getpid(), *procs)))
        (tmp_path / "membership").write_text(f"0::{own}\n")
        if answer:
            (tmp_path / "systemctl").write_text(f"#!/bin/sh\nprintf '%s\\n' {answer}\n")
            (tmp_path / "systemctl").chmod(0o755)
        return folder

    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setenv("PATH", str(tmp_path))
    return make


def test_a_delegated_cgroup_is_taken(service):
    folder = service()
    assert cgroups.take_delegated() == folder
    assert (folder / "daemon/cgroup.procs").read_text() == "0"
    assert (folder / "cgroup.subtree_control").read_text() == "+memory"


@pytest.mark.parametrize(
    "difference",
    [
        {"answer": DELEGATED.replace("yes", "no")},
        {"answer": DELEGATED.replace("MainPID=", "MainPID=1")},
        {"answer": DELEGATED.replace("system.slice", "other.slice")},
        {"answer": f"{DELEGATED}; exit 1"},
        {"answer": None},
        {"procs": [1]},
        {"controllers": "pids"},
        {"own": "/user.slice/session-1.scope"},
    ],
    ids=["undelegated", "not-main", "namesake", "no-bus", "no-systemctl", "shared", "no-memory", "shell"],
)
def test_any_other_cgroup_is_left_untouched(service, difference):
    folder = service(**difference)
    assert cgroups.take_delegated() is None
    assert sorted(os.listdir(folder)) == ["cgroup.controllers", "cgroup.procs"]


def test_ram_leaves_out_cache_and_a_kill_names_whose_limit_it_was(tmp_path):
    cgroup = Cgroup(tmp_path / "instance", 500)
    assert (cgroup.ram(), cgroup.oom_reason()) == (None, None)
    (cgroup.path / "memory.current").write_text("400\n")
    (cgroup.path / "memory.stat").write_text("anon 250\ninactive_file 100\nactive_file 20\n")
    assert cgroup.ram() == 280
    for own_ooms, reason in ((1, "memory_limit"), (0, "host_memory")):
        (cgroup.path / "memory.events").write_text(f"oom {own_ooms}\noom_kill 1\n")
        assert cgroup.oom_reason() == reason
