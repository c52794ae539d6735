"""Stored pickles hold this module's name."""

from simd_client.daemons.tokens import *  # noqa: F403
