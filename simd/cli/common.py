"""Options and output that commands share."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from simd.errors import Refusal, SetupError
from simd_client.errors import SimdError
from simd_client.making.options import BadKeyword
from simd_client.text import printable

if TYPE_CHECKING:
    from simd.config.models import Config

# Names and logs come from envs and other clients, so nothing that is printed is read as markup.
console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)

AddressOption = Annotated[
    str | None,
    typer.Option(
        "--address", "-a", help="The daemon, or several with commas. By default SIMD_ADDRESS, or else this host's."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
ConfigOption = Annotated[Path | None, typer.Option("--config", "-c", help="A TOML file. By default SIMD_CONFIG.")]
KwargsOption = Annotated[
    list[str] | None,
    typer.Option("--kwarg", "-k", metavar="NAME=VALUE", help="An argument for the env. The value is JSON, or text."),
]


def json_or_text(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text


def parse_kwargs(pairs: list[str] | None) -> dict[str, Any]:
    kwargs = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise SetupError(f"--kwarg takes NAME=VALUE, not {pair!r}")
        kwargs[name] = json_or_text({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return kwargs


def load_config(path: Path | None, **flags: object) -> "Config":
    """Flags win over SIMD_* variables, and those over the file."""
    from simd.config import loader, models
    from simd.simulators.launchers import ENV_TYPES

    variables = {name: os.environ.get(f"SIMD_{name.upper()}") for name in ("config", "state_dir", "runtime_dir")}
    settings: dict[str, Any] = {name: Path(text) for name, text in variables.items() if text}
    settings.update((name, value) for name, value in {**flags, "config": path}.items() if value is not None)
    config = loader.load(settings.pop("config"), ENV_TYPES) if "config" in settings else models.Config()
    paths = {name: value.expanduser().absolute() for name, value in settings.items() if isinstance(value, Path)}
    return config.model_copy(update={"server": config.server.model_copy(update=settings | paths)})


@contextlib.contextmanager
def passing_flags() -> Iterator[None]:
    """Around a call to the client, which checks their values, but whose errors speak of Python keywords."""
    try:
        yield
    except BadKeyword as error:
        raise SetupError(f"--{error.args[0].replace('_', '-')}: {error.args[1]}") from None
    except ValueError as error:
        raise SetupError(str(error)) from None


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
