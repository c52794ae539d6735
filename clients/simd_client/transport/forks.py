"""Keeps sessions safe across a fork.

A child must let go of its parent's instances. And gRPC can hang or crash a child that is forked while a
stream is open, so idle streams are ended first; they open again on their next use.
"""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

from simd_client.errors import SimdError

_GRPC_THREAD = "simd-in-grpc"

sessions: weakref.WeakSet[Any] = weakref.WeakSet()
_quiet_at_fork = True
_grpc_usable = True


def await_this_thread() -> None:
    """Called on a thread of gRPC's that ends with the streams. A fork then waits for it to be gone."""
    threading.current_thread().name = _GRPC_THREAD


def before_grpc() -> None:
    if not _grpc_usable:
        raise SimdError(
            "this process was forked while its parent had a gRPC stream in use, and gRPC cannot survive that. "
            'Use simd_client.make_vec, which forks nothing, or start processes with context="spawn".'
        )


def _before() -> None:
    global _quiet_at_fork
    still_open = [session for session in list(sessions) if not session.before_fork()]
    _quiet_at_fork = not still_open
    if _quiet_at_fork:
        # While one of these is still winding up a stream, gRPC skips its own preparations for the fork.
        for thread in threading.enumerate():
            if thread.name == _GRPC_THREAD and thread is not threading.current_thread():
                thread.join(1.0)


def _in_child() -> None:
    global _grpc_usable
    _grpc_usable = _grpc_usable and _quiet_at_fork
    for session in list(sessions):
        session.after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)
