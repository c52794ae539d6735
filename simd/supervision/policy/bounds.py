"""When a process is killed or replaced for its size, and how far a request may change the limits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from simd.config.models import Limits
from simd_client.text.units import format_size
from simd_client.wire.reasons import Reason

_RESERVATIONS = ("memory", "vram")
# Generous bounds on what a first look at an instance takes.
_PREVIEW_BYTES, _PREVIEW_SECONDS = 400 * 10**6, 10.0


def breach(limits: Limits, ram: int | None, vram: int | None) -> tuple[Reason, str] | None:
    """The reason, and the words for it, if a hard limit is passed. An unknown figure passes none."""
    for reason, resource, used, limit in (
        (Reason.MEMORY_LIMIT, "RAM", ram, limits.memory_limit),
        (Reason.VRAM_LIMIT, "VRAM", vram, limits.vram_limit),
    ):
        if used is not None and limit is not None and used > limit:
            return (
                reason,
                f"was killed for using {format_size(used)} of {resource}, over its {reason} of {format_size(limit)}",
            )
    return None


def recycles(limits: Limits) -> bool:
    return limits.recycle_above is not None or limits.recycle_after_episodes is not None


def recycle_cause(limits: Limits, ram: int | None, vram: int | None, episodes: int) -> str | None:
    if limits.recycle_after_episodes is not None and episodes >= limits.recycle_after_episodes:
        return f"after {episodes} episodes"
    for resource, used in (("RAM", ram), ("VRAM", vram)):
        if used is not None and limits.recycle_above is not None and used > limits.recycle_above:
            return f"at {format_size(used)} of {resource}, over recycle_above of {format_size(limits.recycle_above)}"
    return None


def preview_leeway(limits: Limits, ram: int | None, vram: int | None) -> dict[str, bool]:
    """Whether an operator's picture can be drawn with no risk that a limit then ends or replaces the process."""
    uses = ((limits.memory_limit, ram), (limits.recycle_above, ram), (limits.vram_limit, vram))
    return {
        "spare_memory": all(limit is None or limit - (used or 0) >= _PREVIEW_BYTES for limit, used in uses),
        "spare_time": min(limits.step_timeout, limits.reset_timeout) >= _PREVIEW_SECONDS,
    }


class Tenant(NamedTuple):
    ram: int
    reserved: int
    created: float


def choose_victim(tenants: Sequence[Tenant]) -> int:
    """Who goes when the host runs out: the one furthest over its reservation, or if none is, the newest."""
    return max(range(len(tenants)), key=lambda i: (max(tenants[i].ram - tenants[i].reserved, 0), tenants[i].created))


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
