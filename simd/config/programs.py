"""An entry of an env's `processes`."""

import math
import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from simd.config import placeholders
from simd.config.types import Section, Variables, as_text, locate

_MOST_REPEATS = 10**5


def _path(value: str, info: ValidationInfo) -> str:
    """One that begins with a placeholder is whole once that is filled in."""
    return value if value.startswith("{") else str(locate(value, info))


_Text = Annotated[str, BeforeValidator(as_text), Field(pattern=r"^[^\x00]*$"), AfterValidator(placeholders.check)]


class Ready(Section):
    """All of the signs that are given must show."""

    port: _Text | None = None
    """One of the instance's own processes listens on this TCP port, or has bound this UDP port."""
    output: _Text | None = None
    """This regular expression matches its output. It runs under `stdbuf -oL`."""
    file: _Text | None = None
    """This file exists in the program's `cwd`. Use `{instance.folder}`, or an old one will count."""

    @field_validator("port")
    @classmethod
    def _is_a_port(cls, port: str) -> str:
        is_number = re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16
        if not (is_number or re.fullmatch(r"\{port\.[\w-]+\}", port)):
            raise ValueError(f'{port!r} is not a port; write a number, or "{{port.NAME}}"')
        return port

    @field_validator("output")
    @classmethod
    def _is_a_pattern(cls, output: str) -> str:
        try:
            re.compile(placeholders.fill_text(output, lambda _: 0))
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{output[:200]!r} is not a regular expression: {error}") from None
        of_groups, of_any = ([int(n) or 1 for n in re.findall(sign + r"\{(\d+)", output)] for sign in (r"\)", r"[^)]"))
        if math.prod(of_groups) * max(of_any, default=1) > _MOST_REPEATS:
            raise ValueError(f"{output[:200]!r} has over {_MOST_REPEATS:,} repeats, which take too long to compile")
        return output


class ProgramConfig(Section):
    command: Annotated[list[_Text], Field(min_length=1)]
    """A list of words, which no shell reads. A bare program is looked for on `PATH`, and then beside `python`."""
    name: Annotated[str, Field(pattern=r"^[\w.+ -]{1,40}$")] | None = None
    """What messages and log lines call it."""
    cwd: Annotated[_Text, AfterValidator(_path)] | None = None
    environment: Annotated[Variables, AfterValidator(placeholders.check)] = {}
    display: bool = False
    """It needs an X display, which the worker and later programs share."""
    ready: Ready = Ready()

    @model_validator(mode="before")
    @classmethod
    def _is_a_table(cls, value: Any) -> Any:
        if isinstance(value, str | list):
            raise ValueError('write each process as a table, such as { command = ["sumo", "-c", "run.sumocfg"] }')
        return value

    @field_validator("command", mode="before")
    @classmethod
    def _is_no_shell_text(cls, command: Any) -> Any:
        if isinstance(command, str):
            raise ValueError('no shell runs it, so write a list of its words, such as ["sumo", "-c", "run.sumocfg"]')
        return command

    @field_validator("command")
    @classmethod
    def _locate_program(cls, command: list[str], info: ValidationInfo) -> list[str]:
        if not command[0].strip():
            raise ValueError("its first word, the program, is empty")
        return [_path(command[0], info), *command[1:]] if "/" in command[0] else command

    @property
    def label(self) -> str:
        return self.name or os.path.basename(self.command[0])
