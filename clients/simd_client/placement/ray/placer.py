"""Places instances where Ray has reserved room for them, on daemons of this env's own."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from simd_client.daemons.host import Host
from simd_client.errors import DaemonUnavailable, NoCapacity, SpawnFailed
from simd_client.making.recipe import Recipe
from simd_client.placement.lease import Lease, open_all
from simd_client.placement.ray.node import DaemonSettings, SimdNode, Started, section
from simd_client.placement.ray.reservation import Reservation, Spot, StillQueued, describe, join
from simd_client.text import format_size, parse_size

DEFAULT_WAIT_SECONDS = 600.0
DEFAULT_MEMORY = 10**9
# Even an idle cluster takes a moment to reserve, and Ray takes a while to believe that a node is gone.
_LEAST_WAIT_SECONDS, _LEAST_RECOVERY_SECONDS = 5.0, 90.0
_START_SECONDS, _STOP_SECONDS, _RETRY_SECONDS = 180.0, 3.0, 1.0


@dataclasses.dataclass(eq=False)
class _Daemon:
    actor: Any
    bundles: list[int]
    address: str = ""
    token: str = dataclasses.field(default="", repr=False)


class _NodeLost(Exception):
    """Worth another try, once Ray has moved the bundles."""


class RayPlacer:
    single_host = False

    def __init__(self, recipe: Recipe, size: int) -> None:
        """`size` is the number of envs, and so of bundles."""
        options = recipe.ray_options
        self._size, self._strategy = size, options.get("ray_strategy", "PACK")
        self._config, self._config_folder = read_config(options.get("ray_config"))
        resources, memory = options.get("ray_resources", {}), recipe.declared("memory")
        self._bundle = bundle_for(recipe.env, self._config, resources, memory)
        self._wait: float = recipe.limits.get("wait", DEFAULT_WAIT_SECONDS)
        self.recipe = dataclasses.replace(recipe, limits={**recipe.limits, "wait": 0})
        recipe.spawn_request(1)  # Keywords that cannot travel are refused now, not after a queue.
        join(recipe.addresses[0])
        self._lifeline = ray.put(None)
        self._reservation: Reservation | None = None
        self._daemons: list[_Daemon] = []
        self._tenants: dict[int, tuple[Lease, str]] = {}
        """The instance that each bundle was last used for."""

    def place(self, rows: Sequence[int], owner: str) -> list[Lease]:
        if not ray.is_initialized():  # Any call would start a new cluster.
            raise SpawnFailed("this program has left the Ray cluster that this env was placed on")
        seconds = max(self._wait, _LEAST_RECOVERY_SECONDS if self._tenants else _LEAST_WAIT_SECONDS)
        give_up = time.monotonic() + seconds
        try:
            while True:
                try:
                    return self._attempt(rows, owner, give_up)
                except StillQueued:
                    raise self._no_room(seconds) from None
                except (ray.exceptions.RayError, _NodeLost) as error:
                    if time.monotonic() >= give_up or not _may_pass(error):
                        raise SpawnFailed(f"Ray could not run a daemon for {self.recipe.env}: {error}") from None
                time.sleep(_RETRY_SECONDS)
        except BaseException:
            if not self._tenants:
                self.close(_STOP_SECONDS)
            raise

    def _attempt(self, rows: Sequence[int], owner: str, give_up: float) -> list[Lease]:
        reservation = self._reservation = self._reservation or Reservation(self._bundle, self._size, self._strategy)
        used = {index for index, (lease, instance_id) in self._tenants.items() if instance_id in lease.instance_ids}
        self._retire([daemon for daemon in self._daemons if used.isdisjoint(daemon.bundles)])
        served = {index for daemon in self._daemons for index in daemon.bundles}
        free = [index for index in range(self._size) if index not in used]
        wanted = set(sorted(free, key=lambda index: index not in served)[: len(rows)])
        if wanted - served:
            spots = reservation.locate([index for index in free if index not in served], give_up)
            self._start_daemons(reservation, spots, wanted)
        return self._lease(wanted, rows, owner)

    def _start_daemons(self, reservation: Reservation, spots: dict[int, Spot], wanted: set[int]) -> None:
        # Detached, so that it outlives a trainer that dies for long enough to clean up after it.
        node_class = ray.remote(num_cpus=0, lifetime="detached")(SimdNode)
        daemons, answers = [], []
        for spot in dict.fromkeys(spots[index] for index in spots if index in wanted):
            bundles = [index for index in spots if spots[index] == spot]
            actor = node_class.options(scheduling_strategy=reservation.within(bundles[0])).remote()
            daemons.append(_Daemon(actor, bundles))
            self._daemons.append(daemons[-1])
            answers.append(actor.start.remote(self._settings(len(bundles), spot.gpu), [self._lifeline]))
        started: list[Started] = ray.get(answers, timeout=_START_SECONDS)
        nodes = reservation.nodes() or {}
        for daemon, (node, address, token, problem) in zip(daemons, started):
            if problem:
                raise SpawnFailed(problem)
            if any(nodes.get(index) != node for index in daemon.bundles):
                raise _NodeLost("Ray moved the reservation while the daemon started")
            daemon.address, daemon.token = address, token

    def _settings(self, instances: int, gpu: str | None) -> DaemonSettings:
        memory, share = int(self._bundle["memory"]) * instances, self._bundle.get("GPU", 0) * instances
        return DaemonSettings(self._config, self._config_folder, sys.path[0] or os.getcwd(), memory, gpu, share)

    def _lease(self, wanted: set[int], rows: Sequence[int], owner: str) -> list[Lease]:
        homes, waiting = {}, iter(rows)
        for daemon in self._daemons:
            if bundles := [index for index in daemon.bundles if index in wanted]:
                host = Host(daemon.address, daemon.token, self.recipe.ca_file)
                homes[Lease(host, self.recipe, list(itertools.islice(waiting, len(bundles))), owner)] = daemon, bundles
        try:
            failures = open_all(list(homes), tolerate=(DaemonUnavailable,))
        except NoCapacity as error:
            each = format_size(self._bundle["memory"])
            raise NoCapacity(
                f"{error}\nThat budget is what Ray reserved: {each} an instance. Ask for more with memory=, "
                "or with `memory` in the env's config; for VRAM, with a larger GPU share in ray_resources."
            ) from None
        if failures:
            for lease in homes:
                lease.close(0 if lease in failures else _STOP_SECONDS)
            self._retire([homes[lease][0] for lease in failures])
            cause = next(iter(failures.values()))
            if self._tenants:
                raise _NodeLost(cause)
            raise DaemonUnavailable(
                "Ray started a daemon that this program cannot reach. Steps go straight to the nodes, so the "
                f"trainer needs a route to each node's address, on any port. The attempt ended with: {cause}"
            )
        for lease, (_, bundles) in homes.items():
            self._tenants.update((index, (lease, id_)) for index, id_ in zip(bundles, lease.instance_ids))
        return list(homes)

    def _retire(self, daemons: list[_Daemon]) -> None:
        for daemon in daemons:
            self._daemons.remove(daemon)
            daemon.actor.retire.remote()

    def _no_room(self, seconds: float) -> NoCapacity:
        totals, free = ray.cluster_resources(), ray.available_resources()
        has, spare = (describe({name: found.get(name, 0) for name in self._bundle}) for found in (totals, free))
        return NoCapacity(
            f"Ray found no room for {self._reservation} of {self.recipe.env} with {self._strategy} in {seconds:g} s. "
            f"The cluster has {has}; free are {spare}. Pass a longer `wait`, or ask for less."
        )

    def close(self, wait: float) -> None:
        reservation, daemons = self._reservation, self._daemons
        self._reservation, self._daemons = None, []
        if reservation is None:
            return
        # On a thread, because Ray's calls have no deadline when its head is gone.
        thread = threading.Thread(target=_release, args=(reservation, daemons), name="simd-ray", daemon=True)
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting, and Ray frees what its job held.
            thread.start()
            thread.join(wait)


def read_config(source: str | Mapping[str, Any] | None) -> tuple[dict[str, Any], str]:
    """The config's content, and the folder that its paths are relative to. The daemons check the rest."""
    if isinstance(source, str):
        return _read_file(Path(source)), os.path.dirname(source)
    try:
        return json.loads(json.dumps(dict(source or {}), default=os.fspath)), os.getcwd()
    except (TypeError, ValueError) as error:
        raise TypeError(f"ray_config holds something that a config file cannot: {error}") from None


