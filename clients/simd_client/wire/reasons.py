"""Why a process or an instance ended, and all that follows from each reason, for the daemon and the client."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from simd_client import errors


class Sequel(Enum):
    """What comes after the process."""

    PROCESS_AT_ONCE = auto()
    """Nothing went wrong, so it costs no delay and none of the restart budget."""
    PROCESS_AFTER_BACKOFF = auto()
    PROCESS_ONCE_THERE_IS_ROOM = auto()
    ANOTHER_INSTANCE = auto()
    """This one is gone, but a client that leased it may lease another."""
    NOTHING = auto()
    """Another try would end the same way."""


class Episode(Enum):
    """What becomes of the client's episode."""

    UNTOUCHED = auto()
    REPLAYABLE = auto()
    LOST = auto()


class Reason(str, Enum):
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    MEMORY_LIMIT = "memory_limit"
    VRAM_LIMIT = "vram_limit"
    HOST_MEMORY = "host_memory"
    START_FAILED = "start_failed"
    RESTARTED = "restarted"
    RECYCLED = "recycled"
    REFRESHED = "refreshed"
    KILLED = "killed"
    RELEASED = "released"
    SHUTDOWN = "shutdown"
    WRONG_GPU = "wrong_gpu"
    NO_ROOM = "no_room"
    # Only clients are told these.
    DAEMON_LOST = "daemon_lost"
    UNKNOWN = "unknown"
    FAILED = "failed"
    BUSY = "busy"

    def __str__(self) -> str:
        return self.value

    @property
    def fate(self) -> Fate:
        return _FATES[self]


class Fate(NamedTuple):
    sequel: Sequel
    episode: Episode
    error: type[errors.SimdError]
    orderly: bool = False
    """The env gets the chance to close."""
    told_as: Reason | None = None
    """The reason that a client is given, if it is another."""

    @property
    def is_final(self) -> bool:
        return self.sequel in (Sequel.ANOTHER_INSTANCE, Sequel.NOTHING)


_LOST, _TOO_BIG = errors.InstanceLost, errors.MemoryLimitExceeded
_FATES = {
    Reason.CRASHED: Fate(Sequel.PROCESS_AFTER_BACKOFF, Episode.REPLAYABLE, errors.SimulatorCrashed),
    Reason.TIMEOUT: Fate(Sequel.PROCESS_AFTER_BACKOFF, Episode.REPLAYABLE, errors.SimulatorTimeout),
    Reason.MEMORY_LIMIT: Fate(Sequel.PROCESS_AFTER_BACKOFF, Episode.REPLAYABLE, _TOO_BIG),
    Reason.VRAM_LIMIT: Fate(Sequel.PROCESS_AFTER_BACKOFF, Episode.REPLAYABLE, _TOO_BIG),
    Reason.HOST_MEMORY: Fate(Sequel.PROCESS_ONCE_THERE_IS_ROOM, Episode.REPLAYABLE, _TOO_BIG),
    Reason.START_FAILED: Fate(Sequel.PROCESS_AFTER_BACKOFF, Episode.REPLAYABLE, _LOST),
    Reason.RESTARTED: Fate(Sequel.PROCESS_AT_ONCE, Episode.REPLAYABLE, _LOST, True),
    Reason.RECYCLED: Fate(Sequel.PROCESS_AT_ONCE, Episode.UNTOUCHED, _LOST, True),
    Reason.REFRESHED: Fate(Sequel.PROCESS_AT_ONCE, Episode.UNTOUCHED, _LOST, True),
    Reason.KILLED: Fate(Sequel.ANOTHER_INSTANCE, Episode.LOST, _LOST, True),
    Reason.RELEASED: Fate(Sequel.ANOTHER_INSTANCE, Episode.LOST, _LOST, True, Reason.KILLED),
    Reason.SHUTDOWN: Fate(Sequel.ANOTHER_INSTANCE, Episode.REPLAYABLE, errors.DaemonLost, True, Reason.DAEMON_LOST),
    Reason.WRONG_GPU: Fate(Sequel.NOTHING, Episode.LOST, errors.SpawnFailed, False, Reason.FAILED),
    Reason.NO_ROOM: Fate(Sequel.NOTHING, Episode.LOST, errors.NoCapacity, True),
    Reason.DAEMON_LOST: Fate(Sequel.ANOTHER_INSTANCE, Episode.REPLAYABLE, errors.DaemonLost),
    Reason.UNKNOWN: Fate(Sequel.ANOTHER_INSTANCE, Episode.REPLAYABLE, _LOST),
    Reason.FAILED: Fate(Sequel.NOTHING, Episode.LOST, errors.SpawnFailed),
    Reason.BUSY: Fate(Sequel.NOTHING, Episode.LOST, errors.SpawnFailed),
}

FOR_GOOD = 2**32 - 1
"""The generation of a loss after which no process comes."""
