"""What both transports carry. proto/simd.proto specifies the meaning."""

from __future__ import annotations

from typing import NamedTuple

from simd_client.wire.encoding import Buffer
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
