"""The simd daemon. Programs use `simd_client`; the one thing for them here is `simd.local()`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simd.private import PrivateDaemon, local

__all__ = ["PrivateDaemon", "local"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, because workers import this package and have none of its dependencies.
    if name in __all__:
        import importlib

        return getattr(importlib.import_module("simd.private"), name)
    raise AttributeError(f"module 'simd' has no attribute {name!r}")
