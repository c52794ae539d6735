"""With WEBOTS_HOME set, these tests run the Webots in it. Otherwise they run a stand-in for each release."""

import os
import shutil
from pathlib import Path

import psutil
import pytest

from simd.simulators.webots.launcher.install import find
from tests.support.daemon import ROOT

REAL = find(os.environ["WEBOTS_HOME"]) if os.environ.get("WEBOTS_HOME") else None
WORLD = ROOT / "examples/webots/worlds/beacon.wbt"
ENVS = Path(__file__).parent / "envs"
FORWARD = 2


def releases(*wanted, since="R2020a", before="R9999"):
    """Runs a test for each of these stand-ins, or for the real release if that is in the range."""
    names = [REAL.release] * (since <= REAL.release < before) if REAL else wanted
    return pytest.mark.parametrize("release", names)


each_family = releases("R2020b", "R2022b", "R2025a")
newest = releases("R2025a")


def entry(home, **settings):
    paths = [str(ENVS), str(ROOT / "examples/webots/controllers/beacon")]
    defaults = {"simulator": "webots", "world": str(WORLD), "factory": "styles:probe", "path": paths}
    return {**defaults, "home": str(home), **settings}


def project(folder, text):
    """Makes a project with this world, and the example's window layout. Returns the world's path."""
    shutil.copytree(WORLD.parent, folder / "worlds")
    (folder / "worlds" / WORLD.name).write_text(text)
    return str(folder / "worlds" / WORLD.name)


def simulator_of(env):
    return psutil.Process(env.webots_pid())


def links_into(folder, user):
    """Every link in the shared temp folder that leads into `folder`."""
    found = []
    for path in (*Path("/tmp").iterdir(), *Path("/tmp/webots", user).glob("*")):
        try:
            found += [path] * path.readlink().is_relative_to(folder)
        except OSError:
            continue
    return found
