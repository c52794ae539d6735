import gc
import sys

import simd_client

_CLIENT = simd_client.__path__[0]


def interrupted_at(line, work):
    """Runs `work` with Ctrl-C at the client's nth line. Returns True if it came, or else `work`'s result in a list."""
    left = line

    def trace(frame, event, _):
        nonlocal left
        if not frame.f_code.co_filename.startswith(_CLIENT) or frame.f_code.co_name == "__del__":
            return None
        left -= event == "line"
        if left == 0:
            left = -1
            raise KeyboardInterrupt
        return trace

    gc.disable()  # A finaliser of another test's env would take the interrupt, and Python would drop it there.
    sys.settrace(trace)
    try:
        return [work()]
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        gc.enable()
