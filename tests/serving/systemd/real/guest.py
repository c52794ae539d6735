"""Runs as root in the QEMU guest of scripts/check-systemd, and uses the units as an administrator would."""

import contextlib
import grp
import multiprocessing
import os
import pwd
import re
import signal
import socket
import subprocess
import time
import traceback
from pathlib import Path

import psutil

import simd_client
from tests.launchers.webots import stand_in
from tests.support.waiting import wait_until

PATIENCE = 600  # Emulation is slow.
CONFIG = Path("/etc/simd/simd.toml")
CGROUP = Path("/sys/fs/cgroup/system.slice/simd.service")
ENVS = """
[envs.tenant]
factory = "tenants:Tenant"
path = ["/srv/check/tests/serving/systemd/real"]
memory_limit = "300MB"
gl = "none"
start_timeout = "10m"

[envs.reacher]
simulator = "mujoco"
id = "Reacher-v5"
pixels = true
render_quality = "fast"
kwargs = { width = 64, height = 64 }
start_timeout = "10m"
reset_timeout = "10m"

[envs.beacon]
simulator = "webots"
home = "/opt/webots"
world = "/srv/check/examples/webots/worlds/beacon.wbt"
path = ["/srv/check/tests/launchers/webots/envs", "/srv/check/examples/webots/controllers/beacon"]
factory = "styles:probe"
start_timeout = "10m"
"""


def sh(command, check=True):
    result = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert not (check and result.returncode), f"{command}: {result.stdout}"
    return result.stdout.strip()


def show(name):
    return sh(f"systemctl show simd --value --property={name}")


def eventually(condition):
    return wait_until(lambda: condition() or time.sleep(1), PATIENCE, condition)


def journal():
    return sh("journalctl --unit=simd --output=cat")


def admin():
    return simd_client.Admin()


def cgroups():
    return sorted(path.name for path in CGROUP.iterdir() if path.is_dir() and path.name != ".control")


