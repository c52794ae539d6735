"""The daemon's objects as the API shows them."""

import contextlib
import os
import socket
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fastapi import Request

from simd.config.models import EnvConfig
from simd.host.cgroups import read_memory, usable_cores
from simd.host.sampler import HistoryPoint
from simd.serving.identity import Identity
from simd.serving.rest import models
from simd.serving.rest.connections import ClientConnection
from simd.supervision.exits import Exit
from simd.supervision.instance import Instance
from simd.supervision.manager import Manager
from simd.supervision.policy import ENDED
from simd.supervision.worker_group import WorkerGroup
from simd_client import __version__
from simd_client.daemons.address import Address, join_host_port
from simd_client.wire import link


class View:
    """For one request."""

    def __init__(self, request: Request) -> None:
        self.manager: Manager = request.app.state.manager
        self.identity: Identity = request.app.state.identity
        self.connection: ClientConnection = request.state.connection
        # As this client knows it. Behind a mapped port or a tunnel, the daemon's own idea of it is no use.
        self._host = self.connection.own_end[0] or self.identity.host
        with contextlib.suppress(ValueError):
            self._host = Address.parse(request.headers.get("host", "")).host

    def daemon(self) -> models.DaemonInfo:
        return models.DaemonInfo(
            id=self.identity.id,
            version=__version__,
            pid=os.getpid(),
            port=self.identity.port,
            grpc_port=self.identity.grpc_port,
            tls=self.identity.tls is not None,
            socket=str(self.identity.socket),
            link=link.VERSION,
            max_message_bytes=self.manager.services.message_limit,
            uptime_seconds=round(time.time() - self.identity.started, 1),
            time=time.time(),
        )

    def instances(self, groups: Iterable[WorkerGroup]) -> list[models.InstanceInfo]:
        return [self.instance(Instance(one, place), exits=False) for one in groups for place in range(len(one.ids))]

    def instance(self, instance: Instance, history: bool = False, exits: bool = True) -> models.InstanceInfo:
        manager, group, envs = self.manager, instance.group, len(instance.group.ids)
        usage, current, ending, spec = group.usage, group.current, group.last_exit, group.spec
        reserved = None if group.state in ENDED else manager.budgets.reserved(group)

        def share(figure: Any) -> Any:
            return figure if figure is None else figure // envs if isinstance(figure, int) else round(figure / envs, 2)

        def share_of_point(point: HistoryPoint) -> HistoryPoint:
            return replace(point, **{name: share(value) for name, value in vars(point).items() if name != "time"})

        seen_on = (gpu for gpu in manager.services.sampler.gpus.gpus if gpu.index == usage.vram.gpu)
        gpu = next(seen_on, group.gpu)
        return models.InstanceInfo(
            id=instance.id,
            env=instance.name,
            simulator=spec.env.simulator,
            state=group.state,
            generation=group.generation,
            pid=current.pid if current else None,
            envs_in_process=envs,
            batch_size=spec.batch_size,
            endpoint=join_host_port(self._host, self.identity.grpc_port),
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
            action_chunk=spec.env.action_chunk,
            trainer_ended_steps=manager.ended.steps[spec.trainer.id],
            evaluation=group.evaluation,
            steps_per_second=share(usage.steps_per_second),
            last_exit=_exit_info(ending) if ending else None,
            last_fault=_exit_info(group.last_fault) if group.last_fault else None,
            exits=list(map(_exit_info, group.exits)) if exits else None,
            code=spec.code if exits else None,
            history=list(map(share_of_point, usage.history)) if history else None,
        )

    def status(self) -> models.Status:
        manager, budgets, live, host = self.manager, self.manager.budgets, list(self.manager.groups), read_memory()
        room = budgets.room(live)
        return models.Status(
            daemon=self.daemon(),
            hostname=socket.gethostname(),
            cpus=usable_cores(),
            restricted=manager.config.restrict,
            accounting=manager.accounting,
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
            instances=manager.states,
            instance_room=max(room.instances, 0),
            forgotten_instances=manager.ended.forgotten,
            renderers=sorted({i.current.renderer for i in live if i.current and i.current.renderer}),
            warnings=manager.services.history.warnings,
        )


def _exit_info(ending: Exit) -> models.ExitInfo:
    details = {name: getattr(ending, name) for name in ("fault", "signal", "code", "log_tail", "time")}
    return models.ExitInfo(reason=ending.reason.value, message=ending.summary, **details)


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
