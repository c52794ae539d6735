"""A call to any number of envs, its requests to workers, and how failures become errors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from simd_client import errors
from simd_client.core.env_state import EnvState
from simd_client.wire import ops
from simd_client.wire.columns import Block, select
from simd_client.wire.decoding import Malformed, decode
from simd_client.wire.reasons import Reason
from simd_client.wire.simd_pb2 import Error, Loss


class Call:
    """Collects each row's results, or its error."""

    arrivals: list[int] | None = None
    """If this is a list, each row joins it as soon as it has all its results."""
    invented: tuple[int, ...] = ()
    """The rows whose result stands in for a failure."""
    unanswered = 0
    """Requests, counted once for each worker."""
    timeout = 0.0
    """It can only shorten an instance's own deadline; 0 leaves that as it is."""
    flags = 0
    preamble = b""
    """Blocks that go ahead of its own, and get no results."""

    def __init__(self, op: int, interrupts: int = 0) -> None:
        self.op = op
        """What the caller asked for. Recovery may send a reset in a step's place."""
        self.interrupts = interrupts
        """The session's count, when it was sent."""
        self.results: list[Block] = []
        self.errors: dict[int, Exception] = {}

    def raised(self, env: EnvState, serialized: bytes) -> None:
        self.fail(env, remote_error(serialized, env))

    def lost(self, env: EnvState, loss: Loss) -> None:
        self.fail(env, loss_error(loss, env.instance_id, env.problem.crash_report), loss)

    def fail(self, env: EnvState, error: Exception, loss: Loss | None = None) -> None:
        self.errors[env.index] = error
        self.stand_in(env, loss)
        self.arrive([env.index])

    def stand_in(self, env: EnvState, loss: Loss | None) -> None:
        """Gives the row a result that completes the others' batch: a truncation, if its episode is lost."""
        if self.op in ops.OBSERVING and env.observed and not any(env.index in block.rows for block in self.results):
            result = (env.observation(), 0.0, False, bool(loss), {"simd": loss_note(loss)} if loss else {})
            self.results.append(Block.of(ops.ENDED if loss else ops.STEPPED, env.index, result, True, env.permission))
            self.invented += (env.index,)

    def arrive(self, rows: Iterable[int]) -> None:
        if self.arrivals is not None:
            self.arrivals += rows

    def raise_first_error(self, results: Any = None) -> None:
        """Raises what went wrong, if anything did, with everything that went right attached."""
        if self.errors:
            error = self.errors[min(self.errors)]
            if isinstance(error, errors.SimdError):
                error.results, error.indices = results, sorted(self.errors)
            raise error


class Request:
    """A call, or what is left of one. It stands in the queue of each worker that has rows in it."""

    header: bytes
    parts: dict[Any, bytes]
    """By worker, its rows, to go behind the header."""
    attempts = 0
    deaths: tuple[int, ...] = ()
    """Holds a row once for each process that died while it ran that env's part."""
    _by_row: dict[int, Block] | None = None

    def __init__(self, call: Call, blocks: list[Block]) -> None:
        self.call, self.blocks = call, blocks

    def with_blocks(self, blocks: list[Block]) -> Request:
        request = Request(self.call, blocks)
        request.attempts, request.deaths = self.attempts, self.deaths
        return request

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
        own = self.among(rows)
        return self.with_blocks(select(dict.fromkeys(map(self.block_for, own)), set(own)))


def loss_note(loss: Loss) -> dict[str, str]:
    """What goes in info["simd"]."""
    return {"reason": loss.reason, "message": loss.message}


def remote_error(serialized: bytes, env: EnvState) -> errors.RemoteError:
    failure = Error.FromString(serialized)
    name = failure.types[0].rpartition(".")[2]
    message = f"{name} in instance {env.instance_id}: {failure.message}"
    if failure.traceback:
        message += f"\n\nIn the worker:\n{failure.traceback}"
    try:
        args = decode(failure.args.layout, failure.args.data, env.permission) or ()
    except Malformed:  # Its class cannot be loaded here.
        args = ()
    return errors.from_exception(errors.RemoteError, failure.types, message, failure.traceback, args)


def loss_error(loss: Loss, instance_id: str | None, journal: bytes | None = None) -> errors.SimdError:
    tail = f"\nLast log lines:\n{loss.log_tail}" if loss.log_tail else ""
    error = Reason(loss.reason).consequences.error(loss.message + tail)
    if isinstance(error, errors.InstanceLost):
        error.instance_id, error.reason, error.log_tail = loss.running or instance_id, loss.reason, loss.log_tail
        error.signal, error.journal, error.kills_all = loss.signal or None, journal, loss.kills_all
        error.code = loss.code if loss.HasField("code") else None
        error.ram_bytes = loss.ram_bytes if loss.HasField("ram_bytes") else None
    return error
