"""What both transports carry. proto/simd.proto specifies the meaning."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from simd_client.wire.encoding import Buffer
from simd_client.wire.link import Table
from simd_client.wire.simd_pb2 import Error, Loss

# After a loss for one of these reasons, no new process will come.
FINAL_REASONS = frozenset({"killed", "failed", "unknown", "busy", "daemon_lost"})


class Call(NamedTuple):
    instance: str
    number: int
    op: int
    layout: bytes
    data: bytes
    timeout: float = 0.0


class Reply(NamedTuple):
    instance: str
    number: int
    layout: bytes
    data: Buffer
    """If this is a view, it lasts until the instance's next reply of the same sort (observation or other)."""
    failure: Error | Loss | None = None
    more: bool = False


def daemon_lost(cause: str) -> Loss:
    return Loss(reason="daemon_lost", message=f"{cause}. reset() starts a new instance once a daemon answers.")


class Sprint(Protocol):
    """A short cut for one step in every instance, which keeps no record of the calls."""

    def start(self, op: int, layout: bytes, rows: Sequence[bytes]) -> bool:
        """False if it cannot be done, and then nothing is sent."""

    def finish(self) -> Table | None:
        """The replies, if they come soon and all are results of one layout in the middle of an episode."""

    def hand_over(self) -> None:
        """Tells the carrier that the calls it is given next were sent already, and what has come of them."""


class Carrier(Protocol):
    def submit(self, calls: Iterable[Call], eager: bool = False) -> None: ...
    def collect(self) -> list[Reply]: ...
    def sprint(self, instances: list[str]) -> Sprint | None: ...
    def close(self) -> None: ...
