"""What a trainer's request may add: a table, and callables and settings, which the daemon never loads or shows."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from simd.config import loader
from simd.config.models import Config, EnvConfig, Limits
from simd.config.types import Section
from simd.errors import SetupError, SpawnFailed
from simd.simulators.launchers import ENV_TYPES, LAUNCHERS

_VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
_VariableValue = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class Variant(Section):
    """What one instance has of its own."""

    kwargs: dict[str, Any] = {}
    packed_kwargs: dict[str, str] = {}
    factory: Annotated[int, Field(ge=0)] = Field(0, description="Its index in `code.factories`.")


class TrainerProgram(Section):
    """The trainer as it was when it made the env. A restricted daemon takes only the seeds."""

    seeds: Annotated[list[str], Field(max_length=3, description="For the global random generators.")] = []
    rows: Annotated[list[int], Field(fail_fast=True, description="Each instance's index in its vector env.")] = []
    settings: Annotated[str | None, Field(description="What it has set up in its process, as a base64 Value.")] = None
    variables: dict[_VariableName, _VariableValue] = {}
    is_owner: Annotated[bool, Field(description="It started the daemon, so its variables replace those.")] = False
    cwd: _VariableValue = ""
    path: Annotated[list[_VariableValue], Field(fail_fast=True, description="Its own import folders.")] = []


class TrainerCode(Section):
    python: str = Field(max_length=20, description="The version that pickled it, such as 3.11.")
    context: str = Field(description="The trainer's sys.path, folder and Gymnasium specs, as a base64 Value.")
    factories: Annotated[list[str], Field(fail_fast=True)] = Field([], description="Pickles, in base64.")
    wrappers: str | None = Field(None, description="A pickled list, in base64.")
    pickles: bool = Field(False, description="The client trusts the daemon, so results may hold pickles.")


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
