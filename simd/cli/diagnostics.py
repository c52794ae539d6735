"""`simd doctor`, `simd check` and `simd replay`."""

import contextlib
import dataclasses
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from simd.cli.common import JsonOption, console, print_json
from simd.cli.instances import KwargsOption, parse_kwargs
from simd.cli.serve import ConfigOption, load_config
from simd.errors import SetupError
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


def check(
    env: Annotated[str, typer.Argument(help="A name from the config, or a Gymnasium id.")],
    config: ConfigOption = None,
    kwarg: KwargsOption = None,
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="How many random steps to take.")] = 50,
    as_json: JsonOption = False,
) -> None:
    """Try an env on a private daemon: its data, replay, recovery and cleanup, and how many would fit."""
    from pydantic import ValidationError

    from simd.diagnostics.check.trial import Trial

    settings, kwargs = load_config(config), parse_kwargs(kwarg)
    try:
        trial = Trial(env, settings, kwargs, steps)
    except ValidationError:
        raise SetupError(f"{env!r} is not the name of an env") from None
    try:
        report(trial.run(), as_json, lambda: {**dataclasses.asdict(trial.figures), "report": trial.bug_report()})
    finally:
        if not as_json:
            print(f"\nTo report a bug, paste this. It holds no token.\n\n{trial.bug_report()}")


def replay(
    file: Annotated[Path, typer.Argument(help="Holds an error's `journal`, or what simd_client.save returned.")],
    index: Annotated[int | None, typer.Option(min=0, help="Which env, if a vector env was saved.")] = None,
    address: Annotated[
        str | None, typer.Option("--address", "-a", help="The daemon. By default SIMD_ADDRESS, or else this host's.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="Use a private daemon, or the foreground, with this config.")
    ] = None,
    foreground: Annotated[bool, typer.Option("--foreground", help="Run in this process, for gdb or pdb.")] = False,
    video: Annotated[Path | None, typer.Option(help="Write the episode to this .mp4, .webm or .gif file.")] = None,
    kwarg: KwargsOption = None,
    allow_pickle: Annotated[
        bool, typer.Option("--allow-pickle", help="Run code that the file holds or names.")
    ] = False,
    trust_daemon: Annotated[bool, typer.Option("--trust-daemon", help="As the keyword of make().")] = False,
) -> None:
    """Run a crash report or a saved env again, and name the first result that differs."""
    from simd.diagnostics import sandbox
    from simd.diagnostics.replay import players
    from simd.diagnostics.replay.rerun import rerun
    from simd.diagnostics.replay.video import Video
    from simd_client.checkpoints import session_for
    from simd_client.core import saved_file
    from simd_client.core.saving import Saved

    if address and (config or foreground):
        raise SetupError("--address names a running daemon, so it goes with neither --config nor --foreground")
    saved = Saved.from_bytes(saved_file.read(file))
    count = len(saved.journals)
    if (index is None and count > 1) or (index or 0) >= count:
        raise SetupError(f"{file} holds {count} of {saved.env}: choose one with --index, from 0 to {count - 1}")
    saved = saved.only(index or 0)
    saved.prefer_rgb_array |= video is not None
    keywords = {"address": address, "on_crash": "raise", "trust_daemon": trust_daemon, "kwargs": parse_kwargs(kwarg)}
    with contextlib.ExitStack() as stack:
        film = stack.enter_context(contextlib.closing(Video(video))) if video else None
        if config and not foreground:
            settings = load_config(config)
            daemon = stack.enter_context(sandbox.start(settings, settings.envs))
            keywords.update(address=daemon.address, token=daemon.token)
        session = session_for(saved, keywords, allow_pickle)
        player = players.InThisProcess(session.recipe, load_config(config)) if foreground else players.InWorker(session)
        stack.callback(player.close)
        report(rerun(saved, player, film), as_json=False)
