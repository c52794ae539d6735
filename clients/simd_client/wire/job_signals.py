"""The signals with which a batch system warns every process of a job. Only the trainer should act on them.

A private daemon starts with them blocked, and all that it starts inherits that.
"""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator

_WARNINGS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")


def own_signal() -> int:
    """One that no batch system sends. It stops a daemon, and has a worker print its stack."""
    return signal.SIGRTMIN + 7


def _warnings() -> set[signal.Signals]:
    return {signal.Signals[name] for name in _WARNINGS}


def blocked() -> set[int]:
    return set(signal.pthread_sigmask(signal.SIG_BLOCK, ())) & _warnings()


@contextlib.contextmanager
def blocked_for_children() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _warnings())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _do_nothing(*_: object) -> None:
    pass


def disregard(numbers: set[int]) -> None:
    """For a worker. Unlike a mask or SIG_IGN, a handler leaves an env able to terminate() its own children."""
    for number in numbers:
        handler = signal.getsignal(number)
        # An env keeps a Python handler of its own, as for an alarm, unless it is one that would end it.
        if number in (signal.SIGTERM, signal.SIGINT) or handler is _do_nothing or not callable(handler):
            signal.signal(number, _do_nothing)
            signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _heed_again() -> None:
    for number in _warnings():
        if signal.getsignal(number) is _do_nothing:
            signal.signal(number, signal.SIG_DFL)


def heed_in_forked_children() -> None:
    os.register_at_fork(after_in_child=_heed_again)
