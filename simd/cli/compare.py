"""`simd compare`."""

from pathlib import Path
from typing import Annotated

import typer

from simd.errors import SetupError
from simd_client.text import printable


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
