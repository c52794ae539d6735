"""Whether a request fits, and on which GPUs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from simd_client.text.units import format_size

# What a first reset is taken to be capable of. LIBERO grows from 157 MB to 836.
_RESET_FACTOR, _RESET_BYTES = 10, 10**9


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
