"""Built-in values as bytes. A state's form changes from reset to reset, which suits the wire's layouts badly.

The format is pickle's, with no class or function in it. Reading refuses any, so it runs no code.
"""

from __future__ import annotations

import io
import pickle
from typing import Any, NoReturn

_PADDING = 256  # So that few layouts serve.


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"an env's state is plain data, and cannot name {module}.{name}")


def dump(value: Any) -> bytes:
    raw = pickle.dumps(value, 4)
    return raw + bytes(-len(raw) % _PADDING)


def load(raw: bytes) -> Any:
    return _DataOnly(io.BytesIO(raw)).load()
