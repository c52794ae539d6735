"""Field types that take values as people type them."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Interval
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, WithJsonSchema

from simd_client.text import parse_duration, parse_size


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def locate(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip() or "\0" in os.fspath(value):
        raise ValueError(f"{value!r} is not a path")
    folder = (info.context or {}).get("folder", "")
    # Links are not resolved: a virtualenv's python is a link that works only under its own name.
    return Path(os.path.abspath(os.path.join(folder, os.path.expanduser(value))))


def _program(value: object, info: ValidationInfo) -> str:
    return value if isinstance(value, str) and value.strip() and "/" not in value else str(locate(value, info))


def _import_name(value: str) -> str:
    if not re.fullmatch(r"[\w.]+:[\w.]+", value):
        raise ValueError(f'{value!r} is not of the form "module:name"')
    return value


def folded(value: object) -> object:
    """For a choice among words, which means the same in any letter case."""
    return value.strip().lower() if isinstance(value, str) else value


def _gpu(value: object) -> object:
    if isinstance(value, bool):
        return "any" if value else "none"
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,4}", value):
        return int(value)
    if isinstance(value, int) and value >= 0:
        return value
    if folded(value) in ("auto", "any", "none"):
        return folded(value)
    if isinstance(value, str) and re.fullmatch(r"GPU-[0-9a-fA-F-]+", value):
        return value
    raise ValueError(f'{value!r} is not a GPU; write an index, a UUID, "auto", "any" or "none"')


def _envs_per_process(value: object) -> object:
    if folded(value) == "auto":
        return "auto"
    if not isinstance(value, bool) and re.fullmatch(r"[1-9][0-9]{0,8}", str(value)):
        return int(str(value))
    raise ValueError(f'{value!r} is not a number of envs; write a whole number from 1 up, or "auto"')


def _no_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"it takes a whole number, not {str(value).lower()}")
    return value


def as_text(value: object) -> object:
    """Lets a number stand for its digits."""
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def listed(value: Any) -> Any:
    """Lets one item stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def _number_or_text(example: str) -> WithJsonSchema:
    return WithJsonSchema({"type": ["number", "string"], "examples": [example]})


Size = Annotated[int, BeforeValidator(parse_size), _number_or_text("2GB")]
Limit = Annotated[Size, Field(gt=0), _number_or_text("2GB")]
Duration = Annotated[float, BeforeValidator(parse_duration), _number_or_text("30s")]
Timeout = Annotated[Duration, Field(gt=0), _number_or_text("30s")]
Integer = Annotated[int, BeforeValidator(_no_flag)]
Count = Annotated[Integer, Interval(ge=1, le=10**9)]  # In an old pydantic, a Field here keeps other keys' defaults.
FilePath = Annotated[Path, BeforeValidator(locate)]
"""With `~` expanded, and relative to the config file."""
Program = Annotated[str, BeforeValidator(_program)]
"""A path, or a bare name to look up in PATH."""
Variables = dict[str, Annotated[str, BeforeValidator(as_text)]]
ImportName = Annotated[str, AfterValidator(_import_name)]
GpuChoice = Annotated[int | Literal["auto", "any", "none"] | str, BeforeValidator(_gpu)]
EnvsPerProcess = Annotated[Count | Literal["auto"], BeforeValidator(_envs_per_process)]
