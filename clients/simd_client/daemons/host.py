"""One daemon as a client sees it: its address, its token, and what it says of itself."""

from __future__ import annotations

import contextlib
import os
import secrets
import ssl
import stat
from pathlib import Path
from typing import Any

from simd_client.daemons import challenge, tokens
from simd_client.daemons.address import Address, is_loopback, join_host_port, socket_name
from simd_client.daemons.rest import TIMEOUT_SECONDS, Connection, TlsRequired
from simd_client.errors import DaemonUnavailable, SimdError, Unauthorized
from simd_client.wire import link


class Host:
    """It holds tokens only sealed, so it is safe to pickle."""

    _found_token = claim = ""
    certificate: bytes | None = None
    """That of the latest connection, of which the daemon proved `claim`. None for plain text."""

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
        """A connection that will send the token, since the daemon has proved that it may."""
        nonce = secrets.token_hex(16)
        path = f"/healthz?challenge={nonce}"
        with contextlib.ExitStack() as unproved:
            connection, answer = self._greet(path, timeout, unproved)
            if connection.certificate and answer.get("claim") != challenge.claim_for(connection.certificate):
                connection.close()
                connection, answer = self._greet(path, timeout, unproved, self._checking_tls())
            connection.token = self._proved_token(connection, answer, nonce)
            self.certificate, self.claim = connection.certificate, answer["claim"]
            unproved.pop_all()
        return connection

    def request(self, method: str, path: str, body: Any = None, patient: bool = False) -> Any:
        """A `patient` request waits for as long as the daemon stays responsive."""
        with self.connect() as connection:
            return connection.request(method, path, body, self.health if patient else None)

    def health(self, timeout: float = TIMEOUT_SECONDS) -> dict[str, Any]:
        """Nothing vouches for this answer."""
        with contextlib.ExitStack() as stack:
            return self._greet("/healthz", timeout, stack)[1]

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

    def trusted_certificates(self) -> tuple[bytes | None, str | None]:
        """What the gateway's certificate must come from, and the name on it if that is not the host's."""
        if self.certificate and self.claim == challenge.claim_for(self.certificate):
            return ssl.DER_cert_to_PEM_cert(self.certificate).encode(), challenge.CERTIFICATE_NAME
        path = self.ca_file or ssl.get_default_verify_paths().cafile
        return Path(path).read_bytes() if path else None, None

    def _greet(
        self, path: str, timeout: float, stack: contextlib.ExitStack, tls: ssl.SSLContext | None = None
    ) -> tuple[Connection, dict[str, Any]]:
        tls = tls or (_unchecked_tls() if self.address.tls else None)
        connection = stack.enter_context(Connection(self.address, tls, timeout))
        try:
            answer = connection.request("GET", path)
        except TlsRequired:
            if tls:
                raise
            connection.close()
            return self._greet(path, timeout, stack, _unchecked_tls())
        if not isinstance(answer, dict) or "id" not in answer:
            raise DaemonUnavailable(f"{self.address} is not a simd daemon")
        return connection, answer

    def _checking_tls(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise SimdError(f"cannot read the CA file {self.ca_file}: {error}") from None

    def _proved_token(self, connection: Connection, answer: dict[str, Any], nonce: str) -> str:
        """Anyone can bind the port while the daemon is down, or stand in the way and pass the challenge on."""
        if answer.get("link") != link.VERSION:
            raise DaemonUnavailable(other_release(f"the daemon at {self.address}"))
        given, claim, peer = self._given(), str(answer.get("claim")), connection.socket.getpeername()
        token = given or _read_token(answer.get("token_file"))
        is_proved = token and claim.isascii() and tokens.matches(answer.get("proof"), tokens.proof(token, claim, nonce))
        # Without the daemon's own certificate a relay looks like a tunnel, for which the user gives the token.
        is_pinned = connection.certificate and claim == challenge.claim_for(connection.certificate)
        is_relayed = not (is_pinned or claim.split()[-2:] == socket_name(peer).split())
        if not given and (is_relayed or not is_proved):
            raise Unauthorized(
                f"the daemon at {self.address} needs a token, and this user has none that it could prove its own. "
                "Run `simd token` on its host, then set SIMD_TOKEN or pass token=."
            )
        if not (token and is_proved):
            raise Unauthorized(
                f"the token is wrong, or the server at {self.address} is not its daemon, so it was not sent. "
                "Run `simd token` on the daemon's host to get it."
            )
        if not (connection.certificate or challenge.allows_plain_text(claim, is_loopback(peer[0]))):
            raise Unauthorized(
                f"the token was not sent: the connection to {self.address} is in plain text, to which its daemon has "
                "not agreed. If you forward its port beyond loopback, start it with --tls, or with --no-tls to agree."
            )
        if not given:
            self._found_token = tokens.seal(token)
        return token


def other_release(who: str) -> str:
    return (
        f"{who} runs another release of simd. Upgrade the older of client and daemon, and restart the daemon if it "
        "was upgraded while it ran."
    )


def _unchecked_tls() -> ssl.SSLContext:
    """For a certificate that the token is to vouch for."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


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
