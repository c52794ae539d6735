"""Measures every worker twice a second, and enforces the limits and the deadlines."""

import asyncio
import logging
import time

from simd.host.capacity import read_memory
from simd.host.clock import clock
from simd.launchers.gl import requires_gpu
from simd.supervision.manager import Manager
from simd.supervision.policy import bounds
from simd.supervision.policy.states import SERVING, State
from simd.supervision.worker_group import WorkerGroup
from simd_client.text.units import format_size
from simd_client.wire.reasons import Reason

logger = logging.getLogger(__name__)

ROUND_SECONDS = 0.5
_DEADLINE_SECONDS = 0.1


async def keep_deadlines(manager: Manager) -> None:
    """Apart from measuring, which can be slow. It is the same on both transports, and whatever the client does."""
    while True:
        now = clock.read(time.monotonic_ns())
        for group in manager.groups:
            if group.current:
                group.current.keep_deadline(now)
        await asyncio.sleep(_DEADLINE_SECONDS if manager.groups else ROUND_SECONDS)


async def monitor(manager: Manager) -> None:
    while True:
        try:
            await _round(manager)
        except OSError as error:  # Such as running out of descriptors; the next round may do better.
            logger.warning("measuring failed: %s", error)
        except Exception:
            logger.exception("measuring failed")
        await asyncio.sleep(ROUND_SECONDS)


async def _round(manager: Manager) -> None:
    manager.services.templates.retire_idle()
    if unremoved := manager.services.folders.unremoved:
        await asyncio.to_thread(manager.services.folders.discard, *unremoved)
    running = await manager.measure(list(manager.groups))
    # An estimate is not grounds for a kill.
    over_limit = [group for group in running if _breach(group)]
    for group in await manager.measure(over_limit, exact=True) if over_limit else ():
        if group.current and (breach := _breach(group)):
            reason, summary = breach
            group.current.end(reason, f"{summary}, {group.current.activity()}")
    for group in running:
        if group.state in SERVING and not _breach(group):
            manager.budgets.learn(group)
        _check_gpu(group)
    _relieve_host(manager, running)


def _breach(group: WorkerGroup) -> tuple[Reason, str] | None:
    return bounds.breach(group.spec.env, group.usage.ram, group.usage.vram.bytes)


def _check_gpu(group: WorkerGroup) -> None:
    found, meant = group.usage.vram.gpu, group.gpu
    if group.current and meant and found not in (None, meant.index) and requires_gpu(group.spec.env):
        group.current.end(Reason.WRONG_GPU, f"was meant for GPU {meant.index}, but runs on GPU {found}")


def _relieve_host(manager: Manager, running: list[WorkerGroup]) -> None:
    """Sheds one instance at a time, before the kernel picks a victim of its own."""
    available, floor = read_memory().available, manager.budgets.min_free
    if available >= floor:
        manager.services.host_has_room.set()
        return
    manager.services.host_has_room.clear()
    running = [group for group in running if group.current and group.usage.ram]
    if not running or any(group.state == State.STOPPING for group in manager.groups):
        return
    tenants = [bounds.Tenant(i.usage.ram or 0, manager.budgets.reserved(i).ram, i.created) for i in running]
    chosen = bounds.choose_victim(tenants)
    victim, tenant = running[chosen].current, tenants[chosen]
    if victim:
        victim.end(
            Reason.HOST_MEMORY,
            f"was killed because the host had only {format_size(available)} of RAM left, under resources.min_free "
            f"of {format_size(floor)}; it used {format_size(tenant.ram)}, "
            f"and had reserved {format_size(tenant.reserved)}",
        )
