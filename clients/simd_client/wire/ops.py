"""What a request can ask of an env, and what a row of the reply can be. Plain ints, which are quick to compare."""

from simd_client.wire.simd_pb2 import CALL, GET, RENDER, RESET, SET, STEP, STEP_AND_RESET

__all__ = ["CALL", "GET", "RENDER", "RESET", "SET", "STEP", "STEP_AND_RESET"]

# Ops beyond those of proto/simd.proto.
STEP_OR_RESET = 8  # Resets an env whose episode is over, and steps any other.
RESTORE = 9  # Takes a STATE, and names what of it is "missing", "unread" or "unlike" in the new process.
QUIET_SET = 10  # A SET that is sent with another call, and gets no row of its own.
CLOSE = 11  # Only on the board: the daemon has asked for it.
REPLACE = 12  # A replay has gone wrong in this process, so it is to make way for another. The loss is the answer.

# The status of a row.
STEPPED = 16
ENDED = 17  # A step that ended its episode.
BEGAN = 18  # A reset's result.
VALUE = 19  # Any other result.
RAISED = 20  # A serialized Error.
STATE = 21  # What the env carries into the reset that follows.
NOTICE = 22  # News that is no call's result: a pair of its kind, such as "warning" or "output", and the news.

# A request's flags.
SPIN = 1  # There is a core for each worker, so the worker may watch a moment for the next request.
JOURNALING = 2  # The client can replay.
REPLAYING = 4  # These calls were made, and counted, before.
COMPRESS = 8  # Large rows may be compressed, where that pays.
ALWAYS_COMPRESS = 16
WATCH_SPACES = 32
SHOW_OUTPUT = 64
ALWAYS_STEP = 128  # STEP_AND_RESET steps even an env whose episode is over, as proto/simd.proto has it.
ASK_TO_MOVE = 1 << 16  # No env is to be recycled in mid-episode. A NOTICE says when that would have been done.
CARRYING = 1 << 17  # The client wants a STATE before each reset.
CHECK_TIME = 1 << 18  # Whenever it changes, the worker looks whether a replay would still end within `replay_limit`.

AUTORESETTING = (STEP_AND_RESET, STEP_OR_RESET)
STEPPING = (STEP, *AUTORESETTING)
OBSERVING = (*STEPPING, RESET)
NEED_AN_EPISODE = (*STEPPING, RENDER)

_NAMES = {RESET: "reset", RENDER: "render", GET: "get", SET: "set", CALL: "call", RESTORE: "restore", CLOSE: "close"}


def as_run(op: int, over: bool) -> int:
    """What a worker does first for `op`, in an env whose episode is `over` or not."""
    return RESET if op in AUTORESETTING and over else STEP if op in STEPPING else op


def op_name(op: int) -> str:
    return "step" if op in STEPPING else _NAMES.get(op, "a call")
