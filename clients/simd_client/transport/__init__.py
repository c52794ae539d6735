"""The two ways in which requests reach workers: `local` on the same host, and `grpc` from anywhere.

Each carries one request at a time to a worker, and answers it exactly once. Neither reads what it carries.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Optional, Protocol, Tuple

from simd_client.wire.encoding import Buffer
from simd_client.wire.reasons import FOR_GOOD, Reason
from simd_client.wire.simd_pb2 import Loss

Reply = Tuple[str, int, bytes, Buffer, Optional[Loss]]
"""The worker's id, its generation, the message's head and bulk, and the loss of the process, if it was lost.

With a loss, the head is as much of the reply as the worker left behind. The bulk is a view that lasts until a later
reply has had a bulk, and the request after that is sent.
"""


class Transport(Protocol):
    def submit(self, worker: str, generation: int, rows: Sequence[int], request: bytes) -> None:
        """If the process `generation` has ended, its loss is the answer. A later process is waited for.

        A worker goes by its first instance's id. `rows` are the caller's indices for its envs.
        """

    def flush(self, eager: bool) -> None:
        """Ends a run of `submit`. With `eager`, replies are wanted one by one."""

    def collect(self, seconds: float = ...) -> list[Reply]:
        """Waits for replies, but for less than a second, and for no more than `seconds`."""

    def close(self) -> None: ...


def daemon_lost(cause: str, in_call: bool = False) -> Loss:
    message = f"{cause}. reset() starts a new instance once a daemon answers."
    return Loss(
        reason=Reason.DAEMON_LOST.value, message=message, cause=f"{cause}.", generation=FOR_GOOD, in_call=in_call
    )
