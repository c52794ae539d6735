"""Whether objects cross whole, as pickles. By default none is made and none is loaded.

The permission is the thread's, and lasts only while it works for an env that was given as a callable.
"""

from __future__ import annotations

import enum
import threading
from typing import Any, NamedTuple

RECORD = "pickle"


class Permission(NamedTuple):
    dump: bool = False
    load: bool = False


class _Current(threading.local):
    permission = Permission()


current = _Current()


class Gate:
    """A reentrant lock. The thread that holds it has its permission."""

    def __init__(self, permission: Permission) -> None:
        self._permission, self._lock = permission, threading.RLock()
        self._outer: list[Permission] = []

    def permit(self, permission: Permission) -> None:
        """For the thread that holds it."""
        self._permission = current.permission = permission
        self._outer[1:] = [permission] * (len(self._outer) - 1)

    def acquire(self, blocking: bool = True) -> bool:
        if not self._lock.acquire(blocking):
            return False
        self._outer.append(current.permission)
        current.permission = self._permission
        return True

    def release(self, *_: object) -> None:
        current.permission = self._outer.pop()
        self._lock.release()

    def _is_owned(self) -> bool:
        return self._lock._is_owned()  # type: ignore[attr-defined, no-any-return]

    __enter__, __exit__ = acquire, release


def dump(value: Any) -> bytes:
    from simd_client.wire import pickling  # A worker's virtualenv may lack cloudpickle.

    return pickling.dump_value(value)


def load(pickled: bytes) -> Any:
    if not current.permission.load:
        raise ValueError("only an env that was given as a callable, on a trusted daemon, takes or gives pickles")
    import pickle

    return pickle.loads(pickled)


def is_value(value: object) -> bool:
    """Whether a copy serves for it as an attribute. For a simulator's model, say, writes must reach the original."""
    return isinstance(value, (enum.Enum, BaseException)) or hasattr(type(value), "__dataclass_fields__")
