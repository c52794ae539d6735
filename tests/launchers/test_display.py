import asyncio
import contextlib
import stat
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import simd_client
from simd.errors import SpawnFailed
from simd.launchers import display
from simd.launchers.display import DisplayConfig
from tests.launchers.webots import stand_in
from tests.launchers.webots.support import entry, simulator_of
from tests.support import x11
from tests.support.daemon import Daemon, wait_until_gone
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The stand-in Webots is the simplest thing that needs a display."""
    return stand_in.install(tmp_path_factory.mktemp("install") / "webots", "R2023a")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, home):
    with Daemon(tmp_path_factory.mktemp("d"), {"envs": {"w": entry(home)}}) as daemon:
        yield daemon


@pytest.fixture
def existing(tmp_path):
    """The variables of an X server that simd did not start."""
    number, cookie = display.new_number(), tmp_path / "cookie"
    display.write_cookie(cookie, number)
    with subprocess.Popen(["Xvfb", *display.xvfb_arguments(number, cookie)], stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        yield {"DISPLAY": f":{number}", "XAUTHORITY": str(cookie)}
        server.terminate()


def servers(daemon):
    found = []
    for process in daemon.processes():
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.name() == "Xvfb")
    return found


def test_several_start_at_once_and_each_display_goes_with_its_own_instance(daemon):
    ids = [instance["id"] for instance in daemon.admin.spawn("w", 3)]
    envs = [simd_client.attach(instance_id, **daemon.keywords) for instance_id in ids]
    names, started = [env.environ()["DISPLAY"] for env in envs], servers(daemon)
    assert len(set(names)) == len(started) == 3
    daemon.admin.kill(ids[0])
    wait_until(lambda: not display.is_served(names[0]), what="its display to go")
    assert all(env.reset(seed=0)[0].any() and env.step(0)[0].any() for env in envs[1:])
    for env, instance_id in zip(envs, ids):
        env.close()
        if instance_id != ids[0]:
            daemon.admin.kill(instance_id)
    wait_until_gone(started)
    for name in names:
        assert not display.is_served(name) and not Path(f"/tmp/.X{name[1:]}-lock").exists()


def test_an_xvfb_wants_its_cookie_has_no_tcp_port_and_counts_toward_its_instance(daemon):
    with daemon.make("w") as env:
        environ, (server,) = env.environ(), servers(daemon)
        with x11.connect_or_none(environ) as connection:
            assert x11.answers(connection)
        assert x11.connect_or_none({**environ, "XAUTHORITY": "/dev/null"}) is None
        assert stat.S_IMODE(Path(environ["XAUTHORITY"]).stat().st_mode) == 0o600
        assert server.net_connections("inet") == []
        processes = [server, simulator_of(env), psutil.Process(daemon.admin.instance(env.instance_id)["pid"])]
        own = sum(process.memory_info().rss - process.memory_info().shared for process in processes)
        wait_until(lambda: (daemon.admin.instance(env.instance_id)["ram_bytes"] or 0) >= own, what="all to be counted")
        assert daemon.admin.instance(env.instance_id)["renderer"] == "software (Xvfb)"
    wait_until_gone([server])


def test_an_existing_display_and_a_prefix_are_used_and_left_running(start_daemon, home, existing):
    settings = entry(home, displays=existing["DISPLAY"], prefix="env THROUGH_PREFIX=yes", gpu="any")
    daemon = start_daemon({"envs": {"w": settings}}, environ={"XAUTHORITY": existing["XAUTHORITY"]})
    with daemon.make("w") as env:
        assert env.reset(seed=0)[0].any()
        environ = simulator_of(env).environ()
        assert (environ["DISPLAY"], environ["THROUGH_PREFIX"]) == (existing["DISPLAY"], "yes")
        assert servers(daemon) == []
    daemon.stop()
    x11.connect_or_none(existing).close()


def test_each_gpu_gets_its_own_display(existing):
    env = DisplayConfig(displays=[f"{existing['DISPLAY']}.0", f"{existing['DISPLAY']}.1"])

    def provide(index):
        return asyncio.run(display.provide(env, SimpleNamespace(gpu=SimpleNamespace(index=index), environ={})))

    assert [provide(index)["DISPLAY"] for index in (0, 1)] == env.displays
    with pytest.raises(SpawnFailed, match="placed on GPU 2, but `displays` names only 2"):
        provide(2)
    unplaced = asyncio.run(display.provide(env, SimpleNamespace(gpu=None, gpu_count=2, environ={})))
    assert unplaced["__GLX_VENDOR_LIBRARY_NAME"] == "mesa"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpu": 0}, "Xvfb renders in software"),
        ({"displays": [":999999"]}, "no X server has the display :999999"),
        ({"prefix": ["no-such-vglrun"]}, "no-such-vglrun is not on PATH"),
        ({"environment": {"PATH": "/nowhere"}}, "Xvfb is not installed.*apt-get install xvfb"),
    ],
)
def test_a_display_that_cannot_be_had_is_refused_with_a_remedy(settings, message):
    with pytest.raises(SpawnFailed, match=message):
        asyncio.run(display.provide(DisplayConfig(**settings), None))
