"""What a worker says of its env once it is built. It comes over REST, so reading it starts no gRPC."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from simd_client.errors import SpawnFailed
from simd_client.wire.decoding import Malformed
from simd_client.wire.packing import unpack


@dataclasses.dataclass
class Description:
    observation_space: Any
    action_space: Any
    metadata: dict[str, Any]
    render_mode: str | None
    spec: dict[str, Any]
    wrappers: list[str]
    attributes: list[str] | None
    """The env's attribute names, or None if it makes them up as they are asked for."""
    code: dict[str, Any] | None = None
    """The versions and files that it runs."""
    has_one_space: bool | None = None
    """Its two spaces are one object."""

    @classmethod
    def shared_by(cls, packed: Sequence[str], env: str) -> Description:
        """The description of instances that are to act as one vector env."""
        names = [field.name for field in dataclasses.fields(cls)]
        try:
            first, *others = [cls(*map(unpack(text).get, names)) for text in dict.fromkeys(packed)]
        except Malformed as error:
            raise SpawnFailed(f"this program cannot represent the spaces of {env}: {error}") from None
        for other in others:
            for name in ("observation_space", "action_space"):
                one, another = getattr(first, name), getattr(other, name)
                if one != another or repr(one) != repr(another):  # Equality overlooks a Dict's key order.
                    raise SpawnFailed(f"instances of {env} differ in their {name}: {one} and {another}")
        if first.has_one_space:
            first.action_space = first.observation_space
        return first
