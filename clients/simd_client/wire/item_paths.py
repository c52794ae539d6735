"""An item of a list or a dict as a part of a dotted path: `config.['speed']`."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
import types
from typing import Any

import numpy as np


def item_path(path: str, key: Any) -> str:
    text = repr(key.item() if isinstance(key, np.generic) else key)
    if isinstance(key, slice):
        text = ":".join(repr(part and operator.index(part)) for part in (key.start, key.stop, key.step))
    return f"{path}.[{text.replace('%', '%25').replace('.', '%2E')}]"


def key_in(name: str) -> Any:
    """Of a part of a path that `item_path` made."""
    text = name[1:-1].replace("%2E", ".").replace("%25", "%")
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    with contextlib.suppress(ValueError, SyntaxError):
        return slice(*map(ast.literal_eval, text.split(":")))
    raise TypeError(
        f"simd cannot reach an item by the key {text}. Change a copy of the whole attribute, and assign that"
    )


def attributes_of(value: Any) -> dict[str, Any]:
    """Those that it stores, in its `__dict__` or in slots."""
    kind: Any = type(value)
    in_slots = {name: getattr(value, name) for name in _slots_of(kind) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **in_slots}


@functools.lru_cache(maxsize=256)
def _slots_of(kind: Any) -> list[str]:
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for members in slotted for name, one in members.items() if type(one) is types.MemberDescriptorType]
