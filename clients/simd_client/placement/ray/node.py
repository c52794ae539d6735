"""What runs on a Ray node: an actor that starts one daemon, and takes it along when it ends."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray

from simd_client.daemons.private import OwnedDaemon
from simd_client.errors import DaemonUnavailable, SpawnFailed
from simd_client.wire import job_signals

_WATCH_SECONDS = 1.0


class DaemonSettings(NamedTuple):
    """What a daemon is to be started with."""

    config: dict[str, Any]
    config_folder: str
    script_folder: str
    memory: int
    gpu: str | None
    """The card, as Ray names it."""
    gpu_share: float
    """How much of that card, from 0 to 1."""


class Started(NamedTuple):
    node: str
    address: str = ""
    token: str = ""
    problem: str | None = None


def reserved_gpu() -> str:
    """As a task in a bundle: the card on which Ray has put that bundle's share."""
    return str(ray.get_gpu_ids()[0])


def section(config: Mapping[str, Any], *path: str) -> dict[str, Any]:
    """A table of the config; an empty one if it is missing."""
    table: Any = config
    for depth, name in enumerate(path, start=1):
        table = table.get(name, {})
        if not isinstance(table, dict):
            raise SpawnFailed(f"ray_config: {'.'.join(path[:depth])} must be a table")
    return dict(table)


def budgeted(settings: DaemonSettings) -> dict[str, Any]:
    """The trainer's config, with what Ray reserved as the budget."""
    resources = section(settings.config, "resources")
    resources.update(memory=settings.memory, gpus=[] if settings.gpu is None else [settings.gpu])
    defaults = section(settings.config, "defaults")
    if settings.gpu is None:
        defaults.setdefault("gpu", "none")
    elif total := _card_bytes(settings.gpu):
        resources["vram"] = int(total * settings.gpu_share)
    return {**settings.config, "resources": resources, "defaults": defaults}


def _card_bytes(gpu: str) -> int | None:
    import pynvml  # It comes with the daemon.

    try:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(int(gpu)) if gpu.isdigit() else pynvml.nvmlDeviceGetHandleByUUID(gpu)
        return int(pynvml.nvmlDeviceGetMemoryInfo(card).total)
    except pynvml.NVMLError:
        return None


class _NodeDaemon(OwnedDaemon):
    # As an actor ends, Ray sends SIGKILL to its children. A shell receives that, and the daemon stops in order.
    _wrapper = ("/bin/sh", "-c", f'trap : {job_signals.own_signal()}; "$@"; exit $?', "simd")


class SimdNode:
    """Ray shows this name in its lists of actors and processes."""

    def __init__(self) -> None:
        self._daemon: OwnedDaemon | None = None

    def start(self, settings: DaemonSettings, lifeline: list[Any]) -> Started:
        group, node = ray.util.get_current_placement_group(), ray.get_runtime_context().get_node_id()
        threading.Thread(target=self._watch, args=(lifeline[0], group), name="simd-watch", daemon=True).start()
        ip = ray.util.get_node_ip_address()
        if importlib.util.find_spec("simd") is None:
            return Started(
                node, problem=f"the Ray node {ip} has simd's client, but not its daemon, in {sys.executable}"
            )
        if settings.gpu is not None:  # Ray may have hidden every card from this actor, which holds no share itself.
            os.environ["CUDA_VISIBLE_DEVICES"] = settings.gpu
        cwd = settings.config_folder if os.path.isdir(settings.config_folder) else None
        try:
            self._daemon = _NodeDaemon(budgeted(settings), ip, cwd, settings.script_folder)
        except DaemonUnavailable as error:
            return Started(node, problem=f"on the Ray node {ip}, {error}")
        return Started(node, self._daemon.address, self._daemon.token)

    def retire(self) -> None:
        self._stop()
        ray.actor.exit_actor()

    def _stop(self) -> None:
        if self._daemon:
            self._daemon.close()

    def _watch(self, lifeline: Any, group: Any) -> None:
        """Ray keeps a placement group until its job ends, even if the actor or task that made it is long dead.

        An object, though, is lost as soon as its owner is.
        """
        with contextlib.suppress(ray.exceptions.ObjectLostError):
            while True:
                with contextlib.suppress(ray.exceptions.GetTimeoutError):
                    ray.get(lifeline, timeout=10 * _WATCH_SECONDS)
                time.sleep(_WATCH_SECONDS)
        self._stop()
        ray.util.remove_placement_group(group)
