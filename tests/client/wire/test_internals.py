"""The private names of other libraries."""

import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest

import simd_client
from simd_client.wire import internals


@pytest.mark.parametrize("name", internals.PLACES)
def test_each_is_there_in_the_installed_release(name):
    assert internals.find(name) is not None


def test_a_space_keeps_its_generator_under_that_name():
    space = gymnasium.spaces.Discrete(2)
    assert getattr(space, internals.SPACE_GENERATOR) is None
    assert space.np_random is getattr(space, internals.SPACE_GENERATOR)


def test_no_other_file_uses_one():
    private = re.compile(r"\b(cloudpickle|gymnasium|registration|VectorEnv)\._[a-zA-Z]")
    files = (path for path in Path(simd_client.__file__).parent.rglob("*.py") if path.name != "internals.py")
    assert [path.name for path in files if private.search(path.read_text())] == []


def test_without_them_the_client_is_imported_all_the_same():
    script = f"""
import pkgutil
for place in {list(internals.PLACES.values())}:
    owner, _, name = place.replace(":", ".").rpartition(".")
    delattr(pkgutil.resolve_name(owner), name)
from simd_client import *
from simd_client.wire import internals, pickling
internals.find("add_info")
"""
    environ = {**os.environ, "SIMD_REGISTER": "1", "SIMD_ADDRESS": "127.0.0.1:0"}
    failed = subprocess.run([sys.executable, "-c", script], env=environ, capture_output=True, text=True)
    assert "Renamed: this gymnasium has no VectorEnv._add_info" in failed.stderr.splitlines()[-1]
