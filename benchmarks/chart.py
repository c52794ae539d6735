"""The README's chart, from the latest results: python -m benchmarks.chart"""

import json
from pathlib import Path

import numpy as np

from benchmarks import batched
from benchmarks.measuring import RESULTS
from benchmarks.stepping import SHARING

_BLUE, _GREY = "#1f6fd0", "#8a919c"
_PYTHON = {"AsyncVectorEnv": "#c4c8cf", "SyncVectorEnv": _GREY, "envpool": "#e0a030", "simd, same host": _BLUE}
_BATCHED = {batched.OWN_PROCESS: _GREY, batched.SERVED: _BLUE}


def _draw_row(figure, heading, titles, colours, peer):
    figure.suptitle(heading, fontsize=10, fontweight="bold", x=0.01, ha="left")
    for axes, title in zip(figure.subplots(1, len(titles), sharey=True), titles):
        rounds = json.loads((RESULTS / f"{title}.json").read_text())
        ratios = [np.median(np.divide(rounds[name], rounds[peer])) for name in colours]
        bars = axes.barh([name.partition(",")[0] for name in colours], ratios, color=colours.values())
        axes.bar_label(bars, fmt="%.2f\N{MULTIPLICATION SIGN}", padding=3)
        axes.set(xlim=(0, max(ratios) * 1.4), xticks=[])
        axes.set_title(title.replace(" x ", " \N{MULTIPLICATION SIGN} "), fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(path=Path(__file__).parents[1] / "docs/speed.png"):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.9), layout="constrained")
    above, below = figure.subfigures(2, 1, height_ratios=(3, 2), hspace=0.08)
    heading = 'Python envs: steps a second, as a multiple of SyncVectorEnv. simd has envs_per_process="auto"'
    _draw_row(above, heading, [f"{count} x {env_id}" for env_id, count in SHARING], _PYTHON, "SyncVectorEnv")
    heading = "Batched simulators: each served by simd, as a multiple of its own speed"
    _draw_row(below, heading, (batched.ENVPOOL, batched.ALE, batched.NUMPY), _BATCHED, batched.OWN_PROCESS)
    figure.savefig(path, dpi=130)
    return path


if __name__ == "__main__":
    print(draw())
