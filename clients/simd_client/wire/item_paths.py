"""An item of a list or a dict as a part of a dotted path: `config.['speed']`."""

from __future__ import annotations

import ast
import contextlib
import operator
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
