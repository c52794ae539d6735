"""Stored pickles hold this module's name."""

from simd_client.making.recipe import *  # noqa: F403
