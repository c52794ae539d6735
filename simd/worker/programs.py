"""Keeps an env's exception from hiding its cause, where that is the death of one of the instance's programs."""

from __future__ import annotations

import time
from collections.abc import Sequence

from simd_client.wire import linux

_NOTICE_SECONDS, _VERDICT_SECONDS, _POLL_SECONDS = 0.25, 30.0, 0.005


def wait_if_one_has_died(pids: Sequence[int]) -> None:
    """The daemon then ends this process, and tells the trainer why. A connection breaks before its program is gone."""
    give_up = time.monotonic() + _NOTICE_SECONDS
    while pids and time.monotonic() < give_up:
        if any(linux.start_time(pid) is None for pid in pids):
            time.sleep(_VERDICT_SECONDS)
        time.sleep(_POLL_SECONDS)
