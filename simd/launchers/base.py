"""What a launcher is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from simd.config.models import Config, EnvConfig
from simd.launchers.context import LaunchContext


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
