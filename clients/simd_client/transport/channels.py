"""Finds a daemon's gateway, and keeps one gRPC channel to it."""

from __future__ import annotations

import os
import secrets
import socket
from time import monotonic
from typing import Any

import grpc

from simd_client.daemons import challenge, tokens
from simd_client.daemons.address import is_loopback
from simd_client.daemons.host import Host
from simd_client.errors import DaemonUnavailable

SERVICE = "/simd.v1.Gateway/"
_CONNECT_SECONDS = 10.0
_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10000),
    ("grpc.http2.ping_timeout_ms", 10000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_retries", 0),
]

# Channels are never closed: a fork soon after a close can hang either process.
_channels: dict[tuple[object, ...], grpc.Channel] = {}


def _channel(target: str, host: Host) -> grpc.Channel:
    key = (os.getpid(), target, host.certificate, host.ca_file)
    if not (host.certificate or challenge.allows_plain_text(host.claim, _is_on_loopback(target))):
        raise DaemonUnavailable(
            f"the token was not sent to {target}, which is beyond loopback: the daemon at {host.address} has no TLS. "
            "Start it with --tls, or with --no-tls to agree to plain text."
        )
    if key not in _channels:
        if host.certificate:
            roots, name = host.trusted_certificates()
            options = [*_OPTIONS, ("grpc.ssl_target_name_override", name)] if name else _OPTIONS
            _channels[key] = grpc.secure_channel(target, grpc.ssl_channel_credentials(roots), options)
        else:
            _channels[key] = grpc.insecure_channel(target, _OPTIONS)
    return _channels[key]


def _is_on_loopback(target: str) -> bool:
    try:
        return all(is_loopback(found[4][0]) for found in socket.getaddrinfo(target.rpartition(":")[0].strip("[]"), 0))
    except (OSError, UnicodeError):
        return False


def find_gateway(host: Host) -> grpc.Channel:
    """The channel to `host`'s own gateway, which a tunnel may have moved."""
    targets, nonce = host.grpc_targets(), secrets.token_hex(16)
    proof = tokens.proof(host.token, challenge.GATEWAY + host.daemon["id"], nonce)
    give_up, causes = monotonic() + _CONNECT_SECONDS, {}
    # A channel that has failed before needs a moment, so the second round waits for it.
    for patient in (False, True):
        for target in targets:
            channel = _channel(target, host)
            identify: Any = channel.unary_unary(SERVICE + "Identify")
            try:
                seconds = max(give_up - monotonic(), 1.0) / len(targets)
                call = identify.with_call(b"", seconds, [("simd-challenge", nonce)], wait_for_ready=patient)[1]
                if tokens.matches(dict(call.trailing_metadata()).get("simd-proof"), proof):
                    return channel
                causes[target] = "another daemon answers there"
            except grpc.RpcError as error:
                causes.setdefault(target, error.details() or "no answer")
    raise DaemonUnavailable(
        f"the daemon at {host.address} answers, but its gRPC port does not: "
        + "; ".join(f"{target}: {cause}" for target, cause in causes.items())
        + f". Open or forward port {host.daemon['grpc_port']} too, and if its number differs here, "
        "pass grpc_address or set SIMD_GRPC_ADDRESS."
    )
