"""The README's chart, from the latest results: python -m benchmarks.chart"""

import json
from pathlib import Path

import numpy as np

from benchmarks.measuring import RESULTS
from benchmarks.stepping import SHARING

_COLOURS = {"AsyncVectorEnv": "#c4c8cf", "SyncVectorEnv": "#8a919c", "envpool": "#e0a030", "simd, same host": "#1f6fd0"}


def draw(path=Path(__file__).parents[1] / "docs/speed.png"):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.3), layout="constrained")
    for axes, (env_id, count) in zip(figure.subplots(1, len(SHARING), sharey=True), SHARING):
        rounds = json.loads((RESULTS / f"{count} x {env_id}.json").read_text())
        ratios = [np.median(np.divide(rounds[name], rounds["SyncVectorEnv"])) for name in _COLOURS]
        bars = axes.barh([name.partition(",")[0] for name in _COLOURS], ratios, color=_COLOURS.values())
        axes.bar_label(bars, fmt="%.2f\N{MULTIPLICATION SIGN}", padding=3)
        axes.set(xlim=(0, max(ratios) * 1.4), xticks=[])
        axes.set_title(f"{count} \N{MULTIPLICATION SIGN} {env_id}", fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel('Steps a second, as a multiple of SyncVectorEnv. simd has envs_per_process="auto".', fontsize=9)
    figure.savefig(path, dpi=130)
    return path


if __name__ == "__main__":
    print(draw())
