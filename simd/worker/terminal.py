"""The worker's standard streams. All that is written goes to the log; the trainer may want it too.

Text goes with the next reply. A debugger cannot wait for one, so it calls the trainer on a socket of its own.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
import traceback
from collections.abc import Iterable, Sequence
from typing import Any, Callable, TextIO

from simd_client.wire import control
from simd_client.wire.control import socket_address

CHARACTERS_A_SECOND = 64_000
_MESSAGE_CHARACTERS = 2000  # Even escaped, they fit in one packet.
_ELSEWHERE = (
    "a debugger stopped in this env, and cannot reach the trainer's terminal. That takes a daemon on the trainer's "
    "host, without `restrict`. Use one, or run a saved episode with `simd replay --foreground`."
)


class Terminal:
    def __init__(
        self, secret: str, place: Callable[[], int], pause_deadlines: Callable[[bool], None], supply_fd: int | None
    ) -> None:
        self._secret, self._place, self._pause_deadlines = secret, place, pause_deadlines
        self.rows: Sequence[int] = ()
        self.has_news = False
        self._written: list[tuple[int, str, list[str]]] = []
        self._allowance, self._allowed_at = CHARACTERS_A_SECOND, time.monotonic()
        self._trainer: socket.socket | None = None
        self._pid = os.getpid()
        self._socket_supply = None if supply_fd is None else socket.socket(fileno=supply_fd)
        """From a private network, only a socket that the daemon made can reach the trainer. It gives one here."""

    def take_over_streams(self) -> None:
        sys.stdin, sys.stdout, sys.stderr = _Input("stdin", self), _Output("stdout", self), _Output("stderr", self)

    def write(self, stream: str, text: str) -> None:
        self.has_news = True
        if self._trainer and os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self._tell(text)
            return
        if not self._written and (now := time.monotonic()) > self._allowed_at + 1:
            self._allowance, self._allowed_at = CHARACTERS_A_SECOND, now
        if self._allowance >= 0 and text:
            kept, self._allowance = text[: self._allowance], self._allowance - len(text)
            if not self._written or self._written[-1][:2] != (self._place(), stream):
                self._written.append((self._place(), stream, []))
            self._written[-1][2].append(kept if self._allowance >= 0 else f"{kept}\n(`simd logs` has what follows)\n")

    def take_news(self) -> list[tuple[int, str, str]]:
        """At the end of a request: each row, stream and text."""
        self.hang_up()
        written, self._written, self.has_news = self._written, [], False
        return [(self.rows[place], stream, "".join(parts)) for place, stream, parts in written]

    def read_line(self) -> str:
        self._pause_deadlines(True)
        try:
            trainer = self._trainer or self._call_trainer()
            self._tell("", asks=True)
            return str(control.receive(trainer, trusted=False)[0]["line"])
        except OSError:
            if self._trainer is None:
                raise RuntimeError(_ELSEWHERE) from None
            return ""
        finally:
            self._pause_deadlines(False)

    def _call_trainer(self) -> socket.socket:
        with contextlib.ExitStack() as unless_connected:
            trainer = unless_connected.enter_context(self._new_socket())
            if not self._secret:
                raise ConnectionRefusedError
            trainer.connect(socket_address(self._secret))
            who = f"env {self.rows[self._place()]}" if self.rows else "an env that is starting"
            control.send(trainer, {"secret": self._secret, "who": who})
            unless_connected.pop_all()
        self._trainer, written, self._written = trainer, self._written, []
        # After a flood the debugger's own first lines were dropped too.
        self._tell("".join(part for _, _, parts in written for part in parts) + "(Pdb) " * (self._allowance < 0))
        return trainer

    def _new_socket(self) -> socket.socket:
        if self._socket_supply is None:
            return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        control.send(self._socket_supply, {})
        return socket.socket(fileno=control.receive(self._socket_supply)[1][0])

    def _tell(self, text: str, asks: bool = False) -> None:
        assert self._trainer
        for start in range(0, len(text) or 1, _MESSAGE_CHARACTERS):
            control.send(self._trainer, {"text": text[start : start + _MESSAGE_CHARACTERS], "asks": asks})

    def hang_up(self) -> None:
        if self._trainer:
            self._trainer.close()
            self._trainer = None


class _StandIn:
    def __init__(self, name: str, terminal: Terminal) -> None:
        self._name, self._terminal = name, terminal
        self._real: TextIO = getattr(sys, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Output(_StandIn):
    def write(self, text: str) -> int:
        size = self._real.write(text)
        self._terminal.write(self._name, text)
        return size

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))


class _Input(_StandIn):
    """Empty, except to a debugger: an env that waited for the trainer's input would hang in silence."""

    def readline(self, size: int = -1) -> str:
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
        return self._terminal.read_line() if "pdb" in callers else self._real.readline(size)

    def __iter__(self) -> TextIO:
        return self._real
