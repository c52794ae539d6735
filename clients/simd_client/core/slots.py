"""A client's record of one env, which outlives any of its processes, and of one call to it."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from simd_client import errors
from simd_client.daemons.host import Host
from simd_client.placement.lease import Lease
from simd_client.transport.calls import Reply
from simd_client.wire.decoding import Node, Sequence, decode, plan_for
from simd_client.wire.encoding import Buffer
from simd_client.wire.simd_pb2 import Error, Loss

_LOSSES: dict[str, type[errors.InstanceLost]] = {
    "crashed": errors.SimulatorCrashed,
    "timeout": errors.SimulatorTimeout,
    "memory_limit": errors.MemoryLimitExceeded,
    "vram_limit": errors.MemoryLimitExceeded,
    "host_memory": errors.MemoryLimitExceeded,
    "daemon_lost": errors.DaemonLost,
}
# No reset() mends these, so they are not an InstanceLost.
HOPELESS_REASONS = ("failed", "busy")


class Slot:
    def __init__(self, index: int) -> None:
        self.index = index
        self.instance_id: str | None = None
        self.host: Host | None = None
        """None while the env has no instance."""
        self.lease: Lease | None = None
        self.loss: Loss | None = None
        """Why there is no episode, until the next reset."""
        self.adrift = False
        """Whether an interrupt may have lost a result, and with it an episode's end. Until the next reset."""
        self.written: dict[str, tuple[bytes, bytes]] = {}
        """The attributes that were set, by path, encoded for the next process."""
        self.must_rewrite = False
        self.observed: tuple[bytes, Buffer] | None = None
        """The layout and data of the latest step's or reset's result."""
        self._seed: int | None = None
        self._reseeds = 0

    def seed_for_reset(self, seed: Any) -> Any:
        """After a loss, a seed that repeats no episode, yet follows from the one that the user gave."""
        if seed is not None:
            usable = isinstance(seed, numbers.Integral) and int(seed) >= 0
            self._seed, self._reseeds = int(seed) if usable else None, 0
        elif self.loss is not None:
            self._reseeds += 1
            sequence = np.random.SeedSequence(self._seed, spawn_key=(self._reseeds,))
            return int(sequence.generate_state(1)[0] >> 1)
        return seed

    def observation(self, copy: bool = True) -> Any:
        """The latest observation."""
        assert self.observed
        layout, data = self.observed
        node = result_nodes(layout)[0]
        return node.read(data) if copy else node.peek(data)


class Ticket:
    __slots__ = (
        "argument",
        "attempts",
        "data",
        "done",
        "error",
        "layout",
        "op",
        "reply",
        "reset",
        "slot",
        "survived",
    )

    def __init__(self, slot: Slot, op: int, layout: bytes = b"", data: bytes = b"", argument: Any = None) -> None:
        self.slot, self.op, self.layout, self.data = slot, op, layout, data
        self.argument = argument
        """For RESET its keywords, which are encoded when it is sent. For SET its path."""
        self.done = False
        self.attempts = 0
        self.reply: Reply | None = None
        self.reset: Reply | None = None
        """The second reply to STEP_AND_RESET."""
        self.error: Exception | None = None
        self.survived: Loss | None = None
        """A loss that did not stop this call."""


def result_nodes(layout: bytes) -> list[Node]:
    """How to read each member of a step's or a reset's result."""
    root = plan_for(layout).root
    assert isinstance(root, Sequence)
    return root.items


def loss_note(loss: Loss) -> dict[str, Any]:
    """What goes in info["simd"]."""
    return {"reason": loss.reason, "message": loss.message}


def error_for(failure: Error | Loss, instance_id: str | None) -> errors.SimdError:
    if isinstance(failure, Error):
        name = failure.types[0].rpartition(".")[2]
        message = f"{name} in instance {instance_id}: {failure.message}"
        if failure.traceback:
            message += f"\n\nIn the worker:\n{failure.traceback}"
        args = decode(failure.args.layout, failure.args.data) or ()
        return errors.from_exception(errors.RemoteError, failure.types, message, failure.traceback, args)
    message = failure.message + (f"\nLast log lines:\n{failure.log_tail}" if failure.log_tail else "")
    if failure.reason in HOPELESS_REASONS:
        return errors.SpawnFailed(message)
    error = _LOSSES.get(failure.reason, errors.InstanceLost)(message)
    error.instance_id, error.reason, error.log_tail = instance_id, failure.reason, failure.log_tail
    error.signal = failure.signal or None
    error.code = failure.code if failure.HasField("code") else None
    error.ram_bytes = failure.ram_bytes if failure.HasField("ram_bytes") else None
    return error
