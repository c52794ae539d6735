"""Stored pickles hold this module's name."""

from simd_client.making.callables import *  # noqa: F403
