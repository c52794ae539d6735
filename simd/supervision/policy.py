"""Decisions about states, deadlines, admission and limits, as pure functions of figures that are passed in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, NamedTuple

from simd.config.models import Limits
from simd_client.text import format_size
from simd_client.wire.memory import Board
from simd_client.wire.ops import STEPPING
from simd_client.wire.reasons import Reason

# What a first reset is taken to be capable of. LIBERO grows from 157 MB to 836.
_RESET_FACTOR, _RESET_BYTES = 10, 10**9
_RESERVATIONS = ("memory", "vram")
# Generous bounds on what a first look at an instance takes.
_PREVIEW_BYTES, _PREVIEW_SECONDS = 400 * 10**6, 10.0
HEALTHY_SECONDS = 60.0


class State(str, Enum):
    """queued -> starting -> ready <-> attached -> stopping -> stopped | failed | backoff -> queued

    Every way out passes through `stopping`, so cleanup is written once.
    """

    QUEUED = "queued"
    STARTING = "starting"
    READY = "ready"
    ATTACHED = "attached"
    STOPPING = "stopping"
    BACKOFF = "backoff"
    STOPPED = "stopped"
    FAILED = "failed"


TRANSITIONS = {
    State.QUEUED: {State.STARTING, State.STOPPING},
    State.STARTING: {State.READY, State.STOPPING},
    State.READY: {State.ATTACHED, State.STOPPING},
    State.ATTACHED: {State.READY, State.STOPPING},
    State.STOPPING: {State.STOPPED, State.FAILED, State.BACKOFF},
    State.BACKOFF: {State.QUEUED},
}
SERVING = frozenset({State.READY, State.ATTACHED})
ENDED = frozenset({State.STOPPED, State.FAILED})


def failure_streak(streak: int, served_seconds: float, progressed: bool) -> int:
    """The streak after one more failure. A process that did real work first starts a new one."""
    return 1 if progressed or served_seconds >= HEALTHY_SECONDS else streak + 1


def backoff_seconds(streak: int) -> float:
    return 0.0 if streak <= 1 else min(0.1 * 2.0 ** min(streak - 2, 10), 10.0)


class Overdue(NamedTuple):
    op: int
    setting: str
    seconds: float


class Stopwatch:
    """A call is timed from its start. A request that the worker has not begun is timed from when it was first seen."""

    def __init__(self, stopped_since: Callable[[int], int] = lambda since: 0) -> None:
        """`stopped_since` gives how long the whole job has been stopped since a time."""
        self._stopped_since = stopped_since
        self._waiting, self._seen_at = 0, 0

    def is_slow_to_wake(self, board: Board) -> bool:
        return not board.op and board.answered != board.asked == self._waiting

    def overdue(self, board: Board, now: int, step_timeout: float, reset_timeout: float) -> Overdue | None:
        if board.op:
            op, since, self._waiting = board.op, board.started, 0
        elif board.asked != board.answered:
            if board.asked != self._waiting:
                self._waiting, self._seen_at = board.asked, now
            op, since = board.asked_op, self._seen_at
        else:
            return None
        setting, seconds = ("step_timeout", step_timeout) if op in STEPPING else ("reset_timeout", reset_timeout)
        is_automatic_reset = board.asked_op in STEPPING and op not in STEPPING
        if 0 < board.timeout < seconds and not is_automatic_reset:
            seconds = board.timeout
        return Overdue(op, setting, seconds) if now - since - self._stopped_since(since) > seconds * 1e9 else None


@dataclass(frozen=True)
class Need:
    """Of one process, in bytes."""

    ram: int
    vram: int = 0
    vram_is_allowance: bool = False
    """It stands in for a first frame that has not been measured."""
    covers_reset: bool = False
    """It was measured after a reset, in which an env may build its scene."""

    def could_overfill(self, processes: int, room: int) -> bool:
        """Whether so many might pass `room` once they are reset. For one alone, knowing would change nothing."""
        return processes > 1 and processes * max(self.ram * _RESET_FACTOR, _RESET_BYTES) > room


@dataclass(frozen=True)
class GpuRoom:
    vram: int | None
    """None if the card does not say, which counts as no room."""
    instances: int


@dataclass(frozen=True)
class Room:
    ram: int
    instances: int
    gpus: Mapping[int, GpuRoom]


@dataclass(frozen=True)
class Shortfall:
    resource: str
    text: str


def place(
    need: Need, count: int, room: Room, candidates: Sequence[int], instances: int = 0
) -> list[int | None] | Shortfall:
    """A GPU for each of `count` processes, or None for each if there are no `candidates`."""
    if max(count, instances) > room.instances:
        return Shortfall("instances", f"resources.max_instances leaves room for {max(room.instances, 0)} more")
    if need.ram * count > room.ram:
        return Shortfall("ram", _lacking("RAM", need.ram, count, f"{format_size(max(room.ram, 0))} is free"))
    if not candidates:
        return [None] * count
    free = {index: room.gpus[index].vram or 0 for index in candidates}
    load = {index: room.gpus[index].instances for index in candidates}
    chosen: list[int | None] = []
    for _ in range(count):
        # Envs that have taken no VRAM yet would all pile onto whichever card is a few bytes ahead.
        best = max(candidates, key=lambda i: (free[i], -load[i]) if need.vram else (-load[i], free[i]))
        if need.vram > max(free[best], 0):
            rooms = ", ".join(_free_on(index, room.gpus[index].vram) for index in candidates)
            return Shortfall("vram", _lacking("VRAM", need.vram, count, f"free: {rooms}"))
        free[best] -= need.vram
        load[best] += 1
        chosen.append(best)
    return chosen


def _free_on(index: int, vram: int | None) -> str:
    if vram is None:
        return f"unknown on GPU {index}, which does not tell its size (set resources.vram)"
    return f"{format_size(max(vram, 0))} on GPU {index}"


def _lacking(resource: str, each: int, count: int, free: str) -> str:
    total = format_size(each * count) + (f" ({count} x {format_size(each)})" if count > 1 else "")
    return f"it needs {total} of {resource}, and {free}"


def group_sizes(count: int, envs_per_process: int | Literal["auto"], cores: int) -> list[int]:
    """Largest first. With "auto" there is a process for each core, and their loads are as even as can be."""
    if envs_per_process == "auto":
        processes = min(count, cores)
        return [count // processes + (index < count % processes) for index in range(processes)]
    full, rest = divmod(count, envs_per_process)
    return [envs_per_process] * full + [rest] * bool(rest)


def breach(limits: Limits, ram: int | None, vram: int | None) -> tuple[Reason, str] | None:
    """The reason, and the words for it, if a hard limit is passed. An unknown figure passes none."""
    for reason, resource, used, limit in (
        (Reason.MEMORY_LIMIT, "RAM", ram, limits.memory_limit),
        (Reason.VRAM_LIMIT, "VRAM", vram, limits.vram_limit),
    ):
        if used is not None and limit is not None and used > limit:
            over = f"over its {reason} of {format_size(limit)}"
            return reason, f"was killed for using {format_size(used)} of {resource}, {over}"
    return None


def recycle_cause(limits: Limits, ram: int | None, vram: int | None, episodes: int) -> str | None:
    if limits.recycle_after_episodes is not None and episodes >= limits.recycle_after_episodes:
        return f"after {episodes} episodes"
    for resource, used in (("RAM", ram), ("VRAM", vram)):
        if used is not None and limits.recycle_above is not None and used > limits.recycle_above:
            return f"at {format_size(used)} of {resource}, over recycle_above of {format_size(limits.recycle_above)}"
    return None


def preview_margins(limits: Limits, ram: int | None, vram: int | None) -> dict[str, bool]:
    """Whether an operator's picture can be drawn with no risk that a limit then ends or replaces the process."""
    uses = ((limits.memory_limit, ram), (limits.recycle_above, ram), (limits.vram_limit, vram))
    return {
        "spare_memory": all(limit is None or limit - (used or 0) >= _PREVIEW_BYTES for limit, used in uses),
        "spare_time": min(limits.step_timeout, limits.reset_timeout) >= _PREVIEW_SECONDS,
    }


def eviction_rank(ram: int, reserved: int, created: float) -> tuple[int, float]:
    """The highest goes when the host runs out: the one furthest over its reservation, or if none is, the newest."""
    return max(ram - reserved, 0), created


def tighten(configured: Limits, asked: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The part of `asked` that takes effect, and a warning for each of the rest."""
    granted, warnings = {}, []
    for name, value in asked.items():
        standing = getattr(configured, name) if name in configured.model_fields_set else None
        if standing is None or value == standing:
            allowed = True
        elif name == "gpu":
            allowed = standing == "auto" or (standing == "any" and value not in ("auto", "none"))
        else:
            allowed = value > standing if name in _RESERVATIONS else value < standing
        if allowed:
            granted[name] = value
        else:
            warnings.append(f"{name}={value} would loosen the operator's limit, so {standing} stays in force")
    return granted, warnings
