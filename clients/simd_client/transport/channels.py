"""Finds a daemon's gateway, and keeps one gRPC channel to it."""

from __future__ import annotations

import os
from time import monotonic
from typing import Any

import grpc

from simd_client.daemons.host import Host
from simd_client.errors import DaemonUnavailable
from simd_client.wire import simd_pb2 as pb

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
_channels: dict[tuple[int, str, bool, str | None], grpc.Channel] = {}


def _channel(target: str, host: Host) -> grpc.Channel:
    key = (os.getpid(), target, host.address.tls, host.ca_file)
    if key not in _channels:
        if host.address.tls:
            credentials = grpc.ssl_channel_credentials(host.trusted_certificates())
            _channels[key] = grpc.secure_channel(target, credentials, _OPTIONS)
        else:
            _channels[key] = grpc.insecure_channel(target, _OPTIONS)
    return _channels[key]


def find_gateway(host: Host) -> grpc.Channel:
    """The channel to `host`'s own gateway, which a tunnel may have moved."""
    targets = host.grpc_targets()
    give_up, causes = monotonic() + _CONNECT_SECONDS, {}
    # A channel that has failed before needs a moment, so the second round waits for it.
    for patient in (False, True):
        for target in targets:
            channel = _channel(target, host)
            identify: Any = channel.unary_unary(SERVICE + "Identify", None, pb.Identity.FromString)
            try:
                seconds = max(give_up - monotonic(), 1.0) / len(targets)
                if identify(b"", timeout=seconds, wait_for_ready=patient).daemon_id == host.daemon["id"]:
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
