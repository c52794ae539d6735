"""A spawn request's callables and settings: to the daemon, text that it passes on, and never loads or shows."""

from typing import Annotated, Any

from pydantic import Field

from simd.config.types import Section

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
