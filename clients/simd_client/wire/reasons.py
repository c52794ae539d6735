"""Why a process or an instance ended, and all that follows from each reason, for the daemon and the client."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from simd_client import errors


class Restart(Enum):
    """What comes after the process."""

    AT_ONCE = auto()
    """Nothing went wrong, so it costs no delay and none of the restart budget."""
    AFTER_BACKOFF = auto()
    ONCE_THERE_IS_ROOM = auto()
    AS_ANOTHER_INSTANCE = auto()
    """This one is gone, but a client that leased it may lease another."""
    NEVER = auto()
    """Another try would end the same way."""


class EpisodeOutcome(Enum):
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
    def consequences(self) -> Consequences:
        return _CONSEQUENCES[self]


class Consequences(NamedTuple):
    restart: Restart
    episode: EpisodeOutcome
    error: type[errors.SimdError]
    orderly: bool = False
    """The env gets the chance to close."""
    told_as: Reason | None = None
    """The reason that a client is given, if it is another."""

    @property
    def is_final(self) -> bool:
        return self.restart in (Restart.AS_ANOTHER_INSTANCE, Restart.NEVER)


_LOST, _TOO_BIG = errors.InstanceLost, errors.MemoryLimitExceeded
_CONSEQUENCES = {
    Reason.CRASHED: Consequences(Restart.AFTER_BACKOFF, EpisodeOutcome.REPLAYABLE, errors.SimulatorCrashed),
    Reason.TIMEOUT: Consequences(Restart.AFTER_BACKOFF, EpisodeOutcome.REPLAYABLE, errors.SimulatorTimeout),
    Reason.MEMORY_LIMIT: Consequences(Restart.AFTER_BACKOFF, EpisodeOutcome.REPLAYABLE, _TOO_BIG),
    Reason.VRAM_LIMIT: Consequences(Restart.AFTER_BACKOFF, EpisodeOutcome.REPLAYABLE, _TOO_BIG),
    Reason.HOST_MEMORY: Consequences(Restart.ONCE_THERE_IS_ROOM, EpisodeOutcome.REPLAYABLE, _TOO_BIG),
    Reason.START_FAILED: Consequences(Restart.AFTER_BACKOFF, EpisodeOutcome.REPLAYABLE, _LOST),
    Reason.RESTARTED: Consequences(Restart.AT_ONCE, EpisodeOutcome.REPLAYABLE, _LOST, True),
    Reason.RECYCLED: Consequences(Restart.AT_ONCE, EpisodeOutcome.UNTOUCHED, _LOST, True),
    Reason.REFRESHED: Consequences(Restart.AT_ONCE, EpisodeOutcome.UNTOUCHED, _LOST, True),
    Reason.KILLED: Consequences(Restart.AS_ANOTHER_INSTANCE, EpisodeOutcome.LOST, _LOST, True),
    Reason.RELEASED: Consequences(Restart.AS_ANOTHER_INSTANCE, EpisodeOutcome.LOST, _LOST, True, Reason.KILLED),
    Reason.SHUTDOWN: Consequences(
        Restart.AS_ANOTHER_INSTANCE, EpisodeOutcome.REPLAYABLE, errors.DaemonLost, True, Reason.DAEMON_LOST
    ),
    Reason.WRONG_GPU: Consequences(Restart.NEVER, EpisodeOutcome.LOST, errors.SpawnFailed, False, Reason.FAILED),
    Reason.NO_ROOM: Consequences(Restart.NEVER, EpisodeOutcome.LOST, errors.NoCapacity, True),
    Reason.DAEMON_LOST: Consequences(Restart.AS_ANOTHER_INSTANCE, EpisodeOutcome.REPLAYABLE, errors.DaemonLost),
    Reason.UNKNOWN: Consequences(Restart.AS_ANOTHER_INSTANCE, EpisodeOutcome.REPLAYABLE, _LOST),
    Reason.FAILED: Consequences(Restart.NEVER, EpisodeOutcome.LOST, errors.SpawnFailed),
    Reason.BUSY: Consequences(Restart.NEVER, EpisodeOutcome.LOST, errors.SpawnFailed),
}

FOR_GOOD = 2**32 - 1
"""The generation of a loss after which no process comes."""
