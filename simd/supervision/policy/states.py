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
