"""Instances that last as long as one connection does."""

from __future__ import annotations

import contextlib
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Callable

from simd_client.daemons.address import socket_name
from simd_client.daemons.host import Host
from simd_client.daemons.rest import Connection
from simd_client.errors import SimdError, SimdWarning, from_exception
from simd_client.recipe import Recipe


class Lease:
    def __init__(self, host: Host, recipe: Recipe, count: int, owner: str) -> None:
        self.host, self.count = host, count
        self.instance_ids: list[str] = []
        """Those that are still in use."""
        self.descriptions: list[str] = []
        self.reserved_ram = self.reserved_vram = 0
        """What the daemon set aside for each instance."""
        self.on_cut: Callable[[], None] = lambda: None
        """Called, on another thread, if heartbeats stop getting through."""
        self._request = {**recipe.spawn_request(count), "lease": True, "owner": owner}
        self._connection: Connection | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def open(self) -> Lease:
        """Returns once the instances are ready. Another thread can cancel it with `close`."""
        with self._lock:
            connection = self._connection = self.host.connect()
            try:
                if self._closed.is_set():
                    raise SimdError("the request was cancelled")
                request = {**self._request, "client_socket": socket_name(connection.socket.getsockname())}
                answer = connection.request("POST", "/v1/instances", request, self.host.health)
                self._accept(answer)
            except BaseException:
                connection.close()
                raise
        # On a direct connection the kernel vouches for this process, even while it holds the GIL.
        if answer["lease"]["heartbeat"]:
            arguments = (connection, answer["lease"]["timeout"])
            threading.Thread(target=self._beat, args=arguments, name="simd-lease", daemon=True).start()
        return self

    def _accept(self, answer: dict[str, Any]) -> None:
        instances = answer["instances"]
        self.host.daemon, self.descriptions = answer["daemon"], answer["descriptions"]
        self.instance_ids = [instance["id"] for instance in instances]
        self.reserved_ram, self.reserved_vram = instances[0]["reserved_ram_bytes"], instances[0]["reserved_vram_bytes"]
        for text in answer["warnings"]:
            warnings.warn(text, SimdWarning, stacklevel=2)

    def _beat(self, connection: Connection, timeout: float) -> None:
        with contextlib.suppress(OSError):
            connection.socket.settimeout(timeout * 0.7)
        while not self._closed.wait(timeout / 5):
            with self._lock:
                try:
                    connection.request("PUT", "/v1/lease")
                except SimdError:
                    connection.close()
                    break
        if not self._closed.is_set():
            self.on_cut()

    def close(self, wait: float = 0.0) -> None:
        """Ends the instances, and gives them `wait` seconds to be gone."""
        self._closed.set()
        self.instance_ids, connection = [], self._connection
        if connection is None:
            return
        if not self._lock.acquire(timeout=wait / 4):
            with contextlib.suppress(OSError):
                connection.socket.shutdown(2)  # Wakes the thread that is using it, which then closes it.
            return
        try:
            with contextlib.suppress(SimdError, OSError):
                if wait > 0:
                    connection.socket.settimeout(wait * 0.75)
                    connection.request("DELETE", "/v1/lease")
        finally:
            connection.close()
            self._lock.release()


def open_all(leases: Sequence[Lease], tolerate: tuple[type[SimdError], ...] = ()) -> dict[Lease, SimdError]:
    """Opens them side by side, and returns the errors of the tolerated kinds. Any other closes them all."""
    failures = {}
    with ThreadPoolExecutor(len(leases), "simd-spawn") as pool:
        try:
            attempts = {pool.submit(lease.open): lease for lease in leases}
            for attempt in as_completed(attempts):
                try:
                    attempt.result()
                except tolerate as error:
                    failures[attempts[attempt]] = error
                except SimdError as error:
                    raise _naming(attempts[attempt].host, error) from None
        except BaseException:
            close_all(leases)
            raise
    return failures


def _naming(host: Host, error: SimdError) -> SimdError:
    message = str(error) if str(host.address) in str(error) else f"at {host.address}: {error}"
    raised = getattr(error, "_recipe", None)
    if raised:
        kind, types, _, traceback, args = raised
        return from_exception(kind, types, message, traceback, args)  # type: ignore[no-any-return]
    return type(error)(message)


def close_all(leases: Sequence[Lease], wait: float = 0.0) -> None:
    """Side by side, so that a silent host does not use up the others' time."""
    give_up, threads = time.monotonic() + wait, []
    for lease in leases:
        if wait > 0 and len(leases) > 1:
            with contextlib.suppress(RuntimeError):  # From Python 3.12, none starts in an atexit handler.
                thread = threading.Thread(target=lease.close, args=(wait,), name="simd-close", daemon=True)
                thread.start()
                threads.append(thread)
                continue
        lease.close(max(give_up - time.monotonic(), 0))
    for thread in threads:
        thread.join(max(give_up - time.monotonic(), 0))
