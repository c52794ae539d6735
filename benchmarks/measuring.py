"""Interleaved rounds, and how their results are printed."""

import os
import platform
import time
from importlib.metadata import version

import numpy as np


def describe_machine():
    with open("/proc/cpuinfo") as info:
        model = next((line.split(":")[1].strip() for line in info if "model name" in line), platform.machine())
    packages = ", ".join(f"{name} {version(name)}" for name in ("gymnasium", "mujoco", "numpy", "grpcio"))
    print(
        f"{len(os.sched_getaffinity(0))} cores of {model}; Python {platform.python_version()}, {packages}", flush=True
    )


def rate(step, seconds):
    """How much `step` gets done in a second. It returns the number of env steps that it took."""
    done, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        done += step()
    return done / elapsed


def stepper(envs):
    """Steps a Gymnasium or SB3 vector env with random actions that were drawn beforehand."""
    space = getattr(envs, "single_action_space", envs.action_space)
    count = len(envs) if hasattr(envs, "__len__") else envs.num_envs
    space.seed(0)
    batches = [np.array([space.sample() for _ in range(count)]) for _ in range(64)]
    envs.reset()

    def step():
        batches.append(batches.pop(0))
        envs.step(batches[0])
        return count

    return step


def compare(title, unit, measures, rounds):
    """Takes each measure once a round, in turn. Ratios are to the first measure in the same round."""
    names = list(measures)
    table = np.array([[measure() for measure in measures.values()] for _ in range(rounds)])
    print(f"\n{title}\n  {'':40}{unit:>10}  {'quartiles':>18}{'ratio':>8}  quartiles")
    for name, values, ratios in zip(names, table.T, (table / table[:, :1]).T):
        (low, median, high), spread = np.percentile(values, [25, 50, 75]), np.percentile(ratios, [25, 50, 75])
        form = ",.0f" if median >= 100 else ".2f"
        quartiles = f"{low:{form}} - {high:{form}}"
        print(
            f"  {name:40}{median:>10{form}}  {quartiles:>18}{spread[1]:>8.2f}  {spread[0]:.2f} - {spread[2]:.2f}",
            flush=True,
        )


def race(title, contenders, rounds, seconds):
    """Compares env steps a second, after a round of warming up, and closes the envs."""
    steps = {name: stepper(envs) for name, envs in contenders.items()}
    for step in steps.values():
        rate(step, seconds / 2)
    compare(title, "steps/s", {name: lambda s=step: rate(s, seconds) for name, step in steps.items()}, rounds)
    for envs in contenders.values():
        envs.close()
