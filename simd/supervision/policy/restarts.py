"""Whether, and when, a process that ended is replaced."""

HEALTHY_SECONDS = 60.0


def failure_streak(streak: int, served_seconds: float, progressed: bool) -> int:
    """The streak after one more failure. A process that did real work first starts a new one."""
    return 1 if progressed or served_seconds >= HEALTHY_SECONDS else streak + 1


def backoff_seconds(streak: int) -> float:
    return 0.0 if streak <= 1 else min(0.1 * 2.0 ** min(streak - 2, 10), 10.0)
