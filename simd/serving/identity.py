"""Who this daemon is, and where it listens."""

import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Identity:
    token: str = field(repr=False)
    token_file: Path | None
    """None if the token was given rather than made."""
    socket: Path
    host: str
    tls: bool
    port: int
    grpc_port: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    """New at each start, so that clients can tell a restart."""
    connections: set[tuple[str, str]] = field(default_factory=set)
    """The two ends of each open REST connection, the client's first."""
    started: float = field(default_factory=time.time)
