"""Whether objects cross whole, as pickles. By default none is made and none is loaded.

Whatever encodes or decodes takes the permission as an argument. Only an env that was given as a callable has one.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

RECORD = "pickle"


class Permission(NamedTuple):
    dump: bool = False
    load: bool = False


PLAIN = Permission()


def permission_in(spec: Mapping[str, Any]) -> Permission:
    """A worker's, by what the daemon has told it to build."""
    return Permission(dump=spec["code"]["pickles"], load=True) if spec["factories"] else PLAIN


def dump(value: Any) -> bytes:
    from simd_client.wire import pickling  # A worker's virtualenv may lack cloudpickle.

    return pickling.dump_value(value)


def refuse(pickled: bytes) -> Any:
    raise ValueError("only an env that was given as a callable, on a trusted daemon, takes or gives pickles")


def is_value(value: object) -> bool:
    """Whether a copy serves for it as an attribute. For a simulator's model, say, writes must reach the original."""
    return isinstance(value, (enum.Enum, BaseException)) or hasattr(type(value), "__dataclass_fields__")
