"""What a daemon claims about a connection, and proves with the token before a client sends it.

docs/security.md gives the rules. Each kind of claim starts differently, so a proof of one passes for no other.
"""

from __future__ import annotations

import hashlib
import re

CERTIFICATE_NAME = "simd"
"""Every certificate that a daemon makes has this name, whatever address leads to it."""

OPERATORS_CERTIFICATE, PLAIN_TEXT, GATEWAY = "tls ", "plain ", "gateway "
_LOOPBACK = re.compile(r"[0-9a-f.:]+ \d+")


def fingerprint(certificate: bytes) -> str:
    """SHA-256 of its DER form, as browsers and openssl show it."""
    return hashlib.sha256(certificate).digest().hex(":").upper()


def claim_for(own_certificate: bytes) -> str:
    return f"certificate {fingerprint(own_certificate)}"


def allows_plain_text(claim: str, on_loopback: bool) -> bool:
    return claim.startswith(PLAIN_TEXT) or (on_loopback and bool(_LOOPBACK.fullmatch(claim)))
