"""The simd daemon. Programs use `simd_client`; the one thing for them here is `simd.local()`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import os
    from collections.abc import Mapping

    from simd.private import PrivateDaemon


def local(config: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> PrivateDaemon:
    """Starts a daemon on free loopback ports. It ends with the `with` block, or else with this program.

    `config` is a config file's path, or the same content as a dict.
    """
    from simd.private import PrivateDaemon  # Workers import this package, and have none of its dependencies.

    return PrivateDaemon(config)
