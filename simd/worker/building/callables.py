"""Loads a trainer's callables and specs, in surroundings like those of a subprocess of the trainer."""

from __future__ import annotations

import base64
import contextlib
import functools
import os
import pickle
import socket
import sys
import warnings
from typing import Any, Callable

from simd.worker import notices
from simd.worker.building.compat import gym
from simd.worker.faults import Unbuildable
from simd.worker.spec import WorkerSpec
from simd_client.wire.decoding import from_base64


class TrainersCode:
    def __init__(self, spec: WorkerSpec) -> None:
        code, own = spec["code"] or {}, "{}.{}".format(*sys.version_info)
        if code["python"] != own:
            raise Unbuildable(
                f"the callable comes from Python {code['python']}, and {sys.executable} on {socket.gethostname()} "
                f"is Python {own}. Pickled code runs only in the version that made it: use a daemon with that "
                "version, or put the factory or wrapper in the daemon's config."
            )
        try:
            from simd_client.wire import pickling
        except ModuleNotFoundError:
            raise Unbuildable(
                f"a callable needs cloudpickle. Run: {sys.executable} -m pip install cloudpickle"
            ) from None
        pickling.in_worker = True
        self._context, self._wrappers = from_base64(code["context"]), code["wrappers"]
        self._extend_path(spec["path"], is_named=not spec["factories"])
        if spec["factories"]:
            with contextlib.suppress(OSError):  # Another host may lack it.
                os.chdir(spec["cwd"] or self._context["cwd"])

    def _extend_path(self, configured: list[str], is_named: bool) -> None:
        """What is installed for the worker comes before what is for the trainer, since some of it is loaded."""
        folders = [folder for folder in self._context["path"] if os.path.exists(folder)]
        own = [folder for folder in folders if "-packages" not in folder]
        if is_named:  # The config says which code it runs.
            sys.path += [folder for folder in own if folder not in sys.path]
        else:
            sys.path[:] = dict.fromkeys([sys.path[0], *configured, *own, *sys.path, *folders])

    def load(self, text: str) -> Any:
        try:
            return pickle.loads(base64.b64decode(text))
        except ModuleNotFoundError as error:
            raise Unbuildable(
                f"the callable needs the module {error.name}, which {sys.executable} on {socket.gethostname()} "
                "lacks. Install it there, or have it travel along: "
                f"cloudpickle.register_pickle_by_value({error.name})"
            ) from error

    def wrap(self, env: Any) -> Any:
        for index, wrapper in enumerate(self.load(self._wrappers) if self._wrappers else ()):
            env = wrapper(env)
            if not hasattr(env, "step"):
                raise Unbuildable(f"wrappers[{index}] returned a {type(env).__name__}, which is no env")
        return env

    def register_specs(self) -> None:
        for env_id, pickled in self._context["specs"] if gym.__name__ == "gymnasium" else ():
            register_spec(env_id, functools.partial(self._load_spec, env_id, pickled))

    def _load_spec(self, env_id: str, pickled: bytes) -> Any:
        notices.pending.append(("spec", env_id))  # So that it is stored with the env, as no other is.
        return pickle.loads(pickled)


_NAMING = ("id", "namespace", "name", "version", "__class__", "__dict__")

specs_used: list[str] = []
"""The ids that have been loaded."""


def register_spec(env_id: str, load_fields: Callable[[], dict[str, Any]]) -> None:
    """It is loaded at its first use, since that may import a simulator, and most ids are never asked for."""
    warnings.filterwarnings("ignore", ".*Overriding environment")  # As the import of its package does.
    spec = gym.registry[env_id] = _late_spec_type()(env_id)
    vars(spec)["load_fields"] = load_fields


@functools.lru_cache(maxsize=None)
def _late_spec_type() -> Any:
    class LateSpec(gym.envs.registration.EnvSpec):
        def __getattribute__(self, name: str) -> Any:
            if name not in _NAMING and "load_fields" in vars(self):
                vars(self).update(vars(self)["load_fields"]())
                del vars(self)["load_fields"]
                self.__class__ = gym.envs.registration.EnvSpec  # type: ignore[assignment]
                gym.registry[self.id] = self  # The trainer's stands, even if an import has registered it anew.
                specs_used.append(self.id)
            return object.__getattribute__(self, name)

    return LateSpec
