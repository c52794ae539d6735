"""Whether a daemon is this user's own, on this host. Only such a one is trusted without being told to."""

from __future__ import annotations

import os
import secrets
import socket
import struct
import sys

from simd_client.daemons import tokens
from simd_client.daemons.rest import TIMEOUT_SECONDS, Connection
from simd_client.wire import control

_CREDENTIALS = struct.Struct("iII")


def is_own(connection: Connection) -> bool:
    """The kernel names the user behind its Unix socket, and a proof ties that socket to this daemon."""
    if sys.platform != "linux":
        return False
    daemon = connection.request("GET", "/v1/status")["daemon"]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
            sock.settimeout(TIMEOUT_SECONDS)
            with control.short_path(daemon["socket"]) as address:
                sock.connect(address)
            _, user, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
            if user != os.geteuid():
                return False
            nonce = secrets.token_hex(16)
            control.send(sock, {"nonce": nonce})
            proof = control.receive(sock, trusted=False)[0].get("proof")
    except (OSError, ValueError):
        return False
    return tokens.matches(proof, tokens.proof(connection.token or "", daemon["id"], nonce))
