"""How a worker that has stopped in a debugger finds its trainer: by a secret that came with the spawn."""

from __future__ import annotations

import hashlib


def socket_address(secret: str) -> str:
    """Abstract, so it leaves no file. Any user can list it, so it does not give the secret away."""
    return f"\0simd-debugger-{hashlib.sha256(secret.encode()).hexdigest()[:32]}"
