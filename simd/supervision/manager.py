"""All instances on this host: who is let in, and who is found by which id."""

import asyncio
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterable

from simd.config.models import Config
from simd.errors import Conflict, NoCapacity, NotFound, Refusal, ShuttingDown
from simd.host.gpu import Gpu
from simd.supervision.budgets import Ledger
from simd.supervision.instance import Instance
from simd.supervision.policy.admission import Shortfall, place
from simd.supervision.services import Services
from simd.supervision.spawn_request import Blueprint, SpawnRequest, resolve

_REMEMBERED_ENDED = 200
_RECHECK_SECONDS = 0.1


class Manager:
    def __init__(self, config: Config, services: Services) -> None:
        self.config, self.services = config, services
        self.ledger = Ledger(config.resources, services.sampler)
        self.live: dict[str, Instance] = {}
        self.ended: OrderedDict[str, Instance] = OrderedDict()
        self.refusals: Counter[str] = Counter()
        self._scouting: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._closing = False

    def find(self, prefix: str) -> Instance:
        for instances in (self.live, self.ended):
            matches = [instance for id_, instance in instances.items() if prefix and id_.startswith(prefix)]
            if len(matches) > 1:
                raise Conflict(f"{prefix!r} could be any of {', '.join(match.id for match in matches[:8])}")
            if matches:
                return matches[0]
        raise NotFound(f"no instance has an id that starts with {prefix[:80]!r}; `simd ps` lists them")

    async def spawn(self, request: SpawnRequest) -> list[Instance]:
        """Returns once all are ready. On any failure, or if it is cancelled, none is left."""
        batch: list[Instance] = []
        try:
            blueprint = resolve(request, self.config)
            deadline = time.monotonic() + request.wait
            if not self.ledger.knows(blueprint):
                async with self._scouting.setdefault(blueprint.kind, asyncio.Lock()):
                    if not self.ledger.knows(blueprint):
                        batch += await self._admit(blueprint, [], deadline, only_one=True)
                        await self._until_measured(batch)
            batch += await self._admit(blueprint, batch, deadline)
            await self._until_measured(batch)
        except BaseException as error:
            if isinstance(error, Refusal):
                self.refusals[error.code] += 1
            await self.stop(batch, "released", "was ended, because the request that started it failed")
            raise
        return batch

    async def _admit(
        self, blueprint: Blueprint, scouts: list[Instance], deadline: float, only_one: bool = False
    ) -> list[Instance]:
        """Starts the request's instances, less its `scouts`, once there is room for all of them."""
        count = blueprint.request.count
        while True:
            if self._closing:
                raise ShuttingDown("the daemon is shutting down")
            gpus = {gpu.index: gpu for gpu in self.ledger.candidates(blueprint.env)}
            need = self.ledger.need(blueprint.env, blueprint.kind)
            others = [instance for instance in self.live.values() if instance not in scouts]
            found = place(need, count, self.ledger.room(others, credit=scouts), list(gpus))
            if not isinstance(found, Shortfall):
                for scout in scouts:
                    found.remove(scout.gpu.index if scout.gpu and scout.gpu.index in found else found[-1])
                return [
                    self._add(blueprint, gpus.get(i) if i is not None else None)
                    for i in found[: 1 if only_one else None]
                ]
            never = isinstance(place(need, count, self.ledger.room([], only_budgets=True), list(gpus)), Shortfall)
            # Room that is about to be freed is worth a moment even to a request that would not wait.
            freeing = any(instance.is_leaving for instance in others) and time.monotonic() < deadline + 5
            if never or (time.monotonic() >= deadline and not freeing):
                advice = "It would not fit on an empty host either." if never else "Pass `wait` to wait for room."
                holders = self.ledger.holders(others, found.resource)
                raise NoCapacity(f"no room for {count} x {blueprint.name}: {found.text}. {holders} {advice}")
            await asyncio.sleep(_RECHECK_SECONDS)

    def _add(self, blueprint: Blueprint, gpu: Gpu | None) -> Instance:
        instance = Instance(blueprint, gpu, self.services)
        self.live[instance.id] = instance
        instance.task.add_done_callback(lambda _: self._retire(instance))
        return instance

    def _retire(self, instance: Instance) -> None:
        self.ended[instance.id] = self.live.pop(instance.id)
        if len(self.ended) > _REMEMBERED_ENDED:
            self.ended.popitem(last=False)
        if not instance.task.cancelled():
            instance.task.result()  # A bug must reach the log.

    async def _until_measured(self, batch: list[Instance]) -> None:
        waits = [asyncio.ensure_future(instance.until_ready()) for instance in batch]
        try:
            await asyncio.gather(*waits)
        finally:
            for wait in waits:
                wait.cancel()
        for instance in await self.measure(batch, exact=True):
            self.ledger.learn(instance)

    async def measure(self, instances: Iterable[Instance], exact: bool = False) -> list[Instance]:
        """Updates their usage, and returns those that have a process."""
        running = {instance: instance.current for instance in instances if instance.current}
        trees = {instance: generation.keepers for instance, generation in running.items()}
        samples = await asyncio.to_thread(self.services.sampler.sample, trees, exact)
        measured = [i for i, generation in running.items() if i.current is generation and not generation.verdict.done()]
        for instance in measured:
            sample = running[instance].take(samples[instance])
            instance.usage.record(sample, instance.steps, time.monotonic(), time.time())
        return measured

    async def stop(self, instances: Iterable[Instance], reason: str, summary: str) -> None:
        tasks = []
        for instance in instances:
            instance.stop(reason, summary)
            tasks.append(instance.task)
        if tasks:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        self._closing = True
        await self.stop(list(self.live.values()), "shutdown", "was ended, because the daemon stopped")
        await self.services.templates.close()
