"""One HTTP connection to a daemon. It ignores proxy settings, and a forked child never keeps it open."""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import os
import selectors
import socket
import ssl
import time
import weakref
from typing import Any, Callable

from simd_client import errors
from simd_client.daemons.address import Address
from simd_client.daemons.terminal import debuggers

TIMEOUT_SECONDS = 10.0
_TICK_SECONDS = 0.25
_HTTP2_GREETING = "\0\0"  # The start of its first frame's length.


class TlsRequired(errors.DaemonUnavailable):
    """A daemon's answer to plain text."""


_ERRORS: dict[str, type[errors.SimdError]] = {
    "unauthorized": errors.Unauthorized,
    "not_found": errors.NotFound,
    "no_capacity": errors.NoCapacity,
    "too_large": errors.MessageTooLarge,
    "spawn_failed": errors.SpawnFailed,
    "tls_required": TlsRequired,
    "unavailable": errors.DaemonUnavailable,
}

_open: weakref.WeakSet[Connection] = weakref.WeakSet()


class Connection:
    def __init__(self, address: Address, tls: ssl.SSLContext | None, timeout: float = TIMEOUT_SECONDS) -> None:
        self.address = address
        self.token: str | None = None
        self._http = (
            http.client.HTTPSConnection(address.host, address.port, timeout=timeout, context=tls)
            if tls
            else http.client.HTTPConnection(address.host, address.port, timeout=timeout)
        )
        try:
            self._http.connect()
        except ssl.SSLError as error:
            raise errors.DaemonUnavailable(
                f"TLS to {address} failed: {error}. For a private CA, pass ca_file or set SIMD_CA_FILE; "
                "for a daemon without TLS, use http://. If the daemon made its own certificate, something on the "
                "way has presented another."
            ) from None
        except OSError as error:
            raise errors.DaemonUnavailable(
                f"no simd daemon answers at {address} ({error.strerror or error}). "
                "Start one with `simd serve`, or set SIMD_ADDRESS."
            ) from None
        self._http.auto_open = 0  # What was proved, and what is leased, holds for this connection alone.
        self.socket: socket.socket = self._http.sock
        self.certificate = self.socket.getpeercert(True) if isinstance(self.socket, ssl.SSLSocket) else None
        _open.add(self)

    def request(
        self, method: str, path: str, body: Any = None, while_waiting: Callable[[], object] | None = None
    ) -> Any:
        """The answer: parsed if it is JSON, else bytes.

        With `while_waiting` the daemon may take its time, for as long as that check keeps passing.
        """
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        if body is not None:
            headers["Content-Type"] = "application/json"
        try:
            # A daemon that refuses a body may hang up before it has all of it; its answer says why.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                self._http.request(method, path, None if body is None else json.dumps(body).encode(), headers)
            self._http.response_class = functools.partial(self._await_response, while_waiting)  # type: ignore[assignment]
            response = self._http.getresponse()
            content = response.read()
            is_json = response.getheader("Content-Type", "").startswith("application/json")
            answer = json.loads(content) if is_json and content else content
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise errors.DaemonUnavailable(self._explain_silence(error)) from None
        if response.status >= 300:
            raise self._error(response.status, answer)
        return answer

    def _explain_silence(self, error: Exception) -> str:
        if isinstance(error, http.client.BadStatusLine) and str(error).startswith(_HTTP2_GREETING):
            return f"{self.address} is a gRPC port. Give the daemon's REST port, which by default is one lower."
        hint = "" if self.certificate else " If it is behind a proxy with TLS, write https://."
        cause = str(error) if str(error).isprintable() else "what came was not HTTP"
        return f"the daemon at {self.address} did not answer: {cause or type(error).__name__}.{hint}"

    def _await_response(
        self, while_waiting: Callable[[], object] | None, *args: Any, **kwargs: Any
    ) -> http.client.HTTPResponse:
        response = http.client.HTTPResponse(*args, **kwargs)
        try:
            checked_at = time.monotonic()
            while while_waiting and not self._answer_arrives(response, _TICK_SECONDS):
                debuggers.attend()
                if time.monotonic() > checked_at + (self.socket.gettimeout() or TIMEOUT_SECONDS) / 2:
                    while_waiting()
                    checked_at = time.monotonic()
        except BaseException:
            response.close()  # It would keep the socket open, and so the spawn going.
            raise
        return response

    def _answer_arrives(self, response: http.client.HTTPResponse, seconds: float) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            if not selector.select(seconds):
                return False
        timeout = self.socket.gettimeout()
        self.socket.setblocking(False)
        try:
            response.fp.peek(1)
        except ssl.SSLWantReadError:  # What came was TLS's own, such as a session ticket.
            return False
        finally:
            self.socket.settimeout(timeout)
        return True

    def _error(self, status: int, answer: Any) -> errors.SimdError:
        if not isinstance(answer, dict) or "error" not in answer or "detail" not in answer:
            return errors.DaemonUnavailable(f"{self.address} is not a simd daemon (HTTP status {status})")
        raised = answer.get("exception")
        error: errors.SimdError = _ERRORS.get(answer["error"], errors.SimdError)(answer["detail"])
        if "batch_size" in answer:
            error = errors.Batched(answer["detail"])
            error.most = answer["batch_size"]
        if raised:
            error = errors.from_exception(errors.SpawnFailed, raised["types"], answer["detail"], raised["traceback"])
        if isinstance(error, errors.SpawnFailed):
            error._pickled, error._retries = raised and raised.get("pickled"), answer.get("retries", 0)
        return error

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_inherited() -> None:
    for connection in _open:
        # Not close(): another thread may have held one of its locks at the fork.
        fd = connection.socket.detach()
        if fd >= 0:
            os.close(fd)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
