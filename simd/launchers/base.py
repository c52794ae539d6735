"""What a launcher is, and what it has to work with."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from simd.config.models import Config, EnvConfig
from simd.host.cgroups import Cgroup
from simd.host.folders import Scratch
from simd.host.gpu import Gpu
from simd.host.logs import Log
from simd.host.process import Command, Process
from simd.host.templates import Templates

_T = TypeVar("_T")
_POLL_SECONDS = 0.02
_OWN_EXIT_SECONDS, _PROGRAM_TERM_SECONDS = 0.25, 2.5


@dataclass(frozen=True)
class Health:
    state: Literal["healthy", "undetected", "unhealthy"]
    detail: str = ""
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.detail}. {self.remedy}".strip()


@dataclass
class WorkerPlan:
    options: dict[str, Any]
    """For the adapter."""
    environ: dict[str, str]
    prefix: Sequence[str] = ()
    """A command, such as vglrun, that runs the worker's interpreter."""
    forkable: bool = False
    """The worker may be forked from a template."""
    read_signal: Callable[[int, str], int | None] = lambda code, output: None
    renderer: str | None = None
    """What would draw the env's frames, as far as can be told before it does."""
    context_bytes: int = 0
    """The RAM that a first render will add."""
    gl_problem: str | None = None
    """Advice to add if rendering fails."""


@dataclass
class LaunchContext:
    """For one start of one instance. It holds the helpers: a display, a simulator, the programs of its table."""

    gpu: Gpu | None
    gpu_count: int
    """The host's NVIDIA cards, with those that the daemon may not use."""
    environ: dict[str, str]
    """For every instance of the env. Each process gets `own_environ` on top."""
    templates: Templates | None = None
    python: str = sys.executable
    cwd: Path = Path("/")
    known_names: Sequence[str] = ()
    scratch: Scratch = field(default_factory=lambda: Scratch(Path(os.devnull)))
    log: Log = field(default_factory=Log)
    warn: Callable[[str], None] = lambda text: None
    """Reaches the trainer as a SimdWarning."""
    watch: Callable[[Process], None] = lambda process: None
    own_environ: dict[str, str] = field(default_factory=dict)
    """This instance's id and private folders. A launcher may change it before it starts anything."""
    cgroup: Cgroup | None = None
    namespaces: Sequence[str] = ()
    helpers: list[Process] = field(default_factory=list)
    worker: Process | None = None
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Is closed after every process is gone."""
    awaited: str | None = None
    display: dict[str, str] | None = None
    """The variables that lead to the instance's Xvfb, once it has one."""

    @property
    def keepers(self) -> list[int]:
        """The pids below which all of the instance's processes are."""
        return [process.keeper_pid for process in (self.worker, *self.helpers) if process and process.keeper_pid]

    def new_process(self, command: Command, variables: Mapping[str, str] = {}) -> Process:
        """In the instance's cgroup and network. The `variables` win even over the instance's own."""
        command = replace(command, environ={**command.environ, **self.own_environ, **variables})
        return Process(command, self.log, self.cgroup.path if self.cgroup else None, self.namespaces)

    def start(self, command: Command, variables: Mapping[str, str] = {}) -> Process:
        """Starts a helper. It is measured with the instance and ends with it, and its exit fails the instance."""
        helper = self.new_process(command, variables)
        self.helpers.append(helper)
        helper.execute()
        self.watch(helper)
        return helper

    async def until(self, what: str, find: Callable[[], _T | None]) -> _T:
        """`what` says what is awaited, as in "sumo to listen on port 8813", should it never come."""
        self.awaited = what
        while not (found := find()):
            await asyncio.sleep(_POLL_SECONDS)
        self.awaited = None
        return found

    async def stop_helpers(self, grace_seconds: float = 0.0) -> None:
        """The last first. With a grace, a program has time to write what it writes at its end."""
        for helper in reversed(self.helpers):
            may_exit_itself = grace_seconds and helper.command.follows_worker
            if may_exit_itself:
                await helper.wait(_OWN_EXIT_SECONDS)
            await helper.stop(_PROGRAM_TERM_SECONDS if may_exit_itself else grace_seconds)


class Launcher:
    config_type: type[EnvConfig]
    adapter: str
    """The module whose `make(options, kwargs)` builds the env."""

    def resolve(self, name: str, config: Config) -> EnvConfig | None:
        """The settings for a name that the config does not list, if this launcher knows such names."""
        return None

    def detect(self, env: Any | None) -> Health:
        """Whether the simulator is installed: where `env` says, or else in the usual places."""
        return self.check(env or self.config_type.model_construct())

    def examine(self, env: Any | None) -> Health:
        """As `detect`, for `simd doctor`: it may take its time, and run programs."""
        return self.detect(env)

    def check(self, env: Any) -> Health:
        """Whether `env`, of `config_type`, can run here. It is quick, and starts nothing."""
        return Health("healthy")

    async def prepare(self, env: Any, context: LaunchContext) -> WorkerPlan:
        """Starts what must run before the worker, waits until it is ready, and describes the worker.

        The caller keeps the deadline, notices a process that dies, and stops whatever was started. To
        refuse, raise `simd.errors.SpawnFailed`.
        """
        raise NotImplementedError
