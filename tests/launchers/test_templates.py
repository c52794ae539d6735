"""What a start takes over from earlier ones, a template and the GL probe's answer, is never out of date."""

import asyncio
import os
import sys
import time

import pytest

from simd.host.templates import Templates, are_unchanged, take_stamps
from simd.launchers import gl
from tests.support.daemon import ROOT

MUJOCO = """
import os
__version__ = {version!r}
with open(os.environ["IMPORTS"], "a") as imports:
    imports.write(__version__)
"""
ENV = """
import mujoco
from probes import Counter

class Versioned(Counter):
    version = mujoco.__version__
"""
COUNT_STARTS = """
import os, sys
with open(os.environ["STARTS"], "a") as starts:
    starts.write("." * sys.argv[0].endswith("boot.py"))
"""


def test_a_new_env_runs_what_is_installed_now(start_daemon, tmp_path):
    packages, imports = tmp_path / "packages", tmp_path / "imports"
    packages.mkdir()
    (packages / "versioned.py").write_text(ENV)
    (packages / "mujoco.py").write_text(MUJOCO.format(version="1"))
    environ = {"PYTHONPATH": f"{packages}:{ROOT}/tests/envs", "IMPORTS": str(imports), "PYTHONDONTWRITEBYTECODE": "1"}
    daemon = start_daemon({"envs": {"v": {"factory": "versioned:Versioned", "gl": "none"}}}, environ=environ)

    def version():
        with daemon.make("v") as env:
            return env.version

    assert [version(), version()] == ["1", "1"]
    (packages / "mujoco.py").write_text(MUJOCO.format(version="2"))
    assert [version(), version()] == ["2", "2"]
    (packages / "mujoco").mkdir()  # No file that was imported changes, but this one hides it.
    (packages / "mujoco/__init__.py").write_text(MUJOCO.format(version="3"))
    assert version() == "3"
    assert imports.read_text() == "123"


def test_a_file_is_not_trusted_if_it_changed_while_it_was_read_or_behind_its_old_date(tmp_path):
    path = tmp_path / "module.py"
    path.write_text("old")
    assert not are_unchanged(take_stamps([str(path)], path.stat().st_ctime_ns))
    taken, before = take_stamps([str(path)], time.time_ns()), path.stat()
    assert are_unchanged(taken)
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text("new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not are_unchanged(taken)


@pytest.mark.skipif(any(map(os.path.exists, gl._CARD_NODES)), reason="this host has a GPU")
def test_the_probe_shares_the_templates_imports_and_its_answer_outlives_the_daemon_but_no_change(tmp_path):
    packages, starts = tmp_path / "packages", tmp_path / "starts"
    packages.mkdir()
    (packages / "sitecustomize.py").write_text(COUNT_STARTS)
    environ = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(packages)}
    environ.update(PYTHONDONTWRITEBYTECODE="1", OPENBLAS_NUM_THREADS="1", STARTS=str(starts))

    async def first_start(**more):
        gl._records.clear()
        templates = Templates()
        answer = await gl.Prober(sys.executable, templates).ask("draw", {**environ, **more})
        if not more:
            assert await templates.get(sys.executable, environ)
        await templates.close()
        return answer

    answer = asyncio.run(first_start())
    assert "llvmpipe" in answer["renderer"] and starts.read_text() == "."
    assert asyncio.run(first_start(UNRELATED="1")) == answer and starts.read_text() == "."
    assert "problem" in asyncio.run(first_start(__EGL_VENDOR_LIBRARY_FILENAMES="/nowhere"))
    (packages / "mujoco.py").write_text("raise ImportError('a broken upgrade')")
    assert "a broken upgrade" in asyncio.run(first_start())["problem"]
