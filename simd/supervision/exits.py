"""How a worker group's process ended, and what its client is told of that, now or when it comes back."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from simd.supervision.spawn_request import InstanceSpec
from simd_client.text import format_size
from simd_client.wire import control
from simd_client.wire.reasons import FOR_GOOD, Reason


@dataclass(frozen=True)
class CloseFault:
    summary: str
    detail: str
    """Only the lease's holder is told this."""
    types: tuple[str, ...] = ()
    """Of the exception, if close() raised one."""


@dataclass(frozen=True)
class Exit:
    reason: Reason
    summary: str
    """Completes a sentence whose subject is the instance."""
    signal: str | None = None
    code: int | None = None
    running: int | None = None
    """The place of the instance whose call the process was in."""
    request: int = 0
    """The number of the last request that counts as begun."""
    ram_bytes: int | None = None
    log_tail: str = ""
    exception: dict[str, Any] | None = None
    close_fault: CloseFault | None = None
    kept_files: Sequence[str] = ()
    """A warning for each earlier file that close() overwrote."""
    time: float = field(default_factory=time.time)

    @property
    def fault(self) -> bool:
        return not self.reason.consequences.orderly


class Client(Protocol):
    owner: str
    rows: dict[str, list[int]]
    """By instance: the client's own indices for the envs of its process."""

    def send(self, message: control.Message, fds: Sequence[int] = ()) -> None: ...


def loss_event(instance_id: str, reason: Reason, message: str, request: int = 0, **details: object) -> control.Message:
    loss = {"reason": reason.value, "message": message, "generation": FOR_GOOD, **details}
    return {"event": "lost", "instance": instance_id, "request": request, "loss": loss}


class Losses:
    """Keeps the latest loss of a process, and the instances' own."""

    def __init__(self, spec: InstanceSpec) -> None:
        self._spec = spec
        self._process: control.Message | None = None
        self._partial_reply: list[int] = []
        self._final: control.Message | None = None

    def add_process(self, ending: Exit, peak: int, generation: int, partial_reply: list[int], is_last: bool) -> None:
        """Takes over `partial_reply`, the memory in which the worker left part of its last reply."""
        ram, advice = "", "" if is_last else " reset() starts a new one."
        if ending.reason in (Reason.CRASHED, Reason.TIMEOUT) and (ending.ram_bytes or peak) and not is_last:
            latest = f"{format_size(ending.ram_bytes)}, " if ending.ram_bytes else ""
            limit = f" of {format_size(size)}" if (size := self._spec.env.memory_limit) else ""
            ram = f" (RAM {latest}peak {format_size(max(peak, ending.ram_bytes or 0))}{limit})"
        control.close_all(self._partial_reply)
        self._process = self._event(ending, ending.reason, generation, ram, advice)
        self._partial_reply = partial_reply

    def add_final(self, ending: Exit, reason: Reason, kills_all: bool) -> None:
        control.close_all(self._partial_reply)
        self._final, self._partial_reply = self._event(ending, reason.consequences.told_as or reason, FOR_GOOD), []
        self._final["loss"]["kills_all"] = kills_all

    def _event(self, ending: Exit, reason: Reason, generation: int, ram: str = "", advice: str = "") -> control.Message:
        spec, running = self._spec, ending.running
        cause = f"{spec.subject(running or 0)} {ending.summary}{ram}."
        details = {name: getattr(ending, name) for name in ("request", "signal", "code", "ram_bytes", "log_tail")}
        details.update(cause=cause, generation=generation, running=None if running is None else spec.ids[running])
        return loss_event(spec.ids[0], reason, cause + advice, **details)

    def tell(self, client: Client, since: int) -> None:
        """`since` is the generation that the client takes to be running, or 0 if it knows none."""
        if self._process and 0 < since <= self._process["loss"]["generation"]:
            partial_reply = []
            with contextlib.suppress(OSError):
                partial_reply = [os.dup(fd) for fd in self._partial_reply]
            client.send(self._process, partial_reply)
        if self._final:
            client.send(self._final)
