import time


def wait_until(condition, seconds=30, what=None):
    """Returns the condition's first true value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"waited {seconds} s for {what() if callable(what) else what or condition}"
        time.sleep(min(0.02 + waited / 5, 0.25))  # Asking takes CPU time from what is waited for.
    return value
