"""Where a daemon's REST API is."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 7463


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def socket_name(address: Sequence[object]) -> str:
    """One end of a TCP connection, written the same way whichever end, and address family, reports it."""
    return f"{str(address[0]).rpartition('::ffff:')[2]} {address[1]}"


def is_loopback(ip: object) -> bool:
    return ipaddress.ip_address(str(ip).rpartition("::ffff:")[2].partition("%")[0]).is_loopback


def names_ray(address: str) -> bool:
    return address == "ray" or address.startswith("ray://")


class Address(NamedTuple):
    host: str
    port: int
    tls: bool
    """Only TLS will do. Otherwise the daemon says which it speaks."""

    @classmethod
    def parse(cls, text: str) -> Address:
        if names_ray(text):
            raise ValueError(f"{text!r} names a Ray cluster, but this needs a daemon's address, such as host:port")
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            if url.scheme in ("http", "https") and url.hostname and url.path in ("", "/") and not url.username:
                return cls(url.hostname, url.port or DEFAULT_PORT, url.scheme == "https")
        except ValueError:
            pass
        raise ValueError(f"{text!r} is not a daemon's address; write http://host:port or host:port")

    def __str__(self) -> str:
        return f"{'https' if self.tls else 'http'}://{join_host_port(self.host, self.port)}"


def is_unset(address: object) -> bool:
    """Whether neither this argument nor SIMD_ADDRESS names a daemon."""
    return address is None and not os.environ.get("SIMD_ADDRESS", "").strip()


def list_addresses(address: str | Sequence[str] | None) -> tuple[str, ...]:
    """The addresses that an argument names, or else SIMD_ADDRESS, or else the default one."""
    if address is None:
        address = os.environ.get("SIMD_ADDRESS", "").strip() or f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"
    parts = address.split(",") if isinstance(address, str) else address
    if not isinstance(parts, Collection) or not all(isinstance(part, str) for part in parts):
        raise TypeError(f"address takes text such as 'host:port', or a list of such, not {address!r}")
    addresses = tuple(dict.fromkeys(part.strip() for part in parts if part.strip()))
    if not addresses:
        raise ValueError("the list of addresses is empty")
    if len(addresses) > 1 and any(map(names_ray, addresses)):
        raise ValueError("a Ray cluster cannot be one of several addresses")
    return addresses
