"""Why the daemon refuses something. Each kind has its REST status and its `error` code."""

from typing import Any


class Refusal(Exception):
    status, code = 400, "bad_request"

    def __init__(self, message: str, **details: Any) -> None:
        """`details` are further fields of the API's `Problem`."""
        super().__init__(message)
        self.details = details


class Invalid(Refusal):
    status, code = 422, "invalid"


class Forbidden(Refusal):
    status, code = 403, "spawn_failed"


class NotFound(Refusal):
    status, code = 404, "not_found"


class Conflict(Refusal):
    status, code = 409, "conflict"


class TooLarge(Refusal):
    status, code = 413, "too_large"


class NoCapacity(Refusal):
    status, code = 429, "no_capacity"


class ShuttingDown(Refusal):
    status, code = 503, "unavailable"


class SpawnFailed(Refusal):
    status, code = 422, "spawn_failed"


class Batched(SpawnFailed):
    """No fault: it is how a client learns that a name is a batch's, and how many envs a process may hold."""


class SetupError(Exception):
    """The daemon cannot start as it is told to. The message is for the operator, and needs no traceback."""
