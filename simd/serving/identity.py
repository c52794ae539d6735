"""Who this daemon is, and where it listens."""

import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path

from simd.serving.tls import Tls
from simd_client.daemons.address import Address


@dataclass
class Identity:
    token: str = field(repr=False)
    token_file: Path | None
    """None if the token was given rather than made."""
    socket: Path
    host: str
    tls: Tls | None
    port: int
    grpc_port: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    """New at each start, so that clients can tell a restart."""
    connections: set[tuple[str, str]] = field(default_factory=set)
    """The two ends of each open REST connection, the client's first."""
    started: float = field(default_factory=time.time)

    @property
    def address(self) -> Address:
        return Address(self.host, self.port, self.tls is not None)
