"""All instances on this host: who is let in, who is found by which id, and the checks of their limits."""

import asyncio
import contextlib
import logging
import sys
import time
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

from simd.config.models import Config, EnvConfig
from simd.errors import Batched, Conflict, NoCapacity, NotFound, Refusal, ShuttingDown, SpawnFailed
from simd.host.cgroups import read_memory
from simd.host.event_loop import clock
from simd.host.gpu import Gpu
from simd.launchers import gl
from simd.launchers.base import LaunchContext
from simd.launchers.environ import shared_environ
from simd.supervision import policy
from simd.supervision.budgets import Budgets
from simd.supervision.events import Trainer
from simd.supervision.instance import EndedInstances, Instance
from simd.supervision.launch import Launch, Services
from simd.supervision.policy import SERVING, Shortfall, State, place
from simd.supervision.spawn_request import InstanceSpec, SpawnRequest, resolve
from simd.supervision.worker_group import WorkerGroup
from simd_client.text import format_size
from simd_client.wire.reasons import Reason

logger = logging.getLogger(__name__)

ROUND_SECONDS = 0.5
_RECHECK_SECONDS = _DEADLINE_SECONDS = 0.1


class Manager:
    def __init__(self, config: Config, services: Services) -> None:
        self.config, self.services = config, services
        self.budgets = Budgets(config.resources, services.sampler)
        self.live: dict[str, Instance] = {}
        self.groups: dict[WorkerGroup, None] = {}
        """Of the live instances."""
        self.ended = EndedInstances()
        self.refusals: Counter[str] = Counter()
        self._learning: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._first_resets: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        """By the env's name, since the tasks of a benchmark differ in their kwargs."""
        self._closing = False

    @property
    def states(self) -> Counter[str]:
        return Counter(instance.group.state.value for instance in self.live.values())

    @property
    def accounting(self) -> str:
        return "cgroup" if self.services.cgroup_root else "polling"

    def find(self, prefix: str) -> Instance:
        for instances in (self.live, self.ended):
            if prefix in instances:
                return instances[prefix]
            matches = [instance for id_, instance in instances.items() if prefix and id_.startswith(prefix)]
            if len(matches) > 1:
                raise Conflict(f"{prefix!r} could be any of {', '.join(match.id for match in matches[:8])}")
            if matches:
                return matches[0]
        raise NotFound(f"no instance has an id that starts with {prefix[:80]!r}; `simd ps` lists them")

    async def spawn(self, request: SpawnRequest, trainer: Trainer) -> list[WorkerGroup]:
        """Returns once all are ready. On any failure, or if it is cancelled, none is left."""
        batch: list[WorkerGroup] = []
        try:
            spec = resolve(request, self.config)
            spec.trainer = trainer
            deadline = time.monotonic() + request.wait
            spec.may_reset = spec.env.memory is not None or self.budgets.has_seen_a_reset(spec.kind)
            if not self.budgets.knows(spec):
                async with self._learning.setdefault(spec.kind, asyncio.Lock()):
                    if not self.budgets.knows(spec):  # One starts alone, to show what each will need.
                        batch += await self._admit(spec, [], deadline, only_one=True)
                        await self._until_measured(batch)
            batch += await self._admit(spec, batch, deadline)
            await self._until_measured(batch)
        except BaseException as error:
            if isinstance(error, Refusal) and not isinstance(error, Batched):
                self.refusals[error.code] += 1
                if not (batch and isinstance(error, SpawnFailed)):  # Else its process has told why.
                    self.services.history.record(
                        kind="refused", fault=True, env=request.env, trainer=trainer, message=str(error)
                    )
            await self.stop(batch, Reason.RELEASED, "was ended, because the request that started it failed")
            if self._closing and isinstance(error, SpawnFailed):
                raise ShuttingDown("the daemon is shutting down") from None
            raise
        return batch

    async def _admit_first_reset(self, group: WorkerGroup, launch: Launch) -> None:
        """Where many could overfill the host, one resets alone and is measured, and the others follow if they fit."""
        spec = group.spec
        async with self._first_resets.setdefault(spec.request.env, asyncio.Lock()):
            waiting = [one for one in self.groups if one.spec.request.env == spec.request.env]
            waiting = [one for one in waiting if not one.spec.may_reset]
            others = [one for one in self.groups if one not in waiting]
            need, room = self.budgets.reserved(group), self.budgets.room(others, credit=[group])
            if self.budgets.has_seen_a_reset(group.spec.kind) and need.ram > room.ram:
                advice = "Ask for fewer, or declare `memory` to learn this at the start"
                sizes = f"it needs {format_size(need.ram)} of RAM, and {format_size(max(room.ram, 0))} is free"
                launch.end(
                    Reason.NO_ROOM, f"has no room to reset: {sizes}. {self.budgets.holders(others, 'ram')} {advice}"
                )
                return
            spec.may_reset, was_reset = True, launch.allow_first_reset()
            if not self.budgets.has_seen_a_reset(group.spec.kind) and need.could_overfill(len(waiting), room.ram):
                await was_reset
                await self._learn_from([group])

    async def _admit(
        self, spec: InstanceSpec, started: list[WorkerGroup], deadline: float, only_one: bool = False
    ) -> list[WorkerGroup]:
        """Starts the request's processes, less those `started`, once there is room for all of them."""
        count, sizes = spec.request.count, spec.group_sizes
        while True:
            if self._closing:
                raise ShuttingDown("the daemon is shutting down")
            gpus: dict[Any, Gpu] = {gpu.index: gpu for gpu in self.budgets.candidates(spec.env)}
            need = self.budgets.need(spec, sizes[0])
            others = [group for group in self.groups if group not in started]
            found = place(need, len(sizes), self.budgets.room(others, credit=started), list(gpus), count)
            if not isinstance(found, Shortfall):
                for group in started:
                    found.remove(group.gpu.index if group.gpu and group.gpu.index in found else found[-1])
                chosen = enumerate(found[: 1 if only_one else None], len(started))
                return [self._add(spec.for_process(number), gpus.get(index)) for number, index in chosen]
            empty_host = self.budgets.room([], only_budgets=True)
            never = isinstance(place(need, len(sizes), empty_host, list(gpus), count), Shortfall)
            # Room that is about to be freed is worth a moment even to a request that would not wait.
            freeing = any(group.is_leaving for group in others) and time.monotonic() < deadline + 5
            if never or (time.monotonic() >= deadline and not freeing):
                advice = "It would not fit on an empty host either." if never else "Pass `wait` to wait for room."
                holders = self.budgets.holders(others, found.resource)
                raise NoCapacity(f"no room for {count} x {spec.name}: {found.text}. {holders} {advice}")
            await asyncio.sleep(_RECHECK_SECONDS)

    def _add(self, spec: InstanceSpec, gpu: Gpu | None) -> WorkerGroup:
        group = WorkerGroup(spec, gpu, self.services, self._admit_first_reset)
        self.groups[group] = None
        self.live.update((id_, Instance(group, place)) for place, id_ in enumerate(group.ids))
        group.task.add_done_callback(lambda _: self._retire(group))
        return group

    def _retire(self, group: WorkerGroup) -> None:
        del self.groups[group]
        for id_ in reversed(group.ids):  # Clients name a process by its first, so that is forgotten last.
            self.ended.add(self.live.pop(id_))
        if not group.task.cancelled():
            group.task.result()  # A bug must reach the log.

    async def _until_measured(self, batch: list[WorkerGroup]) -> None:
        await asyncio.gather(*(group.until_ready() for group in batch))
        await self._learn_from(batch)

    async def _learn_from(self, groups: list[WorkerGroup]) -> None:
        for group in await self.measure(groups, exact=True) if groups else ():
            self.budgets.learn(group)

    async def measure(self, groups: Iterable[WorkerGroup], exact: bool = False) -> list[WorkerGroup]:
        """Updates their usage, and returns those that have a process."""
        running = {group: group.current for group in groups if group.current}
        trees = {group: launch.context.keepers for group, launch in running.items()}
        samples = await asyncio.to_thread(self.services.sampler.sample, trees, exact)
        measured = [group for group, launch in running.items() if group.current is launch and not launch.verdict.done()]
        for group in measured:
            group.usage.record(running[group].take(samples[group]), group.steps)
        return measured

    async def stop(self, groups: list[WorkerGroup], reason: Reason, summary: str, kills_all: bool = False) -> None:
        for group in groups:
            group.stop(reason, summary, kills_all)
        if groups:
            await asyncio.wait([group.task for group in groups])

    async def warm_up(self) -> None:
        """Gets the GL choice and the template ready for a Gymnasium env that is sure to be asked for."""
        services, env = self.services, EnvConfig(**self.config.defaults.model_dump(exclude_unset=True))
        with contextlib.suppress(SpawnFailed, OSError):  # The request will meet it again, and report it.
            gpu = next(iter(self.budgets.candidates(env)), None)
            environ = shared_environ(env, sys.executable, gpu)
            context = LaunchContext(gpu, services.sampler.gpus.installed, environ, services.templates)
            await services.templates.get(context.python, (await gl.choose(env, context, needs_mujoco=False)).environ)

    async def close(self) -> None:
        self._closing = True
        await self.stop(list(self.groups), Reason.SHUTDOWN, "was ended, because the daemon stopped")
        await self.services.templates.close()


