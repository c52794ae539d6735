"""Whether, and when, a process that ended is replaced."""

# Nothing went wrong: these cost no budget and no delay.
PLANNED = frozenset({"recycled", "restarted", "refreshed"})
# The client's run is not touched by these, so it is not told of a loss.
SEAMLESS = frozenset({"recycled", "refreshed"})
# The env gets the chance to close.
ORDERLY = PLANNED | {"killed", "released", "shutdown"}
# Another try would end the same way.
HOPELESS = frozenset({"wrong_gpu"})

HEALTHY_SECONDS = 60.0


def failure_streak(streak: int, served_seconds: float, episodes: int) -> int:
    """The streak after one more failure. A process that did real work first starts a new one."""
    return 1 if episodes > 0 or served_seconds >= HEALTHY_SECONDS else streak + 1


def backoff_seconds(streak: int) -> float:
    return 0.0 if streak <= 1 else min(0.1 * 2.0 ** min(streak - 2, 10), 10.0)
