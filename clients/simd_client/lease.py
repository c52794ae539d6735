"""Instances that last as long as one connection does."""

from __future__ import annotations

import contextlib
import threading
import warnings
from typing import Any, Callable

from simd_client.address import socket_name
from simd_client.errors import SimdError, SimdWarning
from simd_client.host import Host
from simd_client.recipe import Recipe


class Lease:
    def __init__(self, host: Host, recipe: Recipe, count: int, owner: str) -> None:
        self.host = host
        self.on_cut: Callable[[], None] = lambda: None
        """Called, on another thread, if heartbeats stop getting through."""
        request = recipe.spawn_request(count)
        self._connection = host.connect()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        try:
            request.update(lease=True, owner=owner, client_socket=socket_name(self._connection.socket.getsockname()))
            answer: dict[str, Any] = self._connection.request("POST", "/v1/instances", request, host.health)
            host.daemon = answer["daemon"]
            self.instance_ids: list[str] = [instance["id"] for instance in answer["instances"]]
            self.descriptions: list[str] = answer["descriptions"]
            for text in answer["warnings"]:
                warnings.warn(text, SimdWarning, stacklevel=2)
        except BaseException:
            self._connection.close()
            raise
        # On a direct connection the kernel vouches for this process, even while it holds the GIL.
        if answer["lease"]["heartbeat"]:
            timeout = answer["lease"]["timeout"]
            threading.Thread(target=self._beat, args=(timeout,), name="simd-lease", daemon=True).start()

    def _beat(self, timeout: float) -> None:
        with contextlib.suppress(OSError):
            self._connection.socket.settimeout(timeout * 0.7)
        while not self._closed.wait(timeout / 5):
            with self._lock:
                try:
                    self._connection.request("PUT", "/v1/lease")
                except SimdError:
                    self._connection.close()
                    break
        if not self._closed.is_set():
            self.on_cut()

    def close(self, wait: float = 0.0) -> None:
        """Ends the instances, and gives them `wait` seconds to be gone."""
        self._closed.set()
        if not self._lock.acquire(timeout=wait / 4):
            with contextlib.suppress(OSError):
                self._connection.socket.shutdown(2)  # Wakes the heartbeat, which then closes it.
            return
        try:
            with contextlib.suppress(SimdError, OSError):
                if wait > 0:
                    self._connection.socket.settimeout(wait * 0.75)
                    self._connection.request("DELETE", "/v1/lease")
        finally:
            self._connection.close()
            self._lock.release()
