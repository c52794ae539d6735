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
    """Run one instance on a private daemon, compare it with a direct run, and say how many would fit."""
    from pydantic import ValidationError

    from simd.diagnostics.trial import Trial

    settings, kwargs = load_config(config), parse_kwargs(kwarg)
    try:
        trial = Trial(env, settings, kwargs, steps)
    except ValidationError:
        raise SetupError(f"{env!r} is not the name of an env") from None
    report(trial.run(), as_json, lambda: dataclasses.asdict(trial.figures))
