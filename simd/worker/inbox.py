"""Requests as they come. Most differ from the one before only in their numbers, and need not be parsed again."""

from __future__ import annotations

import contextlib
from operator import itemgetter
from typing import Any, Callable

import numpy as np

from simd_client.wire import link, ops
from simd_client.wire.columns import NUMBER_BYTES, OP_SHIFT, REQUEST, Block, unpack_request
from simd_client.wire.decoding import Array, Malformed, Scalar, plan_for


class IncomingRequest:
    __slots__ = ("blocks", "flags", "fresh", "number", "steps")

    def __init__(self, message: bytes) -> None:
        self.number, _, word = REQUEST.unpack_from(message)
        self.flags: int = word & ~(0xFF << OP_SHIFT)
        self.blocks = unpack_request(message)
        self.steps: list[tuple[int, Any]] | None = None
        """If set, it stands for the one block's data: each row, with a view of its action."""
        self.fresh: Callable[[Any], Any] = np.ndarray.copy
        """From such a view to the action."""


class Inbox:
    def __init__(self) -> None:
        self._packet = bytearray(link.PACKET_BYTES)
        self._numbers = memoryview(self._packet).cast("Q")
        self._usual: IncomingRequest | None = None
        self._size, self._label = -1, b""

    def receive(self, client: link.Link) -> IncomingRequest | None:
        """None if the daemon only woke the worker. A request lasts until the next."""
        size = client.socket.recv_into(self._packet)
        usual = self._usual
        if size == self._size and self._packet.startswith(self._label, NUMBER_BYTES) and usual:
            usual.number = self._numbers[0]
            return usual
        message = client.open(bytes(self._packet[:size]))[0]
        if not message:
            return None
        request = IncomingRequest(message)
        if len(message) == size and len(request.blocks) == 1 and request.blocks[0].code in ops.STEPPING:
            with contextlib.suppress(Malformed):  # Running it will tell the client.
                self._remember(request, request.blocks[0], size)
        return request

    def _remember(self, request: IncomingRequest, block: Block, size: int) -> None:
        """If its rows are those of one numeric array."""
        action, offset = plan_for(block.layout).check(block.data, len(block.rows)), size - len(block.data)
        if not (isinstance(action, Array) and action.dtype.kind in "biuf" and len(block.data)):
            return
        actions = np.ndarray((len(block.rows), *action.shape), action.dtype, self._packet, offset)
        request.steps = [(row, actions[place, ...]) for place, row in enumerate(block.rows)]
        if isinstance(action, Scalar):
            request.fresh = itemgetter(())
        self._usual, self._size, self._label = request, size, bytes(self._packet[NUMBER_BYTES:offset])