async def keep_deadlines(manager: Manager) -> None:
    """Apart from measuring, which can be slow. It is the same on both transports, and whatever the client does."""
    while True:
        now = clock.read(time.monotonic_ns())
        for group in manager.groups:
            if group.current:
                group.current.keep_deadline(now)
        await asyncio.sleep(_DEADLINE_SECONDS if manager.groups else ROUND_SECONDS)


async def monitor(manager: Manager) -> None:
    """Measures every worker twice a second, and enforces the limits."""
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
        found, meant = group.usage.vram.gpu, group.gpu
        if group.current and meant and found not in (None, meant.index) and gl.requires_gpu(group.spec.env):
            group.current.end(Reason.WRONG_GPU, f"was meant for GPU {meant.index}, but runs on GPU {found}")
    _relieve_host(manager, running)


def _breach(group: WorkerGroup) -> tuple[Reason, str] | None:
    return policy.breach(group.spec.env, group.usage.ram, group.usage.vram.bytes)


def _relieve_host(manager: Manager, running: list[WorkerGroup]) -> None:
    """Evicts one instance at a time, before the kernel picks a victim of its own."""
    available, floor = read_memory().available, manager.budgets.min_free
    if available >= floor:
        manager.services.host_has_room.set()
        return
    manager.services.host_has_room.clear()
    running = [group for group in running if group.current and group.usage.ram]
    if not running or any(group.state == State.STOPPING for group in manager.groups):
        return
    reserved = {group: manager.budgets.reserved(group).ram for group in running}
    victim = max(running, key=lambda group: policy.eviction_rank(group.usage.ram or 0, reserved[group], group.created))
    if victim.current:
        victim.current.end(
            Reason.HOST_MEMORY,
            f"was killed because the host had only {format_size(available)} of RAM left, under resources.min_free "
            f"of {format_size(floor)}; it used {format_size(victim.usage.ram)}, "
            f"and had reserved {format_size(reserved[victim])}",
        )
