"""Calls that block, kept off the thread that runs the policy."""

from __future__ import annotations

import contextvars
import threading
from concurrent.futures import Future
from typing import Any, Callable


def in_background(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """On a daemon thread, so that Ctrl-C never waits for a simulator."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="simd-evaluate", daemon=True).start()
    return future
