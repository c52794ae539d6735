"""The table that a spawn request may hold in place of a name."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from simd.config import loader
from simd.config.models import Config, EnvConfig, Limits
from simd.config.types import Section
from simd.errors import SetupError, SpawnFailed
from simd.simulators.launchers import ENV_TYPES, LAUNCHERS

_BOUND_BY_OPERATOR = (*Limits.model_fields, "envs_per_process")
_Path = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class TrainerTable(Section):
    entry: dict[str, Any] = Field(description="What `[envs.NAME]` would hold.")
    folder: _Path = Field("", description="What its paths are relative to, and where the env works.")
    path: Annotated[list[_Path], Field(fail_fast=True)] = Field([], description="The trainer's own import folders.")

    def resolve(self, config: Config, is_callable: bool) -> tuple[EnvConfig, dict[str, Any]]:
        """The env under the operator's limits, and the limits that the table asks for.

        With `is_callable`, the request's `code` holds the factory.
        """
        # Another host may lack the trainer's folders.
        shared = {"cwd": self.folder} if os.access(self.folder, os.X_OK) else {}
        shared.update(config.defaults.model_dump(exclude_unset=True))
        entry = {**self.entry, "factory": "trainer:callable"} if is_callable else self.entry
        if named := _named_env(entry.get("id"), config):
            shared.update(named.model_dump(mode="json", exclude_unset=True))
            entry = {"simulator": named.simulator, **{key: value for key, value in entry.items() if key != "id"}}
            if isinstance(entry.get("kwargs"), dict):
                entry["kwargs"] = {**named.kwargs, **entry["kwargs"]}
        try:
            env = loader.parse_table(entry, shared, ENV_TYPES, Path(self.folder))
        except SetupError as error:
            raise SpawnFailed(str(error)) from None
        asked = {name: getattr(env, name) for name in _BOUND_BY_OPERATOR if name in entry}
        rest = {name: value for name, value in entry.items() if name not in asked}
        env = loader.parse_table(rest, shared, ENV_TYPES, Path(self.folder))
        found = [Path(folder) for folder in self.path if os.path.isdir(folder)]
        return env.model_copy(update={"path": list(dict.fromkeys([*env.path, *found]))}), asked


def _named_env(name: object, config: Config) -> EnvConfig | None:
    """The entry that a table starts from, if its `id` is a name that the config or a launcher knows."""
    if not isinstance(name, str):
        return None
    listed = (launcher.resolve(name, config) for launcher in LAUNCHERS.values())
    return config.envs.get(name) or next(filter(None, listed), None)
