"""What all instances on a daemon share."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from simd.host.cgroups import Cgroups
from simd.host.folders import Folders
from simd.host.sampler import Sampler
from simd.host.templates import Templates
from simd.supervision.events import History
from simd.worker.counters import Counts


@dataclass
class Services:
    folders: Folders
    message_limit: int
    start_slots: asyncio.Semaphore
    cgroups: Cgroups = field(default_factory=Cgroups)
    sampler: Sampler = field(default_factory=Sampler)
    templates: Templates = field(default_factory=Templates)
    history: History = field(default_factory=History)
    host_has_room: asyncio.Event = field(default_factory=asyncio.Event)
    """Clear while the host is short of memory, so that a shed instance does not come straight back."""
    restarts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By env and reason."""
    held_natively: dict[str, list[str]] = field(default_factory=dict)
    """By an env's kind: the files that native code last had open for writing, for a load or a trial of one."""
    replays: Counter[str] = field(default_factory=Counter)
    """By env."""
    past_counts: defaultdict[str, Counts] = field(default_factory=lambda: defaultdict(Counts))
    """By env: the sum over processes that have ended."""
