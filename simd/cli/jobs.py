"""The commands for jobs of many episodes: `compare` and `demos`."""

import contextlib
import enum
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from simd.cli.common import (
    AddressOption,
    JsonOption,
    KwargsOption,
    complain,
    console,
    parse_kwargs,
    passing_flags,
    print_json,
)
from simd.errors import SetupError
from simd_client.text import printable

if TYPE_CHECKING:
    from simd_client.demos import Progress


def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="A B [C...]", help="Folders that evaluations wrote.")],
    html: Annotated[Path | None, typer.Option(help="Write a page with the flipped episodes side by side.")] = None,
    assume_paired: Annotated[
        bool, typer.Option("--assume-paired", help="The episodes are the same, though they look different.")
    ] = False,
) -> None:
    """Set evaluations against the first, episode for episode."""
    from simd_client import evaluation
    from simd_client.evaluation.page import render_comparisons

    if len(folders) < 2:
        raise SetupError("compare needs at least two folders")
    runs = [(str(folder), evaluation.load_report(folder)) for folder in folders]
    comparisons = []
    for name, report in runs[1:]:
        print(printable(f"First {runs[0][0]}, second {name}"), flush=True)
        comparisons.append(evaluation.compare(runs[0][1], report, assume_paired=assume_paired))
        print(comparisons[-1], end="\n\n")
    if html:
        html.write_bytes(render_comparisons(runs, comparisons, html.absolute().parent))
        print(printable(f"The page is in {html}"))


class Layout(enum.Enum):
    SIMD = "simd"
    RLBENCH = "rlbench"


def demos(
    env: Annotated[str, typer.Argument(help="A name from the config, or an id such as rlbench/push_button-state-v0.")],
    episodes: Annotated[int, typer.Option("--episodes", "-n", min=1, help="How many the folder should end up with.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="A new folder, or one to resume.")],
    layout: Annotated[Layout, typer.Option(help="rlbench: DIR is a dataset root that RLBench reads.")] = Layout.SIMD,
    parallel: Annotated[int, typer.Option("--parallel", "-p", min=1, help="How many instances record at once.")] = 1,
    seed: Annotated[int | None, typer.Option(min=0, help="By default a random one, which the folder keeps.")] = None,
    attempts: Annotated[int, typer.Option(min=1, help="Tries for each episode.")] = 10,
    all_variations: Annotated[bool, typer.Option("--all-variations", help="Take the variations in turn.")] = False,
    kwarg: KwargsOption = None,
    wait: Annotated[str | None, typer.Option(help="How long to wait for room, such as 5m.")] = None,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Record RLBench demonstrations in parallel. Run it again to resume."""
    from simd_client.demos import collect

    try:
        with passing_flags(), _progress_display(env) as show:
            stored = collect(
                env,
                episodes,
                out,
                layout=layout.value,
                parallel=parallel,
                seed=seed,
                attempts=attempts,
                all_variations=all_variations,
                progress=show,
                kwargs=parse_kwargs(kwarg),
                wait=wait,
                address=address,
            )
    except KeyboardInterrupt:
        complain(f"interrupted. Finished episodes are in {out}, and the same command resumes.")
        raise typer.Exit(130) from None
    if as_json:
        print_json({"folder": str(stored.folder), "episodes": len(stored), "seed": stored.seed})
    else:
        console.print(f"{stored.folder} has {len(stored)} demos (seed {stored.seed}).")


@contextlib.contextmanager
def _progress_display(env: str) -> Iterator[Callable[["Progress"], None]]:
    """A bar on a terminal, and a line for each episode in a log."""
    from rich import progress as bars

    screen = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[failures]} failed attempts"),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    live = sys.stderr.isatty()
    bar = bars.Progress(*columns, console=screen, speed_estimate_period=600)

    def show(progress: "Progress") -> None:
        if progress.problem:
            screen.print(printable(progress.problem))
        elif not live:
            screen.print(f"{progress.done}/{progress.total} demos")
        if not bar.task_ids:  # Added with what earlier runs did, which would spoil the estimate of speed.
            bar.add_task(env, total=progress.total, completed=progress.done, failures=0)
        bar.update(bar.task_ids[0], completed=progress.done, failures=progress.failures)

    with bar if live else contextlib.nullcontext():
        yield show
