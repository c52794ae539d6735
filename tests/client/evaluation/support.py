"""The tests' envs, and policies for them."""

import functools

import numpy as np
from chunked import Walk

_KEYS = {"a": "success", "b": "is_success", "mute": ""}
WALKS = {name: functools.partial(Walk, key=key) for name, key in _KEYS.items()}
CONFIG = {
    "envs": {
        **{name: {"factory": "chunked:Walk", "kwargs": {"key": key}} for name, key in _KEYS.items()},
        "counts": {"factory": "benchmark_rules:Counting"},
        "repeated": {"factory": "benchmark_rules:Slipping", "kwargs": {"terminates": False}, "action_repeat": 2},
    }
}
"""A named env starts in half the time of a callable."""


def stride(observations, episodes):
    """It needs its observations uncast, the reset's info, and a memory."""
    for episode in episodes:
        episode.state["calls"] = episode.state.get("calls", 0) + 1
    wobble = [(len(one.info["prompt"]) + one.state["calls"] + one.step) % 3 for one in episodes]
    return (0.6 + observations[:, 1] / 31 + np.array(wobble) / 10)[:, None]


def strides(observations, episodes):
    return np.repeat(stride(observations, episodes)[:, None], 4, axis=1)


def results(episodes):
    return [
        {name: value for name, value in episode.items() if name not in ("attempts", "metrics")} for episode in episodes
    ]
