"""Runs an env in this process, and moves it into a newly built one at every reset."""

import gc
import random
import sys

import numpy as np

from simd.worker.building.build import construct
from simd.worker.carrying.carrier import Carrier
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode
from tests.support.equality import assert_same, without_clock


class Hosted:
    def __init__(self, factory, seal_key=None):
        self.env = construct(factory, {})
        self.carrier = Carrier(self.env, seal_key=seal_key)

    def reset(self, arguments):
        result = self.env.reset(**arguments)
        self.carrier.note_reset(arguments)
        return result

    def play(self, number, render=False):
        """One episode, of at most 60 steps."""
        actions = decode(*encode(self.env.action_space))
        actions.seed(number)
        record = [self.reset({"seed": None if number else 3})]
        while len(record) <= 60 and not any(record[-1][2:4]):
            record.append(self.env.step(actions.sample()))
        return without_clock(decode(*encode([*record, (render and self.env.render(),)])))

    def save(self):
        return decode(*encode(self.carrier.save()))

    def close(self):
        drew = self.env.render_mode
        self.env.close()
        del self.env, self.carrier
        if drew:
            gc.collect()  # Or its GL context would be freed while the next env's is current.


def successor(factory, saved):
    """A new env with that state, and the names of what it lacks."""
    hosted = Hosted(factory)
    random.seed(), np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].seed()
    return hosted, names_in(hosted.carrier.restore(saved, hosted.reset))


def names_in(gaps):
    return sorted(name for names in gaps.values() for name in names.split(", ") if name)


def hand_over(factory, episodes=5, render=False):
    """Holds that run against one with no move. Returns the names of what was not carried."""
    steady = Hosted(factory)
    saved, names = steady.save(), set()
    expected = [steady.play(number, render) for number in range(episodes)]
    steady.close()
    for number in range(episodes):
        hosted, left_out = successor(factory, saved)
        names.update(left_out)
        assert_same(hosted.play(number, render), expected[number], f"episode {number}, without {left_out}")
        saved = hosted.save()
        hosted.close()
    return sorted(names)
