"""Installs in fresh virtualenvs, outside the checkout."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.support.daemon import ROOT

UV = [sys.executable, "-m", "uv"]

pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, requirement):
    run(*UV, "venv", "--no-project", "--python", sys.executable, folder / "venv")
    run(*UV, "pip", "install", "--python", folder / "venv/bin/python", requirement, cwd=folder)
    return folder / "venv/bin"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, as a repository of its own."""
    copy = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m copy"):
        run("git", *command.split(), cwd=copy)
    return copy


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.proof)])
def test_the_demo_runs_from_a_fresh_install(source, tmp_path, way):
    if way == "wheel":
        run(*UV, "build", "--out-dir", tmp_path, source)  # By way of the sdist, which is thereby tested too.
    url = next((wheel.as_uri() for wheel in tmp_path.glob("*.whl")), f"git+file://{source}")
    programs = install(tmp_path, f"simd-daemon[mujoco] @ {url}")
    environ = {name: value for name, value in os.environ.items() if "GL" not in name and name != "PYTHONPATH"}
    output = run(programs / "simd", "demo", "--steps=5", cwd=tmp_path, env={**environ, "XDG_STATE_HOME": str(tmp_path)})
    assert output.count(" MB") >= 4 and list((tmp_path / "simd").iterdir()) == []
    robots = np.hsplit(np.asarray(Image.open(tmp_path / "simd-demo.png")), 4)
    assert all(robot.std() > 10 for robot in robots)


def test_the_client_installs_alone(source, tmp_path, daemon):
    code = """
import importlib.util, simd_client
assert not any(map(importlib.util.find_spec, ["simd", "fastapi", "mujoco", "pydantic", "psutil"]))
print(simd_client.make("Reacher-v5", transport="grpc").reset()[0].shape)
"""
    python = install(tmp_path, source / "clients") / "python"
    assert run(python, "-c", code, env=daemon.client_environ, cwd=tmp_path) == "(10,)\n"
