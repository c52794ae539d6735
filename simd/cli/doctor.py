"""`simd doctor`, and how it and `simd check` print what they find."""

import dataclasses
import textwrap
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from simd.cli.common import JsonOption, console, print_json
from simd.cli.serve import ConfigOption, load_config
from simd_client.text import printable

if TYPE_CHECKING:
    from simd.diagnostics.findings import Finding

JSON_VERSION = 1
_COLOURS = {"ok": "green", "absent": "dim", "warning": "yellow", "failed": "bold red"}
_VERDICT_WIDTH, _SUBJECT_WIDTH = 9, 20


def doctor(
    config: ConfigOption = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check the envs' settings, but do not start them.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Say whether each simulator, GL backend, GPU and configured env works here, and how to fix it."""
    from simd.diagnostics.survey import survey

    report(survey(load_config(config), start_envs=not quick), as_json)


def report(findings: Iterable["Finding"], as_json: bool, figures: Callable[[], dict[str, Any]] = dict) -> None:
    """Prints each finding as it comes, and exits with 1 if any is a failure."""
    found = []
    for finding in findings:
        found.append(finding)
        if not as_json:
            _print(finding)
    passed = all(finding.verdict != "failed" for finding in found)
    if as_json:
        print_json(
            {"version": JSON_VERSION, "ok": passed, **figures(), "findings": list(map(dataclasses.asdict, found))}
        )
    if not passed:
        raise typer.Exit(1)


def _print(finding: "Finding") -> None:
    text = printable(f"{finding.detail}\n{finding.remedy}").strip()
    body = textwrap.indent(text, " " * (_VERDICT_WIDTH + _SUBJECT_WIDTH)).lstrip()
    verdict = (finding.verdict.ljust(_VERDICT_WIDTH), _COLOURS[finding.verdict])
    # Never wrapped, so that a command can be copied.
    console.print(Text.assemble(verdict, f"{finding.subject} ".ljust(_SUBJECT_WIDTH), body), soft_wrap=True)
