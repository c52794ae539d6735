"""`simd run`. It gives way to a fresh interpreter, so the script keeps its pid, signals and exit code."""

import argparse
import json
import os
import sys

import typer

from simd.cli.common import json_or_text
from simd.errors import SetupError
from simd_client.making import options

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}
# A token would show in `ps`, and an unchanged script's callables take no arguments.
_KEYWORDS = sorted(options.ALL - {"token", "kwargs"})
_SWITCHES = ("--sync", "--trust-daemon", "--help", "-h")
# The working folder is dropped from the path first, since it may hold anything.
_BOOT = "(lambda p: p[0] or p.pop(0))(__import__('sys').path); __import__('simd.running').running.main()"


def run(context: typer.Context) -> None:
    """Run an unchanged script, with its subprocess vector envs served by simd."""
    from simd_client.making.recipe import Recipe

    flags, program = _split(context.args)
    parser = _parser()
    keywords = {name: value for name, value in vars(parser.parse_args(flags)).items() if value is not None}
    if program in ([], ["-m"]):
        parser.error("give a script, or -m and a module")
    sync = keywords.pop("sync")
    try:
        Recipe.from_keywords("", keywords)
    except (TypeError, ValueError) as error:
        raise SetupError(error.problem if isinstance(error, options.BadKeyword) else str(error)) from None
    if program[0] != "-m":
        os.stat(program[0])
    settings = json.dumps({"keywords": keywords, "sync": sync})
    os.execve(sys.executable, [sys.executable, "-c", _BOOT, settings, *program], context.obj or os.environ)


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """simd's flags, and the program with its own."""
    count = 0
    while count < len(arguments) and arguments[count].startswith("-") and arguments[count] != "-m":
        count += 1 if arguments[count] in _SWITCHES or "=" in arguments[count] else 2
    return arguments[:count], arguments[count:]


def _parser() -> argparse.ArgumentParser:
    usage = "simd run [FLAGS] (SCRIPT | -m MODULE) [ARGS ...]"
    epilog = "The other flags set the keywords of simd_client.make. A value is JSON, or else text."
    parser = argparse.ArgumentParser("simd run", usage, run.__doc__, epilog, allow_abbrev=False)
    parser.add_argument("--sync", action="store_true", help="Serve SyncVectorEnv and DummyVecEnv too.")
    for name in _KEYWORDS:
        flag = f"--{name.replace('_', '-')}"
        if flag in _SWITCHES:
            parser.add_argument(flag, action="store_true", default=None)
        else:
            choices = options.CHOICES.get(name)
            parser.add_argument(flag, type=json_or_text, choices=choices, metavar=None if choices else "VALUE")
    return parser
