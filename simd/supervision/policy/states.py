"""The life of an instance.

    queued -> starting -> ready <-> attached -> stopping -> stopped | failed | backoff -> queued

Every way out passes through `stopping`, so cleanup is written once.
"""

from enum import Enum


class State(str, Enum):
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


HEALTHY_SECONDS = 60.0


def failure_streak(streak: int, served_seconds: float, progressed: bool) -> int:
    """The streak after one more failure. A process that did real work first starts a new one."""
    return 1 if progressed or served_seconds >= HEALTHY_SECONDS else streak + 1


def backoff_seconds(streak: int) -> float:
    return 0.0 if streak <= 1 else min(0.1 * 2.0 ** min(streak - 2, 10), 10.0)