def cgroup_of(pid):
    return Path("/sys/fs/cgroup" + Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::"))


def service_processes():
    return [p.info for p in psutil.process_iter(["username", "cmdline"]) if p.info["username"] == "simd"]


def become(name):
    user = pwd.getpwnam(name)
    os.initgroups(name, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)


def as_user(name, function):
    with multiprocessing.get_context("fork").Pool(1, become, [name]) as pool:
        return pool.apply(function)


@contextlib.contextmanager
def raises(kind):
    try:
        yield
    except kind as error:
        print(f"    {kind.__name__}: {str(error).splitlines()[0]}")
    else:
        raise AssertionError(f"no {kind.__name__}")


def the_wheel_installs_a_unit_that_starts():
    """Runs the very commands that install-service prints."""
    sh("useradd --create-home member && useradd --create-home outsider")
    printed = sh("/opt/simd/bin/simd install-service")
    assert "warning" not in printed, printed
    CONFIG.write_text(CONFIG.read_text() + ENVS)
    for command in re.findall(r"^  sudo (.*)", printed, re.MULTILINE):
        sh(f"USER=member; {command}")
    assert show("ActiveState") == "active"
    assert admin().status()["accounting"] == "cgroup"
    groups = re.search(r"Groups:(.*)", Path(f"/proc/{show('MainPID')}/status").read_text())[1].split()
    assert {"video", "render"} <= {grp.getgrgid(int(gid)).gr_name for gid in groups}
    print("   ", show("StatusText"))
    print("   ", sh("systemd-analyze security simd").splitlines()[-1])


def mujoco_renders_in_a_cgroup_of_its_own():
    with simd_client.make("reacher") as env:
        frame, _ = env.reset(seed=0)
        assert frame.shape == (64, 64, 3) and frame.std() > 5
        instance = admin().instance(env.instance_id)
        own = cgroup_of(instance["pid"])
        assert own.parent == CGROUP and own.name.startswith(env.instance_id)
        eventually(lambda: "1 attached" in show("StatusText"))
        print(f"    {own}: {instance['ram_bytes']} bytes, {instance['renderer']}")
    eventually(lambda: cgroups() == ["daemon"])


def the_webots_stand_in_gets_its_xvfb_and_its_link_in_tmp():
    stand_in.install(Path("/opt/webots"), "R2025a")
    links = Path(f"/proc/{show('MainPID')}/root/tmp/webots/simd")
    with simd_client.make("beacon") as env:
        assert env.reset(seed=0)[0].any()
        members = (cgroup_of(admin().instance(env.instance_id)["pid"]) / "cgroup.procs").read_text().split()
        assert {"Xvfb", "webots-bin"} <= {psutil.Process(int(pid)).name() for pid in members}
        assert [link.is_symlink() for link in links.iterdir()] == [True]
    eventually(lambda: cgroups() == ["daemon"] and not list(links.glob("*")))


def the_sandbox_holds_and_a_kill_is_complete():
    with simd_client.make("tenant") as env:
        shell = env.get_wrapper_attr("shell")
        assert "Read-only file system" in shell("touch /var/lib/elsewhere")
        assert shell("touch ~/file $XDG_CACHE_HOME/file /tmp/private") == "" and not Path("/tmp/private").exists()
        stray = int(shell("setsid sleep 9999 >/dev/null 2>&1 & echo $!"))
        assert cgroup_of(stray).name.startswith(env.instance_id)
    eventually(lambda: cgroups() == ["daemon"])
    assert not psutil.pid_exists(stray)


def the_kernel_kills_one_instance_at_its_limit_and_the_rest_go_on():
    daemon = show("MainPID")
    with simd_client.make("tenant") as greedy, simd_client.make("tenant") as neighbour:
        greedy.reset(), neighbour.reset()
        greedy.step(100)
        eventually(lambda: 100e6 < admin().instance(greedy.instance_id)["ram_bytes"] < 200e6)
        with raises(simd_client.MemoryLimitExceeded):
            greedy.step(900)
        assert "killed by the kernel" in admin().instance(greedy.instance_id)["last_exit"]["message"]
        neighbour.step(1)
        greedy.reset()
        assert [admin().instance(env.instance_id)["generation"] for env in (greedy, neighbour)] == [2, 1]
    assert (show("MainPID"), show("ActiveState")) == (daemon, "active")


def _use_an_env():
    with simd_client.make("tenant") as env:
        env.reset()
        return env.unwrapped.simd_transport


def _be_refused():
    with raises(simd_client.Unauthorized):
        admin().status()
    with raises(PermissionError):
        Path("/var/lib/simd/token").read_text()
    with raises(PermissionError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.connect("/run/simd/simd.sock")


def only_the_group_gets_the_token_and_the_socket():
    assert as_user("member", _use_an_env) == "local"
    as_user("outsider", _be_refused)


def reload_takes_a_good_config_and_fails_on_a_bad_one():
    with simd_client.make("tenant") as env:
        env.reset()
        good = CONFIG.read_text() + '[envs.pole]\nid = "CartPole-v1"\n'
        CONFIG.write_text(good)
        sh("systemctl reload simd")
        eventually(lambda: "added envs.pole" in journal())
        CONFIG.write_text(good + 'memory_limt = "1GB"\n')
        assert "failed" in sh("systemctl reload simd", check=False)
        eventually(lambda: "did you mean 'memory_limit'" in journal())
        CONFIG.write_text(good)
        assert "pole" in [entry["name"] for entry in admin().envs()]
        env.step(1)
        assert admin().instance(env.instance_id)["generation"] == 1


def the_watchdog_restarts_a_stuck_daemon():
    worker, daemon = admin().spawn("tenant")[0]["pid"], show("MainPID")
    assert show("NRestarts") == "0"
    os.kill(int(daemon), signal.SIGSTOP)
    eventually(lambda: show("NRestarts") == "1" and show("ActiveState") == "active")
    assert "Watchdog timeout" in journal() and show("MainPID") != daemon
    assert not psutil.pid_exists(worker) and cgroups() == ["daemon"]
    assert admin().status()["accounting"] == "cgroup"


def a_stop_is_clean():
    admin().spawn("tenant", 2)
    sh("systemctl stop simd")
    assert (show("Result"), show("ExecMainStatus")) == ("success", "0")
    assert service_processes() == []
    assert not any(path.exists() for path in (CGROUP, Path("/run/simd"), Path("/var/lib/simd/scratch")))
    assert "Traceback" not in journal()
    assert "killed by the kernel" in sh("journalctl --unit=simd --priority=warning")


def _as_outsider(command):
    runtime = f"/run/user/{pwd.getpwnam('outsider').pw_uid}"
    return sh(f"runuser -u outsider -- env XDG_RUNTIME_DIR={runtime} {command}")


def the_user_unit_needs_no_root():
    sh("loginctl enable-linger outsider && systemctl start user@$(id -u outsider)")
    printed = _as_outsider("/opt/simd/bin/simd install-service --user")
    Path("/home/outsider/.config/simd/simd.toml").write_text(ENVS)
    for command in re.findall(r"^  (systemctl .*)", printed, re.MULTILINE):
        _as_outsider(command)
    assert admin().status()["accounting"] == "cgroup"
    assert as_user("outsider", _use_an_env) == "local"
    with raises(simd_client.Unauthorized):
        as_user("member", _use_an_env)


def a_writable_cgroup_that_is_not_delegated_is_left_alone():
    drop_in = Path("/home/outsider/.config/systemd/user/simd.service.d/override.conf")
    drop_in.parent.mkdir()
    drop_in.write_text("[Service]\nDelegate=no\n")
    for verb in ("stop simd", "daemon-reload", "start simd"):
        _as_outsider(f"systemctl --user {verb}")
    status = admin().status()
    own = cgroup_of(status["daemon"]["pid"])
    assert own.owner() == "outsider" and status["accounting"] == "polling"
    assert own.name == "simd.service" and not any(path.is_dir() for path in own.iterdir())


CHECKS = [
    the_wheel_installs_a_unit_that_starts,
    the_sandbox_holds_and_a_kill_is_complete,
    the_kernel_kills_one_instance_at_its_limit_and_the_rest_go_on,
    only_the_group_gets_the_token_and_the_socket,
    reload_takes_a_good_config_and_fails_on_a_bad_one,
    the_watchdog_restarts_a_stuck_daemon,
    the_webots_stand_in_gets_its_xvfb_and_its_link_in_tmp,
    mujoco_renders_in_a_cgroup_of_its_own,
    a_stop_is_clean,
    the_user_unit_needs_no_root,
    a_writable_cgroup_that_is_not_delegated_is_left_alone,
]


def main():
    assert "systemd.wants=check.service" in Path("/proc/cmdline").read_text(), "this is for the guest only"
    print(sh("systemctl --version").splitlines()[0], "on Linux", os.uname().release)
    failures = 0
    for check in CHECKS:
        print(check.__name__.replace("_", " "))
        started = time.monotonic()
        try:
            check()
            print(f"    ok, {time.monotonic() - started:.0f} s")
        except Exception:
            failures += 1
            print(traceback.format_exc(), journal()[-2000:], "    FAILED", sep="\n")
    print(sh("journalctl _SYSTEMD_UNIT=simd.service + UNIT=simd.service + _SYSTEMD_USER_UNIT=simd.service"))
    print(f"{failures} checks failed." if failures else "All checks passed.")
    time.sleep(1)  # The serial line drains before the power goes.


if __name__ == "__main__":
    main()
