"""The dialect of simd's own client, which sends the link's messages as they are, and what both dialects share."""

import struct
from collections.abc import Iterable

import grpc

from simd_client.transport import Reply
from simd_client.transport.local import LocalTransport
from simd_client.wire.columns import MOST_PARCELS, REQUEST, Parcel, number_of, pack_parcels, unpack_parcels
from simd_client.wire.decoding import Malformed

# Copying holds the GIL, so larger messages would stall the REST API. They are no faster either.
MESSAGE_BYTES = 2_000_000


class StreamFault(Exception):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class Parcels:
    def __init__(self, transport: LocalTransport) -> None:
        self._transport = transport
        self._owed: set[str] = set()
        self._held: list[Parcel] = []
        self._eager = self._has_frames = False

    @property
    def unanswered(self) -> int:
        return len(self._owed)

    def submit(self, message: bytes) -> None:
        try:
            parcels, self._eager = unpack_parcels(message)
        except Malformed as error:
            raise StreamFault(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None
        if len(self._owed) + len(parcels) > MOST_PARCELS:
            raise StreamFault(grpc.StatusCode.RESOURCE_EXHAUSTED, f"more than {MOST_PARCELS} requests are unanswered")
        for worker, generation, rows, request, _ in parcels:
            if (
                worker in self._owed
                or len(request) <= REQUEST.size
                or not (number_of(request) and 0 < len(rows) <= 4 * 4096)
            ):
                raise StreamFault(grpc.StatusCode.INVALID_ARGUMENT, "a worker takes one whole request at a time")
            self._owed.add(worker)
            self._transport.submit(worker, generation, struct.unpack_from(f"<{len(rows) // 4}I", rows), request)
        self._transport.flush(self._eager or self._has_frames)
        self._has_frames = False

    def answer(self, replies: list[Reply]) -> Iterable[bytes]:
        """The messages that are due. Each is packed only as it goes, so that frames keep to the same warm pages."""
        messages = []
        for worker, generation, head, bulk, loss in replies:
            self._owed.discard(worker)
            self._held.append((worker, generation, b"" if loss is None else loss.SerializeToString(), head, bulk))
            if bulk:  # Frames are worth sending as they come, and so is whatever follows them.
                self._has_frames = True
                self._transport.flush(eager=True)
                if sum(len(parcel[4]) for parcel in self._held) >= MESSAGE_BYTES // 4:
                    messages.append(self._release())
        # A loss starts the client's recovery, which need not wait for slower workers.
        if self._held and (self._eager or not self._owed or any(parcel[2] for parcel in self._held)):
            messages.append(self._release())
        return map(pack_parcels, messages)

    def _release(self) -> list[Parcel]:
        held, self._held = self._held, []
        return held