def _read_file(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        # Through JSON, as it will travel: TOML also has dates.
        return dict(json.loads(json.dumps(tomllib.loads(path.read_text("utf-8-sig")), default=str)))
    except OSError as error:
        raise SpawnFailed(f"cannot read ray_config {path}: {error.strerror}") from None
    except ValueError as error:
        raise SpawnFailed(f"{path}: {error}") from None


def bundle_for(env: str, config: Mapping[str, Any], resources: Mapping[str, float], memory: int) -> dict[str, float]:
    """What Ray is to reserve for one instance."""
    declared = {**section(config, "defaults"), **section(config, "envs", env)}.get("memory", 0)
    try:
        memory = max(memory, parse_size(declared)) or DEFAULT_MEMORY
    except ValueError as error:
        raise SpawnFailed(f"ray_config: the memory of {env}: {error}") from None
    return {name: amount for name, amount in {"CPU": 1, **resources, "memory": memory}.items() if amount}


def _may_pass(error: Exception) -> bool:
    """Whether the cause may be a node's death, and not the code that was to run there."""
    return not (isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False))


def _release(reservation: Reservation, daemons: list[_Daemon]) -> None:
    if not ray.is_initialized():  # Any call would start a new cluster.
        return
    with contextlib.suppress(Exception):
        stops = [daemon.actor.retire.remote() for daemon in daemons]
        ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
    with contextlib.suppress(Exception):
        reservation.release()
