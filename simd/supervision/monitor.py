"""Measures every instance twice a second, and enforces the limits."""

import asyncio
import logging

from simd.host.memory import read_memory
from simd.launchers.gl import requires_gpu
from simd.supervision.instance import Instance
from simd.supervision.manager import Manager
from simd.supervision.policy import bounds
from simd.supervision.policy.states import SERVING, State
from simd_client.units import format_size

logger = logging.getLogger(__name__)

ROUND_SECONDS = 0.5


async def monitor(manager: Manager) -> None:
    while True:
        try:
            await _round(manager)
        except Exception:  # Such as running out of descriptors; the next round may do better.
            logger.exception("measuring failed")
        await asyncio.sleep(ROUND_SECONDS)


async def _round(manager: Manager) -> None:
    manager.services.templates.retire_idle()
    running = await manager.measure(list(manager.live.values()))
    # An estimate is not grounds for a kill.
    suspects = [instance for instance in running if _breach(instance)]
    for instance in await manager.measure(suspects, exact=True) if suspects else ():
        if instance.current and (breach := _breach(instance)):
            reason, summary = breach
            instance.current.condemn(reason, f"{summary}, {instance.current.activity()}")
    for instance in running:
        if instance.state in SERVING and not _breach(instance):
            manager.ledger.learn(instance)
        _check_gpu(instance)
    _relieve_host(manager, running)


def _breach(instance: Instance) -> tuple[str, str] | None:
    return bounds.breach(instance.blueprint.env, instance.usage.ram, instance.usage.vram.bytes)


def _check_gpu(instance: Instance) -> None:
    found, meant = instance.usage.vram.gpu, instance.gpu
    if instance.current and meant and found not in (None, meant.index) and requires_gpu(instance.blueprint.env):
        instance.current.condemn("wrong_gpu", f"was meant for GPU {meant.index}, but runs on GPU {found}")


def _relieve_host(manager: Manager, running: list[Instance]) -> None:
    """Sheds one instance at a time, before the kernel picks a victim of its own."""
    available, floor = read_memory().available, manager.ledger.min_free
    if available >= floor:
        manager.services.host_has_room.set()
        return
    manager.services.host_has_room.clear()
    running = [instance for instance in running if instance.current and instance.usage.ram]
    if not running or any(instance.state == State.STOPPING for instance in manager.live.values()):
        return
    tenants = [bounds.Tenant(i.usage.ram or 0, manager.ledger.reserved(i).ram, i.created) for i in running]
    chosen = bounds.choose_victim(tenants)
    victim, tenant = running[chosen].current, tenants[chosen]
    if victim:
        victim.condemn(
            "host_memory",
            f"was killed because the host had only {format_size(available)} of RAM left, under resources.min_free "
            f"of {format_size(floor)}; it used {format_size(tenant.ram)}, "
            f"and had reserved {format_size(tenant.reserved)}",
        )
