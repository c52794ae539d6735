import contextlib
import functools
import secrets
from pathlib import Path

import pytest

from tests.launchers.webots import stand_in
from tests.launchers.webots.support import REAL, entry, links_into
from tests.support.daemon import Daemon


@pytest.fixture(scope="package")
def home_of(tmp_path_factory):
    @functools.cache
    def home(release):
        if REAL:
            return REAL.home
        folder = "snap/webots/current/usr/share/webots" if release.endswith("-snap") else "webots"
        return stand_in.install(tmp_path_factory.mktemp("install") / folder, release.removesuffix("-snap"))

    return home


@pytest.fixture(scope="package")
def user():
    """A name of its own keeps these tests out of the folder of any Webots that the real user runs."""
    name = f"test{secrets.token_hex(2)}"
    yield name
    for folder in (Path("/tmp/webots", name), Path("/tmp/webots")):
        with contextlib.suppress(OSError):
            folder.rmdir()


@pytest.fixture
def serve(shared, home_of, release):
    """Gives the shared daemon the env "w", whose settings are the keywords, and any `others`."""

    def configure(others=None, **settings):
        envs = {name: entry(home_of(release), **own) for name, own in {"w": settings, **(others or {})}.items()}
        return shared.configure({"envs": {**_each_release(home_of), **envs}})

    return configure


def _each_release(home_of):
    names = [REAL.release] if REAL else ["R2020a", "R2020b", "R2022a", "R2022b", "R2023a", "R2025a", "R2025a-snap"]
    return {name: entry(home_of(name)) for name in names}


@pytest.fixture(scope="package")
def shared(tmp_path_factory, home_of, user):
    """One daemon with an env named for each release. It starts in a shell that is set up for other things.

    Its state folder is too long for a socket's path.
    """
    environ = {
        "USER": user,
        "DISPLAY": ":999999",
        "QT_QPA_PLATFORM_PLUGIN_PATH": "/opt/CoppeliaSim",
        "WEBOTS_SAFE_MODE": "1",
        "WEBOTS_SERVER": "/nowhere",
        "WEBOTS_TMPDIR": "/nowhere",
    }
    config = {"envs": _each_release(home_of)}
    with Daemon(tmp_path_factory.mktemp("d") / ("long" * 15), config, environ) as daemon:
        yield daemon
    assert links_into(daemon.state_dir, user) == []
