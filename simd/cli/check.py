"""`simd check`."""

import dataclasses
from typing import Annotated

import typer

from simd.cli.common import JsonOption
from simd.cli.doctor import report
from simd.cli.instances import KwargsOption, parse_kwargs
from simd.cli.serve import ConfigOption, load_config
from simd.errors import SetupError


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
