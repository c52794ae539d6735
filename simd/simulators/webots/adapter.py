"""A user's env as the extern controller of a waiting Webots. Each call into the controller library is watched."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import inspect
import os
import signal
import sys
import threading
import time
import zlib
from pathlib import Path
from typing import Any, NoReturn

from simd.simulators.gym import adapter as gym
from simd.worker.faults import Unbuildable
from simd.worker.notices import warn_trainer


def prepare(options: dict[str, Any]) -> None:
    load_library(Path(options["home"], "lib/controller"))
    # Where a Webots project keeps its code, behind whatever the config lists under `path`.
    project = Path(options["world"]).parent.parent
    module = (options["factory"] or options["id"]).partition(":")[0].partition(".")[0]
    sys.path += [str(project / "controllers" / module), str(project / "controllers"), str(project)]


def make(options: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    connection = load_library(Path(options["home"], "lib/controller"))
    env = gym.make(options, kwargs)
    _seed_world_at_resets(env, connection)
    if options["pid_to_pause"]:
        connection.pauser.start(options["pid_to_pause"])
    return env


_SEEDS = 2**31


def _seed_world_at_resets(env: Any, connection: ControllerLink) -> None:
    """Hands each reset's seed to WorldInfo.randomSeed, from which sensor noise and physics draw."""
    reset = env.reset

    @functools.wraps(reset)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        seed = kwargs.get("seed")
        number: Any = _following_seed(env) if seed is None else seed
        if hasattr(number, "__index__") and (field := _seed_field(connection.robot)) is not None:
            field.setSFInt32(int(number) % _SEEDS)
        elif seed is not None:
            _warn_once()
        return reset(*args, **kwargs)

    vars(env)["reset"] = seeded  # A wrapper would show among the env's layers.


@functools.lru_cache(maxsize=None)
def _warn_once() -> None:
    warn_trainer("The seed does not reach Webots' sensor noise or physics, because the env has no Supervisor.")


def _following_seed(env: Any) -> int | None:
    """Webots starts its noise over at each reset. This follows the env's own generator, and draws nothing from it."""
    generator = getattr(getattr(env.unwrapped, "_np_random", None), "bit_generator", None)
    return zlib.crc32(repr(generator.state).encode()) if generator else None


def _seed_field(robot: Any) -> Any:
    if not (hasattr(robot, "getRoot") and robot.getSupervisor()):
        return None
    # Webots keeps WorldInfo first, and adds one to a world that lacks it.
    return robot.getRoot().getField("children").getMFNode(0).getField("randomSeed")


_IDLE_SECONDS = 0.02
# A stopped Webots still gets a moment now and then, to notice a signal, a dead controller or an unseen request.
_LONGEST_PAUSE_SECONDS = 2.0


class Pauser:
    """Webots runs inside this context. Outside, its process is stopped, since it would spin a core as it waits."""

    def __init__(self) -> None:
        self.step_is_open = False
        """Between stepBegin and stepEnd, Webots works though no call is under way."""
        self._lock = threading.RLock()
        self._running = threading.Event()
        self._running.set()
        self._open_calls = self._pid = 0
        self._used = False

    def start(self, pid: int) -> None:
        self._pid = pid
        atexit.register(self.__enter__)
        threading.Thread(target=self._watch, name="simd-webots-pauser", daemon=True).start()

    def __enter__(self) -> None:
        with self._lock:
            self._open_calls += 1
            self._resume()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open_calls -= 1
            self._used = True

    def _watch(self) -> None:
        while True:
            time.sleep(_IDLE_SECONDS)
            with self._lock:
                if not (self._used or self._open_calls or self.step_is_open):
                    self._running.clear()
                    self._signal(signal.SIGSTOP)
                self._used = False
            self._running.wait(_LONGEST_PAUSE_SECONDS)
            with self._lock:
                self._resume()

    def _resume(self) -> None:
        if not self._running.is_set():
            self._signal(signal.SIGCONT)
            self._running.set()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):  # If Webots has gone, the daemon is about to end this process too.
            os.kill(self._pid, number)


_MODULES = ("controller", "vehicle")
_STEPS = ("step", "stepBegin", "stepEnd")


class ControllerLink:
    def __init__(self, robot_class: type) -> None:
        self.robot: Any = None
        """The process's one Robot, once the env has made it."""
        self.pauser = Pauser()
        self._robot_class = robot_class

    def watch(self, kind: type) -> None:
        """Many calls wait for Webots' answer, not only steps, so each of them wakes it."""
        is_robot = issubclass(kind, self._robot_class)
        for name, member in list(vars(kind).items()):
            if name == "__del__" and is_robot:
                # Dropping any Robot closes the process's one connection, even a Robot whose constructor refused
                # its arguments. The connection ends with the process anyway.
                setattr(kind, name, lambda self: None)
            elif name.startswith("__") and name != "__init__":
                continue
            elif inspect.isfunction(member):
                setattr(kind, name, self._watched(member, name if is_robot else ""))
            elif isinstance(member, staticmethod):
                setattr(kind, name, staticmethod(self._watched(member.__func__, name if is_robot else "")))
            elif isinstance(member, property):
                getter, setter = (part and self._watched(part, "") for part in (member.fget, member.fset))
                setattr(kind, name, property(getter, setter, member.fdel, member.__doc__))

    def _watched(self, function: Any, robot_method: str) -> Any:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self.pauser:
                result = function(*args, **kwargs)
                if robot_method in _STEPS:
                    self.pauser.step_is_open = robot_method == "stepBegin"
                    if result == -1:
                        _end_with_webots()
                elif robot_method == "__init__" and self.robot is None:
                    self.robot = args[0]
                return result

        return watched


@functools.lru_cache(maxsize=None)
def load_library(library: Path) -> ControllerLink:
    modules = [_import_controller(library)]
    if any(library.glob("python*/vehicle*")):  # Else the name may be one of the user's own modules.
        with contextlib.suppress(ImportError):
            modules.append(importlib.import_module("vehicle"))
    connection = ControllerLink(modules[0].Robot)
    exported = [member for module in modules for member in vars(module).values() if isinstance(member, type)]
    for kind in {base for member in exported for base in member.__mro__}:
        if kind.__module__.partition(".")[0] in _MODULES:
            connection.watch(kind)
    return connection


def _import_controller(library: Path) -> Any:
    """Before R2023a the module is compiled for each Python version."""
    version = f"{sys.version_info.major}{sys.version_info.minor}"
    folder = next(filter(Path.is_dir, (library / "python", library / f"python{version}")), None)
    if folder:
        sys.path.insert(1, str(folder))
    try:
        return importlib.import_module("controller")
    except ModuleNotFoundError as error:
        if folder or error.name != "controller":
            raise
    minors = sorted(int(path.name[7:]) for path in library.glob("python3*") if path.name[7:].isdigit())
    usable = [f"3.{minor}" for minor in minors if minor >= 8]
    remedy = (
        f"Set `python` in the config to an interpreter of version {' or '.join(usable)}."
        if usable
        else "simd's workers need 3.8 or later: build the module for that, and list its folder under `path`."
    )
    raise Unbuildable(
        f"{library} has no controller module for {sys.executable}, which is Python 3.{sys.version_info.minor}. {remedy}"
    )


def _end_with_webots() -> NoReturn:
    """Most envs ignore the -1, and would hand the trainer a step that never happened."""
    print(
        "Webots has dismissed its controller: it is quitting, or its world was reloaded. "
        "To start an episode, call simulationReset(), never worldReload() or worldLoad().",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)
