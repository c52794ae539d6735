"""What a worker group's client is told of the processes that it has lost, now or when it comes back."""

import contextlib
import os
from collections.abc import Sequence
from typing import Protocol

from simd.supervision.launch import Exit
from simd.supervision.spawn_request import InstanceSpec
from simd_client.text.units import format_size
from simd_client.wire import control
from simd_client.wire.reasons import FOR_GOOD, Reason


class Client(Protocol):
    owner: str

    def rows(self, instance_id: str) -> list[int]:
        """Its own indices for the envs of that instance's process."""

    def send(self, message: control.Message, fds: Sequence[int] = ()) -> None: ...


def loss_event(instance_id: str, reason: Reason, message: str, request: int = 0, **details: object) -> control.Message:
    loss = {"reason": reason.value, "message": message, "generation": FOR_GOOD, **details}
    return {"event": "lost", "instance": instance_id, "request": request, "loss": loss}


class Losses:
    """Keeps the latest loss of a process, and the instances' own."""

    def __init__(self, ids: Sequence[str], spec: InstanceSpec) -> None:
        self._ids, self._name_of, self._memory_limit = ids, spec.name_of, spec.env.memory_limit
        self._process: control.Message | None = None
        self._partial_reply: list[int] = []
        self._final: control.Message | None = None

    def subject(self, running: str | None = None) -> str:
        others = f", in one process with {len(self._ids) - 1} more" if len(self._ids) > 1 else ""
        place = self._ids.index(running) if running else 0
        return f"{self._name_of(place)} (instance {self._ids[place]}{others})"

    def add_process(self, ending: Exit, peak: int, generation: int, partial_reply: list[int], is_last: bool) -> None:
        """Takes over `partial_reply`, the memory in which the worker left part of its last reply."""
        ram, advice = "", "" if is_last else " reset() starts a new one."
        if ending.reason in (Reason.CRASHED, Reason.TIMEOUT) and (ending.ram_bytes or peak) and not is_last:
            latest = f"{format_size(ending.ram_bytes)}, " if ending.ram_bytes else ""
            limit = f" of {format_size(self._memory_limit)}" if self._memory_limit else ""
            ram = f" (RAM {latest}peak {format_size(max(peak, ending.ram_bytes or 0))}{limit})"
        control.close_all(self._partial_reply)
        self._process = self._event(ending, ending.reason, generation, ram, advice)
        self._partial_reply = partial_reply

    def add_final(self, ending: Exit, reason: Reason, kills_all: bool) -> None:
        control.close_all(self._partial_reply)
        self._final, self._partial_reply = self._event(ending, reason.consequences.told_as or reason, FOR_GOOD), []
        self._final["loss"]["kills_all"] = kills_all

    def _event(self, ending: Exit, reason: Reason, generation: int, ram: str = "", advice: str = "") -> control.Message:
        cause = f"{self.subject(ending.running)} {ending.summary}{ram}."
        return loss_event(
            self._ids[0],
            reason,
            cause + advice,
            ending.request,
            cause=cause,
            generation=generation,
            running=ending.running,
            signal=ending.signal,
            code=ending.code,
            ram_bytes=ending.ram_bytes,
            log_tail=ending.log_tail,
        )

    def tell(self, client: Client, since: int) -> None:
        """`since` is the generation that the client takes to be running, or 0 if it knows none."""
        if self._process and 0 < since <= self._process["loss"]["generation"]:
            partial_reply = []
            with contextlib.suppress(OSError):
                partial_reply = [os.dup(fd) for fd in self._partial_reply]
            client.send(self._process, partial_reply)
        if self._final:
            client.send(self._final)

    def tell_taken_over(self, client: Client) -> None:
        message = f"{self.subject()} was taken over by a newer connection of the same client."
        client.send(loss_event(self._ids[0], Reason.BUSY, message))
