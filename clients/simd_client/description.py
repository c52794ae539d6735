"""Stored pickles hold this module's name."""

from simd_client.core.description import *  # noqa: F403
