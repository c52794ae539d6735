"""Options and output that commands share."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from rich.console import Console

from simd.errors import Refusal, SetupError
from simd_client.errors import SimdError
from simd_client.text import printable

# Names and logs come from envs and other clients, so nothing that is printed is read as markup.
console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)

AddressOption = Annotated[
    str | None,
    typer.Option(
        "--address", "-a", help="The daemon, or several with commas. By default SIMD_ADDRESS, or else this host's."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
InstanceArgument = Annotated[str, typer.Argument(metavar="ID", help="An instance's id, or the start of it.")]


def check_flags(parse: Callable[[str], object], **flags: str | None) -> None:
    """Ahead of the client, whose error would speak of Python keywords."""
    for name, value in flags.items():
        try:
            if value is not None:
                parse(value)
        except ValueError as error:
            raise SetupError(f"--{name.replace('_', '-')}: {error}") from None


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def complain(error: object) -> None:
    print(f"simd: {printable(str(error))}", file=sys.stderr)


def reports_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Turns the failures that a user can fix into a message and exit code 1."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise
        except (SimdError, SetupError, Refusal, OSError) as error:
            complain(error)
            raise typer.Exit(1) from None

    return run
