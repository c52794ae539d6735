"""What the daemon tells a worker to build and how to serve it. It travels as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict


class ProcessSpec(TypedDict, total=False):
    """Of one process. `simd replay --foreground` has none, and so gives only the options."""

    options: dict[str, Any]
    gl_problem: str | None
    envs: int
    programs: list[int]
    held_natively: Sequence[str]
    message_limit: int
    seal_key: str | None


class WorkerSpec(ProcessSpec):
    # From the env's table: see simd/config/models.py.
    adapter: str
    table_keys: list[str]
    wrapping: dict[str, Any]
    wrappers: list[dict[str, Any]]
    spaces: dict[str, Any]
    path: list[str]
    cwd: str | None
    replay_limit: float
    recycles: bool
    allowed: dict[str, list[str]] | None
    # From the request: see simd/supervision/spawn_request.py.
    kwargs: dict[str, Any]
    packed_kwargs: dict[str, str]
    each: list[dict[str, Any]]
    taken: list[str]
    prefer_rgb_array: bool
    code: dict[str, Any] | None
    factories: list[str | None]
    batch: dict[str, Any] | None
    seeds: list[str]
    rows: list[int]
    settings: str | None
    terminal: str
    # From the instance's past.
    is_rebuilt: bool
    builds: int
    """How many of its instance's came before this one."""
    earlier_files: str
    asks_before_first_reset: bool
