"""A layout that keeps coming, compiled to one function that checks a value against it and packs its columns."""

from __future__ import annotations

import struct
from typing import Any, Callable

import numpy as np

from simd_client.wire import decoding

Packer = Callable[[Any], "bytes | None"]
"""The data that `encode` would give, or None if the value has another layout."""

_NUMBERS = {"?": bool, "<q": int, "<d": float}
_SCALARS = {"|b1": "?", "<i4": "i", "<i8": "q", "<f4": "f"}


class _Source:
    """Nothing that comes from a value is written into the source: keys and types reach it as constants."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.formats: list[str] = []
        self.columns: list[str] = []
        self.constants: dict[str, Any] = {"error": struct.error}
        self._variables = 0

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def require(self, name: str, kind: type, *otherwise: str) -> None:
        self.lines.append(f"if {' or '.join([f'type({name}) is not {self.constant(kind)}', *otherwise])}: return None")

    def unpack(self, source: str, nodes: list[decoding.Node]) -> bool:
        names = [f"v{self._variables + index}" for index in range(len(nodes))]
        self._variables += len(nodes)
        if names:
            self.lines.append(f"{', '.join(names)}, = {source}")
        return all(self.add(name, node) for name, node in zip(names, nodes))

    def add(self, name: str, node: decoding.Node) -> bool:
        """False if the node fits no column."""
        if isinstance(node, decoding.Dict):
            keys = f"tuple({name}) != {self.constant(tuple(node.items))}" if node.items else name
            self.require(name, dict, keys)
            return self.unpack(f"{name}.values()", list(node.items.values()))
        if isinstance(node, decoding.Sequence):
            self.require(name, node.build, f"len({name}) != {len(node.items)}")
            return self.unpack(name, node.items)
        if isinstance(node, (decoding.Number, decoding.Float64)):
            code = node.format.format if isinstance(node, decoding.Number) else "d"
            self.require(name, _NUMBERS.get(code, np.float64))
            self.formats.append(code[-1])
            self.columns.append(name)
            return True
        if not (isinstance(node, decoding.Array) and node.dtype.kind in "biufc"):
            return False
        if isinstance(node, decoding.Scalar):
            self.require(name, node.dtype.type)
            if node.dtype.str in _SCALARS:  # A scalar's tobytes() goes by way of an array.
                code = _SCALARS[node.dtype.str]
                if code == "f":  # A NaN may change its bits on the way.
                    self.lines.append(f"if ({name} := float({name})) != {name}: return None")
                self.formats.append(code)
                self.columns.append(name)
                return True
        else:
            dtype = self.constant(node.dtype)
            other_dtype = f"({name}.dtype is not {dtype} and {name}.dtype != {dtype})"
            self.require(name, np.ndarray, other_dtype, f"{name}.shape != {self.constant(node.shape)}")
        self.formats.append(f"{node.span.stop - node.span.start}s")
        self.columns.append(f"{name}.tobytes()")
        return True


def compile_packer(layout: bytes) -> Packer | None:
    """None if the layout holds a value that fits no column."""
    source = _Source()
    if not source.add("value", decoding.plan_for(layout).root):
        return None
    pack = source.constant(struct.Struct("<" + "".join(source.formats)).pack)
    # Only an int beyond 64 bits gets past the checks and fails to pack.
    lines = [*source.lines, f"try: return {pack}({', '.join(source.columns)})", "except error: return None"]
    exec("\n ".join(["def packer(value):", *lines]), source.constants)
    return source.constants["packer"]  # type: ignore[no-any-return]
