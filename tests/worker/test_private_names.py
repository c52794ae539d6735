"""The private names of other libraries that simd uses. carrying/proof.py and wire/test_internals.py have more."""

import csv
import ctypes
import functools
import importlib
import io
import logging
import multiprocessing
import multiprocessing.managers
import pkgutil
import random
import re
import runpy
import threading
import types
import typing

import gymnasium
import numpy as np
import pytest

from simd.simulators.dm_control import carrying as dm_control
from simd.simulators.gym import adapter
from simd.worker.carrying import kinds


def test_those_of_python_and_numpy():
    generator, legacy = np.random.default_rng(0), np.random.mtrand._rand
    assert isinstance(generator.bit_generator._seed_seq, np.random.SeedSequence)
    assert np.random.random.__self__ is legacy and isinstance(legacy._bit_generator, np.random.MT19937)
    assert random.random.__self__ is random._inst
    formatter = logging.Formatter("{name}", style="{")
    assert formatter._fmt == "{name}" and type(formatter._style) is logging.StrFormatStyle


def test_those_of_processes_and_threads():
    assert threading.RLock()._is_owned() is False and callable(runpy._run_module_as_main)
    assert "authkey" in multiprocessing.current_process()._config and "_wrapper" in vars(multiprocessing.RawValue("i"))
    assert "_authkey" in multiprocessing.managers.BaseProxy.__init__.__code__.co_names


def test_a_handle_is_in_the_module_by_which_it_is_known():
    handles = [io.FileIO, type(csv.writer(io.StringIO())), type(threading.Lock()), ctypes.CFUNCTYPE(None)]
    handles += map(type, (functools.lru_cache(len), typing.Optional, re.compile("")))
    assert [kinds.KINDS[kind] for kind in handles] == [kinds.HANDLE] * len(handles)
    assert kinds.KINDS[io.StringIO] == kinds.KINDS[io.BytesIO] == kinds.UNKNOWN


def test_a_spec_of_gym_021_gives_its_arguments():
    spec = types.SimpleNamespace(entry_point="probes:Counter", max_episode_steps=None, _kwargs={"length": 7})
    assert adapter._make_old(spec, {}, {}).length == 7


def test_those_of_gymnasium():
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=1), env.action_space.seed(1)
    assert {"_saved_kwargs", "_observation_space", "_action_space", "_cached_spec"} <= vars(env).keys()
    assert {"_max_episode_steps", "_elapsed_steps"} <= vars(env).keys()
    assert {"_np_random", "_np_random_seed"} <= vars(env.unwrapped).keys() and env.action_space._np_random
    assert gymnasium.envs.registration._find_spec("Reacher").name == "Reacher"


def test_those_of_mujoco():
    reacher = gymnasium.make("Reacher-v5").unwrapped
    assert reacher.model._address and reacher.mujoco_renderer._viewers == {} and reacher.mujoco_renderer._get_viewer
    assert importlib.import_module("mujoco._render").mjr_render


@pytest.mark.parametrize(
    "name",
    [
        *(f"mujoco:{name}" for name in ("MjModel", "MjData", "MjvCamera", "MjvOption")),
        *("ale_py:ALEInterface", "numpy.random:Generator", "torch:Generator", "pathlib:Path"),
    ],
)
def test_a_native_class_is_in_the_module_by_which_it_is_known(name):
    assert kinds.native_name(pkgutil.resolve_name(name))


def test_those_of_dm_control():
    env = importlib.import_module("dm_control.suite").load("cartpole", "balance")
    physics = env.physics
    assert importlib.import_module("dm_control.suite.wrappers.action_scale").Wrapper(env, -1, 1)._env is env
    assert {*dir(physics)} >= dm_control._CACHES
    for wrapper in (physics.model, physics.data):
        assert any(held is wrapper.ptr for held in kinds.fields_of(wrapper).values())
    assert all(map(importlib.import_module, dm_control.HANDLES))


def test_those_of_composer():
    composer = importlib.import_module("dm_control.composer")
    env, name = composer.Environment(composer.NullTask(composer.Arena())), "_CommonEnvironment"
    assert isinstance(env, getattr(composer.environment, name))
    assert vars(env).keys() >= dm_control.SKIPPED[f"{composer.environment.__name__}.{name}"](env)
