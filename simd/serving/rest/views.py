"""The daemon's objects as the API shows them."""

import os
import socket
import time
from collections import Counter
from typing import Any

from simd.config.models import EnvConfig
from simd.host.capacity import read_memory, usable_cores
from simd.serving.identity import Identity
from simd.serving.rest import models
from simd.supervision.exit_history import is_fault
from simd.supervision.instance import Instance
from simd.supervision.launch import Exit
from simd.supervision.manager import Manager
from simd.supervision.policy.states import ENDED
from simd_client import __version__
from simd_client.wire import link


def daemon_info(identity: Identity, manager: Manager) -> models.DaemonInfo:
    return models.DaemonInfo(
        id=identity.id,
        version=__version__,
        pid=os.getpid(),
        port=identity.port,
        grpc_port=identity.grpc_port,
        tls=identity.tls is not None,
        socket=str(identity.socket),
        link=link.VERSION,
        max_message_bytes=manager.services.message_limit,
        uptime_seconds=round(time.time() - identity.started, 1),
        time=time.time(),
    )


def _exit_info(ending: Exit) -> models.ExitInfo:
    return models.ExitInfo(
        reason=ending.reason.value,
        fault=is_fault(ending),
        message=ending.summary,
        signal=ending.signal,
        code=ending.code,
        log_tail=ending.log_tail,
        time=ending.time,
    )


def instance_info(
    instance: Instance, manager: Manager, endpoint: str, history: bool = False, exits: bool = False
) -> models.InstanceInfo:
    group, envs = instance.group, len(instance.group.ids)
    usage, current, ending, spec = group.usage, group.current, group.last_exit, group.spec
    reserved = None if group.state in ENDED else manager.budgets.reserved(group)

    def share(figure: Any) -> Any:
        return figure if figure is None else figure // envs if isinstance(figure, int) else round(figure / envs, 2)

    seen_on = (gpu for gpu in manager.services.sampler.gpus.gpus if gpu.index == usage.vram.gpu)
    gpu = next(seen_on, group.gpu)
    return models.InstanceInfo(
        id=instance.id,
        env=instance.name,
        simulator=spec.env.simulator,
        state=group.state,
        generation=group.generation,
        pid=current.worker.pid if current and current.worker else None,
        envs_in_process=envs,
        batch_size=spec.batch_size,
        endpoint=endpoint,
        leased=spec.request.lease,
        trainer=spec.trainer,
        created=group.created,
        age_seconds=round((ending.time if ending and group.state in ENDED else time.time()) - group.created, 1),
        ram_bytes=share(usage.ram),
        process_ram_bytes=usage.ram,
        peak_ram_bytes=share(usage.peak.ram),
        reserved_ram_bytes=share(reserved.ram) if reserved else 0,
        memory_limit_bytes=spec.env.memory_limit,
        vram_bytes=share(usage.vram.bytes),
        vram_unknown_reason=usage.vram.why_unknown,
        peak_vram_bytes=share(usage.peak.vram),
        reserved_vram_bytes=share(reserved.vram) if reserved else 0,
        gpu=gpu.index if gpu else None,
        gpu_name=gpu.name if gpu else None,
        renderer=current.renderer if current else None,
        cpu_percent=share(usage.cpu_percent),
        steps=instance.steps,
        action_chunk=spec.env.action_chunk or None,
        trainer_ended_steps=manager.ended.steps[spec.trainer.id],
        evaluation=group.evaluation,
        steps_per_second=share(usage.steps_per_second),
        last_exit=_exit_info(ending) if ending else None,
        last_fault=_exit_info(fault) if (fault := group.exit_history.last_fault) else None,
        exits=list(map(_exit_info, group.exit_history.exits)) if exits else None,
        code=group.code if exits else None,
        history=[
            models.HistoryPoint(
                **{**{name: share(value) for name, value in point._asdict().items()}, "time": point.time}
            )
            for point in usage.history
        ]
        if history
        else None,
    )


def status(identity: Identity, manager: Manager) -> models.Status:
    budgets, live, host = manager.budgets, list(manager.groups), read_memory()
    room = budgets.room(live)
    return models.Status(
        daemon=daemon_info(identity, manager),
        hostname=socket.gethostname(),
        cpus=usable_cores(),
        restricted=manager.config.restrict,
        accounting="cgroup" if manager.services.cgroups.root else "polling",
        memory=models.MemoryInfo(
            total_bytes=host.total,
            available_bytes=host.available,
            budget_bytes=budgets.budget,
            used_bytes=sum(group.usage.ram or 0 for group in live),
            reserved_bytes=sum(budgets.charge(group).ram for group in live),
            room_bytes=max(room.ram, 0),
        ),
        gpus=[
            models.GpuInfo(
                index=gpu.index,
                name=gpu.name,
                uuid=gpu.uuid,
                total_bytes=gpu.total,
                free_bytes=gpu.free,
                budget_bytes=budgets.vram_budget(gpu),
                reserved_bytes=sum(budgets.charge(i).vram for i in live if i.gpu and i.gpu.index == gpu.index),
                room_bytes=None if (vram := room.gpus[gpu.index].vram) is None else max(vram, 0),
                instances=room.gpus[gpu.index].instances,
            )
            for gpu in budgets.gpus
            if gpu.index in room.gpus
        ],
        vram_unknown_reason=manager.services.sampler.gpus.problem,
        instances=Counter(instance.group.state.value for instance in manager.live.values()),
        instance_room=max(room.instances, 0),
        forgotten_instances=manager.ended.forgotten,
        renderers=sorted({i.current.renderer for i in live if i.current and i.current.renderer}),
        warnings=manager.services.history.warnings,
    )


def env_info(name: str, env: EnvConfig) -> models.EnvInfo:
    sources = (getattr(env, key, None) for key in ("task", "world", "id", "factory"))
    return models.EnvInfo(
        name=name,
        simulator=env.simulator,
        source=str(next(filter(None, sources), "")),
        batched=env.batched,
        python=env.python,
        memory_bytes=env.memory,
        memory_limit_bytes=env.memory_limit,
        vram_bytes=env.vram,
    )
