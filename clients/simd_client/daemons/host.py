"""One daemon as a client sees it: its address, its token, and what it says of itself."""

from __future__ import annotations

import os
import secrets
import ssl
import stat
from pathlib import Path
from typing import Any

from simd_client.daemons import tokens
from simd_client.daemons.address import Address, join_host_port, socket_name
from simd_client.daemons.rest import TIMEOUT_SECONDS, Connection
from simd_client.errors import DaemonUnavailable, Unauthorized


class Host:
    """It holds tokens only sealed, so it is safe to pickle."""

    _found_token = ""

    def __init__(
        self,
        address: str,
        token: str | None = None,
        ca_file: str | None = None,
        grpc_address: str | None = None,
    ) -> None:
        self.address = Address.parse(address)
        self.ca_file = ca_file or os.environ.get("SIMD_CA_FILE") or None
        self._grpc_address = grpc_address or os.environ.get("SIMD_GRPC_ADDRESS")
        token = token or _token_from_environ()
        self._given_token = token and tokens.seal(token)
        if not (self.token.isascii() and self.token.isprintable()):
            raise Unauthorized("the token holds characters that no token can; copy it again from `simd token`")
        self.daemon: dict[str, Any] = {}
        """The `daemon` object of a REST answer, once there has been one."""

    @property
    def token(self) -> str:
        """The one that was given, or else the one that the latest connection found."""
        return self._given() or tokens.unseal(self._found_token) or ""

    def _given(self) -> str:
        token = tokens.unseal(self._given_token)
        return _token_from_environ() if token is None else token.strip()

    def connect(self, timeout: float = TIMEOUT_SECONDS) -> Connection:
        connection = Connection(self.address, self.ca_file, timeout)
        try:
            if not self._given():
                self._found_token = tokens.seal(self._find_token(connection))
            connection.token = self.token
        except BaseException:
            connection.close()
            raise
        return connection

    def request(self, method: str, path: str, body: Any = None, patient: bool = False) -> Any:
        """A `patient` request waits for as long as the daemon stays responsive."""
        with self.connect() as connection:
            return connection.request(method, path, body, self.health if patient else None)

    def health(self) -> Any:
        with Connection(self.address, self.ca_file) as connection:
            return connection.request("GET", "/healthz")

    def grpc_targets(self) -> list[str]:
        """Where the gateway may be. A tunnel that moved the REST port has likely moved this one as far."""
        if self._grpc_address:
            return [self._grpc_address]
        own = self.daemon["grpc_port"]
        ports = dict.fromkeys([own + self.address.port - self.daemon["port"], own])
        return [join_host_port(self.address.host, port) for port in ports if 0 < port < 65536]

    def has_own_gateway(self, connection: Connection) -> bool:
        """Whether gRPC goes straight to the daemon that `connection` reaches, and through no `grpc_address`."""
        if not self._grpc_address:
            return True
        port = connection.request("GET", "/v1/status")["daemon"]["grpc_port"]
        return self._grpc_address == join_host_port(self.address.host, port)

    def trusted_certificates(self) -> bytes | None:
        path = self.ca_file or ssl.get_default_verify_paths().cafile
        return Path(path).read_bytes() if path else None

    def _find_token(self, connection: Connection) -> str:
        """Reads the token from the daemon's own file, if the server proves that it holds it too.

        Anyone can bind the port while the daemon is down. The proof covers the address that was dialled,
        so such a server cannot get it from a real daemon elsewhere either.
        """
        nonce = secrets.token_hex(16)
        answer = connection.request("GET", f"/healthz?challenge={nonce}")
        if not isinstance(answer, dict) or "id" not in answer:
            raise DaemonUnavailable(f"{self.address} is not a simd daemon")
        token = _read_token(answer.get("token_file"))
        if token:
            expected = tokens.proof(token, socket_name(connection.socket.getpeername()), nonce)
            if tokens.matches(answer.get("proof"), expected):
                return token
        raise Unauthorized(
            f"the daemon at {self.address} needs a token, and this user has none that it could prove its own. "
            "Run `simd token` on its host, then set SIMD_TOKEN or pass token=."
        )


def _token_from_environ() -> str:
    return os.environ.get("SIMD_TOKEN", "").strip()


def _read_token(path: object) -> str | None:
    """Only from a file as private as a daemon keeps it: an impostor could plant one that all can read."""
    if not isinstance(path, str) or os.path.basename(path) != "token":
        return None
    try:
        status = os.stat(path)
        private = stat.S_ISREG(status.st_mode) and not status.st_mode & stat.S_IRWXO
        return Path(path).read_text().strip() if private and status.st_size < 4096 else None
    except (OSError, ValueError):
        return None
