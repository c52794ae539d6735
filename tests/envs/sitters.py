"""Factories for tests of the pictures that operators see."""

import sys

import gymnasium


def cart_pole_without_pygame():
    sys.modules["pygame"] = None  # Importing it now fails.
    return gymnasium.make("CartPole-v1")


def reacher_with_a_hasty_camera(**kwargs):
    from simd.worker import preview

    preview._IDLE_SECONDS = 1.5
    return gymnasium.make("Reacher-v5", **kwargs)
