"""Whether a daemon that has answered before is still there."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from simd_client.daemons.host import Host
from simd_client.errors import SimdError


class Presence(Enum):
    HERE = auto()
    GONE = auto()
    UNREACHABLE = auto()
    """The way to it may be all that is broken."""


class Finding(NamedTuple):
    state: Presence
    cause: str = ""


def presence(host: Host) -> Finding:
    try:
        answer = host.health()
    except SimdError as error:
        # A tunnel that is down refuses too, but the daemon's own port does so only once the daemon has ended.
        refused = isinstance(error.__context__, ConnectionRefusedError) and host.daemon.get("is_direct", True)
        return Finding(Presence.GONE if refused else Presence.UNREACHABLE, str(error))
    if answer["id"] == host.daemon["id"]:
        return Finding(Presence.HERE)
    return Finding(Presence.GONE, f"the daemon at {host.address} has restarted")
