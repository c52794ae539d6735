"""How a request's envs are shared out among processes."""

from typing import Literal


def group_sizes(count: int, envs_per_process: int | Literal["auto"], cores: int) -> list[int]:
    """Largest first. With "auto" there is a process for each core, and their loads are as even as can be."""
    if envs_per_process == "auto":
        processes = min(count, cores)
        return [count // processes + (index < count % processes) for index in range(processes)]
    full, rest = divmod(count, envs_per_process)
    return [envs_per_process] * full + [rest] * bool(rest)
