"""Why the daemon refuses something. Each kind has its REST status and its `error` code."""

from __future__ import annotations

from typing import Any


class Refusal(Exception):
    status, code = 400, "bad_request"


class Invalid(Refusal):
    status, code = 422, "invalid"


class Forbidden(Refusal):
    status, code = 403, "spawn_failed"


class NotFound(Refusal):
    status, code = 404, "not_found"


class Conflict(Refusal):
    status, code = 409, "conflict"


class NoCapacity(Refusal):
    status, code = 429, "no_capacity"


class ShuttingDown(Refusal):
    status, code = 503, "unavailable"


class SpawnFailed(Refusal):
    status, code = 422, "spawn_failed"

    def __init__(self, message: str, exception: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.exception = exception
        """The `types` and `traceback` of what the env raised, if it did."""
        self.retries = 0
        """How often the daemon would have tried again, had this been a restart."""


class Batched(SpawnFailed):
    """No fault: it is how a client learns that a name is a batch's, and how many envs a process may hold."""

    def __init__(self, message: str, batch_size: int) -> None:
        super().__init__(message)
        self.batch_size = batch_size


class SetupError(Exception):
    """The daemon cannot start as it is told to. The message is for the operator, and needs no traceback."""
