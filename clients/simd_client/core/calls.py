"""A call to any number of envs, its requests to workers, and how failures become errors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from simd_client import errors
from simd_client.wire.columns import Block, select
from simd_client.wire.decoding import Malformed, decode
from simd_client.wire.reasons import Reason
from simd_client.wire.simd_pb2 import Error, Loss

if TYPE_CHECKING:
    from simd_client.core.journal import Entry


class Call:
    __slots__ = ("arrivals", "errors", "interrupts", "invented", "observes", "results", "unanswered")

    def __init__(self, observes: bool, arrivals: list[int] | None = None, interrupts: int = 0) -> None:
        self.observes = observes
        """It steps or resets."""
        self.arrivals = arrivals
        """If this is a list, each row joins it as soon as it has all its results."""
        self.interrupts = interrupts
        """Recovery's, when it was sent."""
        self.results: list[Block] = []
        self.errors: dict[int, Exception] = {}
        self.invented: list[int] = []
        """The rows whose result stands in for a failure."""
        self.unanswered = 0
        """Requests."""

    def raise_first_error(self, results: Any = None) -> None:
        """Raises what went wrong, if anything did, with everything that went right attached."""
        if self.errors:
            error = self.errors[min(self.errors)]
            if isinstance(error, errors.SimdError):
                error.results, error.indices = results, sorted(self.errors)
            raise error


class Request:
    """Stands in the queue of each worker that has rows in it."""

    __slots__ = ("_by_row", "attempts", "blocks", "call", "deaths", "entries", "header")

    def __init__(self, call: Call | None, blocks: list[Block], attempts: int = 0, deaths: tuple[int, ...] = ()) -> None:
        self.call, self.blocks, self.attempts = call, blocks, attempts
        self.deaths = deaths
        """Holds a row once for each process that died while it ran that env's part."""
        self.entries: list[Entry] = []
        """Without a call it restores envs, and these are the journals' entries that its blocks stand for."""
        self.header = b""
        self._by_row: dict[int, Block] | None = None

    def _index(self) -> dict[int, Block]:
        if self._by_row is None:
            self._by_row = {row: block for block in self.blocks for row in block.rows}
        return self._by_row

    def block_for(self, row: int) -> Block:
        return self.blocks[0] if len(self.blocks) == 1 else self._index()[row]

    def among(self, rows: Iterable[int]) -> list[int]:
        """Those of `rows` that it has."""
        return list(filter(self._index().__contains__, rows))

    def part(self, rows: Iterable[int]) -> Request:
        """A request of their own, for one worker's rows."""
        if self.call is None:
            return self
        own = self.among(rows)
        blocks = select(dict.fromkeys(map(self.block_for, own)), set(own))
        return Request(self.call, blocks, self.attempts, self.deaths)


def loss_note(loss: Loss) -> dict[str, str]:
    """What goes in info["simd"]."""
    return {"reason": loss.reason, "message": loss.message}


def remote_error(serialized: bytes, instance_id: str | None) -> errors.RemoteError:
    failure = Error.FromString(serialized)
    name = failure.types[0].rpartition(".")[2]
    message = f"{name} in instance {instance_id}: {failure.message}"
    if failure.traceback:
        message += f"\n\nIn the worker:\n{failure.traceback}"
    try:
        args = decode(failure.args.layout, failure.args.data) or ()
    except Malformed:  # Its class cannot be loaded here.
        args = ()
    return errors.from_exception(errors.RemoteError, failure.types, message, failure.traceback, args)


def loss_error(loss: Loss, instance_id: str | None, journal: bytes | None = None) -> errors.SimdError:
    tail = f"\nLast log lines:\n{loss.log_tail}" if loss.log_tail else ""
    error = Reason(loss.reason).fate.error(loss.message + tail)
    if isinstance(error, errors.InstanceLost):
        error.instance_id, error.reason, error.log_tail = loss.running or instance_id, loss.reason, loss.log_tail
        error.signal, error.journal = loss.signal or None, journal
        error.code = loss.code if loss.HasField("code") else None
        error.ram_bytes = loss.ram_bytes if loss.HasField("ram_bytes") else None
    return error
