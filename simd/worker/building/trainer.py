"""What a subprocess of the trainer would inherit: its callables, specs and settings (simd_client/making)."""

from __future__ import annotations

import base64
import contextlib
import enum
import functools
import hashlib
import logging
import os
import pickle
import random
import socket
import sys
import warnings
from collections.abc import Sequence
from typing import Any, Callable, NoReturn

import numpy as np

from simd.worker import notices
from simd.worker.building import import_hooks
from simd.worker.building.compat import gym
from simd.worker.building.import_hooks import after_import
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
    spec = gym.registry[env_id] = _LateSpec(env_id)
    vars(spec)["load_fields"] = load_fields


class _LateSpec(gym.envs.registration.EnvSpec):
    def __getattribute__(self, name: str) -> Any:
        if name not in _NAMING and "load_fields" in vars(self):
            vars(self).update(vars(self)["load_fields"]())
            del vars(self)["load_fields"]
            self.__class__ = gym.envs.registration.EnvSpec  # type: ignore[assignment]
            gym.registry[self.id] = self  # The trainer's stands, even if an import has registered it anew.
            specs_used.append(self.id)
        return object.__getattribute__(self, name)


def seed_generators(seeds: Sequence[str], row: int = 0) -> None:
    """The global ones, with a stream for this row alone. Workers that fork from one template would share its."""
    numbers = [int(hashlib.sha256(f"{seed} {row}".encode()).hexdigest()[:16], 16) for seed in seeds]
    numpys, pythons, torchs = [*numbers, *(random.SystemRandom().getrandbits(64) for _ in range(3))][:3]
    np.random.seed(divmod(numpys, 2**32))
    random.seed(pythons)
    after_import("torch", lambda torch: torch.default_generator.manual_seed(torchs))


def apply_settings(settings: dict[str, Any]) -> None:
    """Once for each process, before any of the env's code is loaded."""
    sys.argv[:] = settings.get("argv", sys.argv)
    if "umask" in settings:
        os.umask(settings["umask"])
        sys.setrecursionlimit(settings["recursion_limit"])
    np.seterr(**settings["numpy_errors"])
    if dtype := settings["torch_dtype"]:
        after_import("torch", lambda torch: torch.set_default_dtype(getattr(torch, dtype)))
    for logger in settings["loggers"]:
        _set_up(**logger)
    waiting, is_same_python = settings["modules"], settings.get("python", sys.version_info[:2]) == sys.version_info[:2]
    packages = {one[0].rsplit(".", depth)[0] for one in waiting for depth in range(one[0].count(".") + 1)}
    modules = {*packages, *settings.get("own_modules", ())}

    def assign_those_imported(_: object) -> None:
        """Not in the middle of an import that the program too had finished before it changed anything."""
        if modules.isdisjoint(import_hooks.running):
            due = [one for one in waiting if one[0] in sys.modules]
            waiting[:] = [one for one in waiting if one[0] not in sys.modules]
            for module, path, pickled, is_changed in due:
                has_foreign_code = not is_same_python and b"marshal" in (pickled or b"")
                _assign(module, path, None if has_foreign_code else pickled, is_changed)

    for name in modules if waiting else ():
        after_import(name, assign_those_imported)


def _assign(module: str, path: str, pickled: bytes | None, is_changed: bool) -> None:
    *owners, name = path.split(".")
    owner: Any = sys.modules[module]
    for part in owners:
        owner = getattr(owner, part, None)
    try:
        value = pickle.loads(pickled or b"")
    except Exception:
        if not is_changed:
            return
        value = _missing(f"{module}.{path}")
    with contextlib.suppress(Exception) if not is_changed else contextlib.nullcontext():
        present = getattr(owner, name, None)
        if not name:
            owner.update(value)
        elif not _is_same(present, value) and not _change_in_place(present, value):
            setattr(owner, name, value)


def _is_same(present: Any, value: Any) -> bool:
    try:
        return pickle.dumps(present) == pickle.dumps(value)
    except Exception:
        return False


def _change_in_place(present: Any, value: Any) -> bool:
    """The module may have handed it on."""
    if type(present) is not type(value) or callable(value) or isinstance(value, enum.Enum):
        return False
    if isinstance(value, list):
        present[:] = value
    elif isinstance(value, dict):
        for key in [key for key in present if key not in value]:
            del present[key]
        present.update(value)
    elif hasattr(value, "__dict__"):
        vars(present).update(vars(value))
    else:
        return False
    return True


_USES = "getattr call bool eq lt gt iter len getitem setitem contains enter float index array add radd mul rmul"


def _missing(name: str) -> Any:
    """Stands for a value that could not travel. An env that never uses it runs as it would."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"the program has set {name} to a value that cannot reach the env's process, since it cannot be pickled "
            "or is over 10 MB. Set it inside the callable or factory, which runs there."
        )

    return type("Missing", (), {"__exit__": refuse, **{f"__{use}__": refuse for use in _USES.split()}})()


def _set_up(name: str, level: int, propagates: bool, handlers: list[dict[str, Any]]) -> None:
    logger = logging.getLogger(name)
    logger.setLevel(level)
    logger.propagate = propagates
    for wanted in handlers:
        with contextlib.suppress(OSError):  # Another host may lack the file's folder.
            handler = (
                logging.FileHandler(wanted["file"], "a", wanted["encoding"])
                if "file" in wanted
                else logging.StreamHandler(getattr(sys, wanted["stream"]))
            )
            handler.setLevel(wanted["level"])
            handler.setFormatter(logging.Formatter(*wanted["format"]))
            logger.addHandler(handler)


def track_only_own_shared_memory(module: Any) -> None:
    """Python would remove, as this process ends, even a block that it has only opened."""
    from multiprocessing import resource_tracker

    begin, register = module.SharedMemory.__init__, resource_tracker.register

    @functools.wraps(begin)
    def open_or_create(self: Any, name: str | None = None, create: bool = False, *args: Any, **kwargs: Any) -> None:
        vars(resource_tracker)["register"] = register if create else lambda *_: None
        try:
            begin(self, name, create, *args, **kwargs)
        finally:
            vars(resource_tracker)["register"] = register

    module.SharedMemory.__init__ = open_or_create
