"""Envs that each release pickled: Pendulum with g=3, and in `env` with m=2 written to it."""

import pickle
import sys
from pathlib import Path

import pytest

from simd_client.daemons import tokens
from simd_client.making import callables


@pytest.mark.parametrize("file", sorted(Path(__file__).with_name("saved").glob("*.pickle")), ids=lambda file: file.stem)
def test_it_opens_and_runs(daemon, monkeypatch, file):
    if file.stem.startswith("callable") and sys.version_info[:2] != (3, 11):
        pytest.skip("its callable was pickled by Python 3.11")
    monkeypatch.setenv("SIMD_TOKEN", daemon.token)
    with pickle.loads(file.read_bytes().replace(b"127.0.0.1:00000", b"127.0.0.1:%05d" % daemon.port)) as env:
        env.reset(seed=0)
        env.step(env.action_space.sample())
        found = env.get_attr("g") if file.stem.startswith("vector") else (env.g, env.m)
    assert found == {"vector": (3, 3), "env": (3, 2), "callable": (3, 1)}[file.stem.partition("-")[0]]


def test_other_names_that_pickles_hold_are_found():
    assert pickle.loads(b"csimd_client.callables\nCode\n.") is callables.Code
    assert pickle.loads(b"csimd_client.tokens\nseal\n.") is tokens.seal
