"""Everything that simd raises."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar


class SimdError(Exception):
    """The base of simd's errors."""

    results: Any = None
    """From a vector step: what it would have returned, so that the other envs' results are not lost."""
    indices: Sequence[int] = ()
    """From a vector env: the envs that failed."""

    def set_message(self, message: str) -> None:
        self.args = (message,)


class DaemonUnavailable(SimdError):
    """No daemon answers at the address."""


class Unauthorized(SimdError):
    """The token is missing or wrong."""


class NotFound(SimdError):
    """No instance has that id."""


class NoCapacity(SimdError):
    """The host has no room for the request."""


class MessageTooLarge(SimdError, ValueError):
    """A value is over the daemon's size limit."""


class _FromException(SimdError):
    """May stand for an exception in a worker, and is then an instance of its nearest builtin type too."""

    remote_type: str | None = None
    remote_traceback: str | None = None
    _recipe: tuple[Any, ...] | None = None

    def __str__(self) -> str:
        return str(self._recipe[2]) if self._recipe else super().__str__()

    def set_message(self, message: str) -> None:
        if self._recipe:  # Its `args` are the env's own.
            self._recipe = (*self._recipe[:2], message, *self._recipe[3:])
        else:
            super().set_message(message)

    def __reduce__(self) -> Any:
        return (from_exception, self._recipe) if self._recipe else super().__reduce__()


class SpawnFailed(_FromException):
    """An instance could not be started, or attached to."""

    _pickled: str | None = None
    """What a callable raised, for a client that may unpickle it."""
    _retries = 0
    """How often the daemon would have tried again, had this been a restart."""


class Batched(SpawnFailed):
    """The env steps many envs at once, and was not asked for as a batch of a size that it may have."""

    most = 0
    """The envs that one process may hold, if the daemon has said."""


class RemoteError(_FromException):
    """The env raised an exception. Its process lives, and the episode goes on."""


class InstanceLost(SimdError):
    """The instance's process is gone, and its episode with it. `reset()` starts a new one."""

    kills_all = False
    """An operator killed all of this program's instances. None starts until its own `reset()`."""
    instance_id: str | None = None
    reason: str | None = None
    signal: str | None = None
    code: int | None = None
    ram_bytes: int | None = None
    log_tail: str = ""
    journal: bytes | None = None
    """Where a replay failed: the episode, for `simd replay`."""


class SimulatorCrashed(InstanceLost):
    """The process ended without being asked to."""


class SimulatorTimeout(InstanceLost):
    """The process missed a deadline, and was killed."""


class MemoryLimitExceeded(InstanceLost):
    """The process was killed for its RAM or VRAM."""


class DaemonLost(InstanceLost, DaemonUnavailable):
    """The daemon stopped, or the connection to it broke."""


class ReplayFailed(SimdError):
    """An env cannot be saved, or what was saved cannot be brought back exactly."""

    difference: str | None = None
    """Where the replay first differed, if that is the cause."""


class SimdWarning(UserWarning):
    """simd carried on, but the run is not quite what was asked for."""


@contextlib.contextmanager
def reporting_env_errors() -> Iterator[None]:
    """For the close() of a class whose subprocesses would only have printed them."""
    try:
        yield
    except RemoteError as error:
        warnings.warn(str(error), SimdWarning, stacklevel=4)


_E = TypeVar("_E", bound=_FromException)
_combined: dict[tuple[type, type], type] = {}


def from_exception(kind: type[_E], types: Sequence[str], message: str, traceback: str, args: Any = ()) -> _E:
    """An error of `kind` that `except` clauses written for the local env also catch.

    Where objects cross whole, `args` is a dict of the exception's class, arguments and attributes.
    """
    error = _of_class(kind, **args) if isinstance(args, dict) else None
    error = error or _of_builtin_type(kind, types, message, args["args"] if isinstance(args, dict) else args)
    error.remote_type = types[0].rpartition(".")[2] if types else None
    error.remote_traceback = traceback
    error._recipe = (kind, list(types), message, traceback, args)
    return error


def _of_class(kind: type[_E], base: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> _E | None:
    try:
        combined = _combine(kind, base)
        error: _E = combined.__new__(combined, *args)
        # Not its own constructor, whose arguments need not be `args`.
        next(parent for parent in base.__mro__ if parent.__module__ == "builtins").__init__(error, *args)
    except (TypeError, AttributeError):  # No class came, or it cannot have this subclass.
        return None
    vars(error).update(attributes)
    return error


def _of_builtin_type(kind: type[_E], types: Sequence[str], message: str, args: tuple[Any, ...]) -> _E:
    for name in types:
        module, _, attribute = name.rpartition(".")
        if module not in ("builtins", "gymnasium.error"):
            continue
        base = getattr(sys.modules.get(module), attribute, None)
        if not (isinstance(base, type) and issubclass(base, Exception)) or base is Exception:
            continue
        try:
            return _combine(kind, base)(*(args or (message,)))  # type: ignore[no-any-return]
        except (TypeError, ValueError):  # This base wants arguments that did not survive the trip.
            continue
    return kind(message)


def _combine(kind: type, base: type) -> Any:
    namespace = {"__module__": "simd_client", "__init__": base.__init__}  # type: ignore[misc]
    return _combined.setdefault((kind, base), type(kind.__name__, (kind, base), namespace))
