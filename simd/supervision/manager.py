"""All instances on this host: who is let in, and who is found by which id."""

import asyncio
import itertools
import time
import weakref
from collections import Counter
from collections.abc import Iterable

from simd.config.models import Config
from simd.errors import Batched, Conflict, NoCapacity, NotFound, Refusal, ShuttingDown, SpawnFailed
from simd.host.gpu import Gpu
from simd.supervision.budgets import Budgets
from simd.supervision.instance import EndedInstances, Instance
from simd.supervision.launch import Launch
from simd.supervision.policy.admission import Shortfall, place
from simd.supervision.services import Services
from simd.supervision.spawn_request import InstanceSpec, SpawnRequest, resolve
from simd.supervision.trainers import OPERATOR, Trainer
from simd.supervision.worker_group import WorkerGroup
from simd_client.text.units import format_size
from simd_client.wire.reasons import Reason

_RECHECK_SECONDS = 0.1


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

    def groups_of(self, trainer_id: str) -> list[WorkerGroup]:
        if groups := [group for group in self.groups if group.spec.trainer.id == trainer_id]:
            return groups
        raise NotFound(f"no live instance has the trainer {trainer_id[:80]!r}; `simd ps` lists them")

    async def spawn(self, request: SpawnRequest, trainer: Trainer = OPERATOR) -> list[WorkerGroup]:
        """Returns once all are ready. On any failure, or if it is cancelled, none is left."""
        batch: list[WorkerGroup] = []
        try:
            spec = resolve(request, self.config)
            spec.trainer = trainer
            deadline = time.monotonic() + request.wait
            spec.may_reset = spec.env.memory is not None or self.budgets.has_seen_a_reset(spec.kind)
            if not self.budgets.knows(spec):
                await self._start_first(spec, batch, deadline)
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

    async def _start_first(self, spec: InstanceSpec, started: list[WorkerGroup], deadline: float) -> None:
        """Learns what one process needs, and leaves it in `started`."""
        async with self._learning.setdefault(spec.kind, asyncio.Lock()):
            if not self.budgets.knows(spec):
                started += await self._admit(spec, [], deadline, only_one=True)
                await self._until_measured(started)

    async def _admit_first_reset(self, group: WorkerGroup, launch: Launch) -> None:
        """Where many could overfill the host, one resets alone and is measured, and the others follow if they fit."""
        spec = group.spec
        async with self._first_resets.setdefault(spec.request.env, asyncio.Lock()):
            waiting = [one for one in self.groups if one.spec.request.env == spec.request.env]
            waiting = [one for one in waiting if not one.spec.may_reset]
            others = [one for one in self.groups if one not in waiting]
            need, room = self.budgets.reserved(group), self.budgets.room(others, credit=[group])
            if self.budgets.has_seen_a_reset(group.kind) and need.ram > room.ram:
                advice = "Ask for fewer, or declare `memory` to learn this at the start"
                sizes = f"it needs {format_size(need.ram)} of RAM, and {format_size(max(room.ram, 0))} is free"
                launch.end(
                    Reason.NO_ROOM, f"has no room to reset: {sizes}. {self.budgets.holders(others, 'ram')} {advice}"
                )
                return
            spec.may_reset, was_reset = True, launch.allow_first_reset()
            if not self.budgets.has_seen_a_reset(group.kind) and need.could_overfill(len(waiting), room.ram):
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
            gpus = {gpu.index: gpu for gpu in self.budgets.candidates(spec.env)}
            need = self.budgets.need(spec.env, spec.kind, sizes[0])
            others = [group for group in self.groups if group not in started]
            found = place(need, len(sizes), self.budgets.room(others, credit=started), list(gpus), count)
            if not isinstance(found, Shortfall):
                for group in started:
                    found.remove(group.gpu.index if group.gpu and group.gpu.index in found else found[-1])
                firsts = [0, *itertools.accumulate(sizes)]
                return [
                    self._add(spec, firsts[number], sizes[number], gpus.get(i) if i is not None else None)
                    for number, i in enumerate(found[: 1 if only_one else None], len(started))
                ]
            empty_host = self.budgets.room([], only_budgets=True)
            never = isinstance(place(need, len(sizes), empty_host, list(gpus), count), Shortfall)
            # Room that is about to be freed is worth a moment even to a request that would not wait.
            freeing = any(group.is_leaving for group in others) and time.monotonic() < deadline + 5
            if never or (time.monotonic() >= deadline and not freeing):
                advice = "It would not fit on an empty host either." if never else "Pass `wait` to wait for room."
                holders = self.budgets.holders(others, found.resource)
                raise NoCapacity(f"no room for {count} x {spec.name}: {found.text}. {holders} {advice}")
            await asyncio.sleep(_RECHECK_SECONDS)

    def _add(self, spec: InstanceSpec, first: int, size: int, gpu: Gpu | None) -> WorkerGroup:
        group = WorkerGroup(spec, size, gpu, self.services, self._admit_first_reset)
        group.spec.first = first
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
        waits = [asyncio.ensure_future(group.until_ready()) for group in batch]
        try:
            await asyncio.gather(*waits)
        finally:
            for wait in waits:
                wait.cancel()
        await self._learn_from(batch)

    async def _learn_from(self, groups: list[WorkerGroup]) -> None:
        for group in await self.measure(groups, exact=True) if groups else ():
            self.budgets.learn(group)

    async def measure(self, groups: Iterable[WorkerGroup], exact: bool = False) -> list[WorkerGroup]:
        """Updates their usage, and returns those that have a process."""
        running = {group: group.current for group in groups if group.current}
        trees = {group: launch.keepers for group, launch in running.items()}
        samples = await asyncio.to_thread(self.services.sampler.sample, trees, exact)
        measured = [group for group, launch in running.items() if group.current is launch and not launch.verdict.done()]
        for group in measured:
            sample = running[group].take(samples[group])
            group.usage.record(sample, group.steps, time.monotonic(), time.time())
        return measured

    async def stop(self, groups: Iterable[WorkerGroup], reason: Reason, summary: str, kills_all: bool = False) -> None:
        tasks = []
        for group in groups:
            group.stop(reason, summary, kills_all)
            tasks.append(group.task)
        if tasks:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        self._closing = True
        await self.stop(list(self.groups), Reason.SHUTDOWN, "was ended, because the daemon stopped")
        await self.services.templates.close()
