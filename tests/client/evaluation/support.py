"""Policies for the tests' envs."""

import functools

import numpy as np
from chunked import Walk

WALKS = {"a": Walk, "b": functools.partial(Walk, key="is_success"), "mute": functools.partial(Walk, key=None)}


def stride(observations, episodes):
    """It needs its observations uncast, the reset's info, and a memory."""
    for episode in episodes:
        episode.state["calls"] = episode.state.get("calls", 0) + 1
    wobble = [(len(one.info["prompt"]) + one.state["calls"] + one.step) % 3 for one in episodes]
    return (0.6 + observations[:, 1] / 31 + np.array(wobble) / 10)[:, None]


def strides(observations, episodes):
    return np.repeat(stride(observations, episodes)[:, None], 4, axis=1)


def results(episodes):
    return [{name: value for name, value in episode.items() if name != "attempts"} for episode in episodes]
