"""Envs as operators and clients name them, live or ended. An instance's process and state are its group's."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from simd.errors import Conflict
from simd.supervision.policy import bounds
from simd.supervision.policy.states import SERVING
from simd.supervision.worker_group import WorkerGroup

_FRAME_SECONDS = 30.0


@dataclass(frozen=True)
class Instance:
    group: WorkerGroup
    place: int
    """Among the envs of its process."""

    def __str__(self) -> str:
        return f"{self.name} (instance {self.id})"

    @property
    def name(self) -> str:
        return self.group.spec.name_of(self.place)

    @property
    def id(self) -> str:
        return self.group.ids[self.place]

    @property
    def steps(self) -> int:
        return self.group.steps_of(self.place)

    async def frame(self) -> str:
        """An array, in base64."""
        group = self.group
        if group.state not in SERVING or not group.current:
            raise Conflict(f"{self} is {group.state.value}, and has no picture")
        in_use = group.client is not None or group.spec.request.lease
        leeway = bounds.preview_leeway(group.spec.env, group.usage.ram, group.usage.vram.bytes)
        request = {"op": "frame", "place": self.place, "in_use": in_use, **leeway}
        answer = await group.current.channel.ask(request, _FRAME_SECONDS)
        if answer is None or "problem" in answer:
            raise Conflict(f"no frame from {self}: {answer['problem'] if answer else 'it is busy, or has ended'}")
        return str(answer["frame"])


KEPT = 200
KEPT_WITHOUT_A_FAULT = 50
"""However many have had one."""
KEPT_OF_A_TRAINER = 10
"""Of each sort. Once no trainer has more, the oldest go, so that last week's trainers leave room for today's."""


class EndedInstances(Mapping[str, Instance]):
    """By id, in the order in which they ended."""

    def __init__(self) -> None:
        self._instances: dict[str, Instance] = {}
        self._faulty: dict[str, deque[str]] = {}
        self._faultless: dict[str, deque[str]] = {}
        """Both have each trainer's ids, oldest first, and first the trainer that has longest added none."""
        self.forgotten = 0
        self.steps: Counter[str] = Counter()
        """By trainer, with those of its instances that have been forgotten, for as long as one is not."""

    def __getitem__(self, id_: str) -> Instance:
        return self._instances[id_]

    def __iter__(self) -> Iterator[str]:
        return iter(self._instances)

    def __len__(self) -> int:
        return len(self._instances)

    def add(self, instance: Instance) -> None:
        sort = self._faulty if instance.group.exit_history.last_fault else self._faultless
        trainer = instance.group.spec.trainer.id
        sort[trainer] = sort.pop(trainer, deque())
        sort[trainer].append(instance.id)
        self._instances[instance.id] = instance
        self.steps[trainer] += instance.steps
        if len(self) > KEPT:
            has_spare = sum(map(len, self._faultless.values())) > KEPT_WITHOUT_A_FAULT
            self._forget_one(self._faultless if has_spare else self._faulty)

    def _forget_one(self, sort: dict[str, deque[str]]) -> None:
        trainer = max(sort, key=lambda trainer: max(len(sort[trainer]), KEPT_OF_A_TRAINER))
        del self._instances[sort[trainer].popleft()]
        if not sort[trainer]:
            del sort[trainer]
        if trainer not in self._faulty and trainer not in self._faultless:
            del self.steps[trainer]
        self.forgotten += 1
