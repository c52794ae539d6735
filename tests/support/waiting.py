import time


def wait_until(condition, seconds=30, what=None):
    """Returns the condition's first true value."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"waited {seconds} s for {what() if callable(what) else what or condition}"
        time.sleep(0.02)
    return value
