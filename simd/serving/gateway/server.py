"""The gRPC service of proto/simd.proto."""

import contextlib
import functools
import threading
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

import grpc

from simd.config.models import Server
from simd.errors import SetupError
from simd.serving.gateway.calls import Calls, DrivenInstance
from simd.serving.gateway.parcels import Parcels, StreamFault
from simd.serving.identity import Identity
from simd.serving.unauthenticated import HANDSHAKE_SECONDS
from simd_client.daemons import challenge, tokens
from simd_client.daemons.address import join_host_port
from simd_client.errors import DaemonUnavailable
from simd_client.transport.local import LocalTransport
from simd_client.wire import simd_pb2 as pb
from simd_client.wire.columns import keep_freed_pages
from simd_client.wire.limits import ENVELOPE_BYTES

MAX_STREAMS = 2048
_KEEPALIVE_SECONDS = 0.7


class _Service:
    def __init__(self, identity: Identity, message_limit: int, live: Container[str]) -> None:
        self._identity, self._message_limit, self._live = identity, message_limit, live
        self._driven: dict[str, DrivenInstance] = {}

    def identify(self, requests: object, context: Any) -> bytes:
        identity, nonce = self._identity, dict(context.invocation_metadata()).get("simd-challenge", "")
        proof = tokens.proof(identity.token, challenge.GATEWAY + identity.id, nonce)
        context.set_trailing_metadata([("simd-proof", proof)])
        return bytes(pb.Identity(daemon_id=identity.id).SerializeToString())

    def drive(self, requests: Iterator[bytes], context: Any, is_links: bool = False) -> Iterator[bytes]:
        identity, metadata = self._identity, dict(context.invocation_metadata())
        if not tokens.matches(metadata.get("authorization"), f"Bearer {identity.token}"):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong; `simd token` prints it")
        try:
            owner = metadata.get("simd-owner", "")[:200]
            transport = LocalTransport(str(identity.socket), identity.id, identity.token, owner)
        except DaemonUnavailable as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        if not context.add_callback(transport.sever):
            transport.sever()
        try:
            dialect = Parcels(transport) if is_links else self._calls(transport, owner)
            yield from _relay(requests, dialect, transport)
        except StreamFault as fault:
            context.abort(fault.code, str(fault))

    def _calls(self, transport: LocalTransport, owner: str) -> Calls:
        for instance in list(self._driven):
            if instance not in self._live:
                self._driven.pop(instance, None)
        return Calls(transport, owner, self._driven, self._message_limit)


def _relay(requests: Iterator[bytes], dialect: Parcels | Calls, transport: LocalTransport) -> Iterator[bytes]:
    """Ends once `requests` has ended and all are answered. Severing `transport` answers them all.

    A thread passes the requests on to workers, while the handler's own passes their replies back. Neither waits for
    the other, so a step costs no hand-over between threads.
    """
    endings: list[StreamFault | None] = []

    def pass_requests() -> None:
        fault = None
        try:
            with contextlib.suppress(grpc.RpcError):
                for message in requests:
                    with transport.lock:
                        if endings:
                            return
                        dialect.submit(message)
                        if transport.has_replies or not dialect.unanswered:
                            transport.wake()
        except StreamFault as raised:
            fault = raised
        finally:
            with transport.lock:
                endings.append(fault)
                transport.wake()

    threading.Thread(target=pass_requests, name="simd-requests", daemon=True).start()
    try:
        spoke_at = monotonic()
        while True:
            replies = transport.collect()
            with transport.lock:
                messages, owed, ended = dialect.answer(replies), dialect.unanswered, bool(endings)
            if ended and endings[0]:
                raise endings[0]
            for message in messages:  # Without the transport's lock.
                yield message
                spoke_at = monotonic()
            if not owed:
                spoke_at = monotonic()
            elif monotonic() - spoke_at > _KEEPALIVE_SECONDS:
                yield b""
                spoke_at = monotonic()
            if ended and not owed:
                return
    finally:
        with transport.lock:
            endings.append(None)
            transport.close()


@contextlib.contextmanager
def serve_gateway(identity: Identity, settings: Server, port: int, live: Container[str]) -> Iterator[None]:
    """Sets `identity.grpc_port` to the port that it got. `live` has the ids of the instances that have not ended."""
    keep_freed_pages(8 * 2**20)
    service = _Service(identity, settings.max_message_size, live)
    # Half of the lease time between pings, and half for the answer, so that both connections lapse together.
    ping_ms = int(settings.lease_timeout * 500)
    methods: dict[str, Any] = {
        # As a stream, so that no thread waits for the message of a caller that has shown no token.
        "Identify": grpc.stream_unary_rpc_method_handler(service.identify),
        "Drive": grpc.stream_stream_rpc_method_handler(service.drive),
        "DriveLinks": grpc.stream_stream_rpc_method_handler(functools.partial(service.drive, is_links=True)),
    }
    server = grpc.server(
        ThreadPoolExecutor(MAX_STREAMS, "simd-stream"),
        [grpc.method_handlers_generic_handler("simd.v1.Gateway", methods)],
        maximum_concurrent_rpcs=MAX_STREAMS,
        options=[
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", settings.max_message_size + ENVELOPE_BYTES),
            ("grpc.keepalive_time_ms", ping_ms),
            ("grpc.keepalive_timeout_ms", ping_ms),
            ("grpc.http2.ping_timeout_ms", ping_ms),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", 500),
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.server_handshake_timeout_ms", int(HANDSHAKE_SECONDS * 1000)),
            ("grpc.max_connection_idle_ms", 30_000),
        ],
    )
    address = join_host_port(identity.host, port)
    try:
        if identity.tls:
            credentials = grpc.ssl_server_credentials([(identity.tls.key, identity.tls.chain)])
            identity.grpc_port = server.add_secure_port(address, credentials)
        else:
            identity.grpc_port = server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"cannot listen for gRPC on {address}; pass another --grpc-port") from None
    server.start()
    try:
        yield
    finally:
        server.stop(0.2).wait(2)
