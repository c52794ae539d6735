"""What a daemon claims about a connection, and proves with the token before a client sends it.

docs/security.md gives the rules. Each kind of claim starts differently, so a proof of one passes for no other.
"""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import socket
import struct
import sys

from simd_client.daemons import tokens
from simd_client.daemons.address import socket_name
from simd_client.daemons.rest import TIMEOUT_SECONDS, Connection
from simd_client.wire import control

CERTIFICATE_NAME = "simd"
"""Every certificate that a daemon makes has this name, whatever address leads to it."""

OPERATORS_CERTIFICATE, PLAIN_TEXT, GATEWAY = "tls ", "plain ", "gateway "
_CREDENTIALS = struct.Struct("iII")
_LOOPBACK = re.compile(r"[0-9a-f.:]+ \d+")


def fingerprint(certificate: bytes) -> str:
    """SHA-256 of its DER form, as browsers and openssl show it."""
    return hashlib.sha256(certificate).digest().hex(":").upper()


def claim_for(own_certificate: bytes) -> str:
    return f"certificate {fingerprint(own_certificate)}"


def allows_plain_text(claim: str, on_loopback: bool) -> bool:
    return claim.startswith(PLAIN_TEXT) or (on_loopback and bool(_LOOPBACK.fullmatch(claim)))


def is_own(connection: Connection) -> bool:
    """Whether the daemon is this user's own, on this host. Only such a one is trusted without being told to.

    The kernel names the user behind its Unix socket, and the daemon there says that it holds this very connection.
    So a server that shares the token gains nothing by repeating that daemon's status, or by relaying to it.
    """
    if sys.platform != "linux":
        return False
    daemon = connection.request("GET", "/v1/status")["daemon"]
    try:
        ends = socket_name(connection.socket.getsockname()), socket_name(connection.socket.getpeername())
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
            sock.settimeout(TIMEOUT_SECONDS)
            with control.short_path(daemon["socket"]) as address:
                sock.connect(address)
            _, user, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
            if user != os.geteuid():
                return False
            nonce = secrets.token_hex(16)
            control.send(sock, {"nonce": nonce, "connection": ends})
            proof = control.receive(sock, trusted=False)[0].get("proof")
    except (OSError, ValueError):
        return False
    return tokens.matches(proof, tokens.proof(connection.token or "", daemon["id"], nonce, *ends))
