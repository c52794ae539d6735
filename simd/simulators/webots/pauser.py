"""Stops Webots' process while its controller has nothing for it, since it would spin a core as it waits."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import threading
import time

_IDLE_SECONDS = 0.02
# A stopped Webots still gets a moment now and then, to notice a signal, a dead controller or an unseen request.
_LONGEST_PAUSE_SECONDS = 2.0


class Pauser:
    """A context manager, inside which Webots runs."""

    def __init__(self) -> None:
        self.step_is_open = False
        """Between stepBegin and stepEnd, Webots works though no call is under way."""
        self._lock = threading.RLock()
        self._running = threading.Event()
        self._running.set()
        self._open_calls = self._pid = 0
        self._used = False

    def start(self, pid: int) -> None:
        self._pid = pid
        atexit.register(self.__enter__)
        threading.Thread(target=self._watch, name="simd-webots-pauser", daemon=True).start()

    def __enter__(self) -> None:
        with self._lock:
            self._open_calls += 1
            self._resume()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open_calls -= 1
            self._used = True

    def _watch(self) -> None:
        while True:
            time.sleep(_IDLE_SECONDS)
            with self._lock:
                if not (self._used or self._open_calls or self.step_is_open):
                    self._running.clear()
                    self._signal(signal.SIGSTOP)
                self._used = False
            self._running.wait(_LONGEST_PAUSE_SECONDS)
            with self._lock:
                self._resume()

    def _resume(self) -> None:
        if not self._running.is_set():
            self._signal(signal.SIGCONT)
            self._running.set()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):  # If Webots has gone, the daemon is about to end this process too.
            os.kill(self._pid, number)
