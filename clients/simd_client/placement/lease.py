"""Instances that last as long as their client holds a connection to the daemon, or takes it up again in time."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Callable

from simd_client.daemons import challenge, trainer
from simd_client.daemons.address import socket_name
from simd_client.daemons.host import Host
from simd_client.daemons.private import tokens_of_own_daemons
from simd_client.daemons.rest import Connection
from simd_client.daemons.survey import naming_host
from simd_client.daemons.terminal import debuggers
from simd_client.errors import DaemonUnavailable, SimdError, SimdWarning, SpawnFailed, from_exception
from simd_client.making.recipe import Recipe
from simd_client.wire import link, objects
from simd_client.wire.decoding import from_base64
from simd_client.wire.encoding import to_base64

_RETRY_SECONDS = 0.2
_GOODBYE_SECONDS = 0.5

# A daemon takes a hang-up on these for a cut, so they must be given up in so many words.
_resumable: weakref.WeakKeyDictionary[Lease, int] = weakref.WeakKeyDictionary()


class Lease:
    def __init__(self, host: Host, recipe: Recipe, rows: Sequence[int], owner: str) -> None:
        self.host, self.rows, self._recipe = host, rows, recipe
        self.takes_pickles = False
        """Its results may hold pickles, and those may be loaded."""
        self.instance_ids: list[str] = []
        """Those that are still in use."""
        self.processes: list[tuple[list[str], int]] = []
        """The ids in each, and its generation."""
        self.descriptions: list[str] = []
        """One for each of `rows`."""
        self.reserved_ram = self.reserved_vram = 0
        """What the daemon set aside for each instance."""
        self.timeout = 0.0
        """How long the daemon keeps the instances for a client that is cut off."""
        self.close_faults: dict[str, list[str]] | None = None
        """The daemon's `warnings` about envs that did not close in order, and the `types` of one's exception."""
        self.kills = False
        """Its end waits for no call that is under way."""
        self.on_cut: Callable[[], None] = lambda: None
        """Called, on another thread, if the lease has lapsed."""
        self._request = {
            **recipe.spawn_request(len(rows), rows),
            "lease": True,
            "owner": owner,
            "trainer": trainer.describe(),
            "link": link.VERSION,
            "terminal": debuggers.invitation(),
        }
        self._seeds = recipe.snapshot.seeds(rows)
        self._has_factories = any(member.factory for member in recipe.members)
        if self._has_factories or host.token in tokens_of_own_daemons:
            recipe.snapshot.settings(True)  # Now, since it may take longer than the daemon waits for a request.
        self._connection: Connection | None = None
        self._path = ""
        """Where another connection can take it up."""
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
                request["program"] = {**self._seeds, **self._program_facts(connection)}
                if "code" in request:
                    request["code"] = {**request["code"], "pickles": self.takes_pickles}
                answer = connection.request("POST", "/v1/instances", request, self.host.health)
                self._accept(answer)
            except BaseException as error:
                connection.close()
                if self.takes_pickles and isinstance(error, SpawnFailed):
                    raise _with_own_class(error) from None
                raise
        # On the daemon's own host the kernel vouches for this process, even while it holds the GIL.
        if answer["lease_id"]:
            _resumable[self] = os.getpid()
            self._path = f"/v1/leases/{answer['lease_id']}"
            threading.Thread(target=self._keep, name="simd-lease", daemon=True).start()
        return self

    def _program_facts(self, connection: Connection) -> dict[str, Any]:
        """What depends on whose daemon this is. Variables and settings can hold secrets, and pickles run any code."""
        recipe, is_programs_own = self._recipe, self.host.token in tokens_of_own_daemons
        is_own = is_programs_own or (self._has_factories and challenge.is_own(connection))
        is_only_host = len(recipe.addresses) == 1 and not recipe.uses_ray
        self.takes_pickles = recipe.is_callable and (
            recipe.trust_daemon or (is_own and is_only_host and self.host.has_own_gateway(connection))
        )
        told: dict[str, Any] = {}
        if "code" in self._request:
            told["variables"] = trainer.variables(None if is_own else recipe.send_variables)
        if self._has_factories or is_programs_own:
            told["settings"] = to_base64(recipe.snapshot.settings(is_own))
        return {**told, **(recipe.snapshot.surroundings() if is_programs_own else {})}

    def _accept(self, answer: dict[str, Any]) -> None:
        instances = answer["instances"]
        self.host.daemon = {**answer["daemon"], "is_direct": not answer["lease"]["heartbeat"]}
        self.descriptions = [answer["descriptions"][index] for index in answer["description_indices"]]
        self.timeout = answer["lease"]["timeout"]
        self.instance_ids, first = [instance["id"] for instance in instances], 0
        while first < len(instances):
            size = instances[first]["envs_in_process"]
            self.processes.append((self.instance_ids[first : first + size], instances[first]["generation"]))
            first += size
        self.reserved_ram, self.reserved_vram = instances[0]["reserved_ram_bytes"], instances[0]["reserved_vram_bytes"]
        for text in answer["warnings"]:
            warnings.warn(text, SimdWarning, stacklevel=2)

    def _keep(self) -> None:
        while not self._closed.wait(self.timeout / 5):
            began = time.monotonic()
            with self._lock, contextlib.suppress(SimdError, OSError):
                assert self._connection
                self._connection.socket.settimeout(self.timeout * 0.4)
                self._connection.request("PUT", "/v1/lease")
                continue
            if not self._resume(give_up=began + self.timeout):
                break
        if not self._closed.is_set():
            self.on_cut()

    def _resume(self, give_up: float) -> bool:
        while time.monotonic() < give_up and not self._closed.is_set():
            with contextlib.ExitStack() as unused:
                try:
                    connection = unused.enter_context(self.host.connect(self.timeout * 0.2))
                    connection.request("PUT", self._path)
                except DaemonUnavailable:
                    self._closed.wait(_RETRY_SECONDS)
                    continue
                except SimdError:
                    return False
                with self._lock:
                    assert self._connection
                    if self._closed.is_set():
                        self._say_goodbye(connection, 0.0)
                        return False
                    # Only now, because the daemon takes a hang-up on a direct connection for the client's end.
                    self._connection.close()
                    self._connection = connection
                unused.pop_all()
                return True
        return False

    def close(self, wait: float = 0.0) -> None:
        """Ends the instances. With `wait` it waits until they are gone, unless the daemon is silent for that long."""
        self._closed.set()
        self.instance_ids, connection = [], self._connection
        resumable = _resumable.pop(self, None) is not None
        if connection is None:
            return
        if not self._lock.acquire(timeout=max(wait / 4, _GOODBYE_SECONDS if resumable else 0.0)):
            with contextlib.suppress(OSError):
                connection.socket.shutdown(2)  # Wakes the thread that is using it.
            return
        connection = self._connection or connection
        try:
            if (wait > 0 or resumable or self.kills) and not self._say_goodbye(connection, wait) and resumable:
                # It was cut since the last heartbeat, and the daemon would keep the instances for our return.
                with contextlib.suppress(SimdError, OSError), self.host.connect(_GOODBYE_SECONDS) as another:
                    another.request("PUT", self._path)
                    self._say_goodbye(another, wait)
        finally:
            connection.close()
            self._lock.release()

    def _say_goodbye(self, connection: Connection, wait: float) -> bool:
        with contextlib.suppress(SimdError, OSError):
            connection.socket.settimeout(wait / 2 or _GOODBYE_SECONDS)
            path, check = f"/v1/lease?wait={wait > 0}&kill={self.kills}", lambda: self.host.health(wait / 2)
            self.close_faults = connection.request("DELETE", path, None, check if wait else None)
            return True
        return False


@atexit.register
def _give_up_leases() -> None:
    for lease, pid in list(_resumable.items()):
        if pid == os.getpid():
            lease.close()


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
                    raise naming_host(attempts[attempt].host.address, error) from None
        except BaseException:
            close_all(leases)
            raise
    return failures


def _with_own_class(error: SpawnFailed) -> SpawnFailed:
    if error._pickled and error._recipe:
        kind, types, message, traceback, _ = error._recipe
        with contextlib.suppress(ValueError):
            arguments = from_base64(error._pickled, objects.Permission(load=True))
            own: SpawnFailed = from_exception(kind, types, message, traceback, arguments)
            own._retries = error._retries
            return own
    return error


def close_all(leases: Sequence[Lease], wait: float = 0.0) -> None:
    """Side by side, so that a silent host does not use up the others' time."""
    threads = []
    for lease in leases:
        if wait > 0 and len(leases) > 1:
            with contextlib.suppress(RuntimeError):  # From Python 3.12, none starts in an atexit handler.
                thread = threading.Thread(target=lease.close, args=(wait,), name="simd-close", daemon=True)
                thread.start()
                threads.append(thread)
                continue
        lease.close(wait)
    for thread in threads:
        thread.join()
