"""Envs that live wholly in the worker: any Gymnasium id or factory, MuJoCo's among them."""

from dataclasses import replace
from typing import Any

from pydantic import model_validator

from simd.config.types import ImportName
from simd.launchers import gl
from simd.launchers.base import LaunchContext, Launcher, WorkerPlan
from simd.launchers.display import DisplayConfig


class GymConfig(DisplayConfig):
    id: str | None = None
    """A Gymnasium or old gym id. `module:Id` imports the module first."""
    factory: ImportName | None = None
    """Instead of `id`: `module:function`, which is called with the kwargs."""

    may_be_batched = shares_processes = True

    @model_validator(mode="after")
    def _names_one_env(self) -> "GymConfig":
        if bool(self.id) == bool(self.factory):
            raise ValueError('give either `id` (a Gymnasium id) or `factory` ("module:function")')
        return self


class GymLauncher(Launcher):
    """Any id may turn out to be MuJoCo's, so GL is set up wherever the interpreter has MuJoCo."""

    config_type = GymConfig
    adapter = "simd.simulators.gym.adapter"

    def __init__(self, needs_mujoco: bool = False) -> None:
        self.needs_mujoco = needs_mujoco

    async def prepare(self, env: Any, context: LaunchContext) -> WorkerPlan:
        options = {"id": env.id, "factory": env.factory, "known_names": context.known_names}
        return replace(await gl.choose(env, context, self.needs_mujoco), options=options, forkable=True)


LAUNCHER = GymLauncher()
