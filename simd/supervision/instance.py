"""Envs as operators and clients name them, live or ended. An instance's process and state are its group's."""

from collections import Counter, deque
from dataclasses import dataclass

from simd.errors import Conflict
from simd.supervision import policy
from simd.supervision.policy import SERVING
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
        margins = policy.preview_margins(group.spec.env, group.usage.ram, group.usage.vram.bytes)
        request = {"op": "frame", "place": self.place, "in_use": in_use, **margins}
        answer = await group.current.channel.ask(request, _FRAME_SECONDS)
        if answer is None or "problem" in answer:
            raise Conflict(f"no frame from {self}: {answer['problem'] if answer else 'it is busy, or has ended'}")
        return str(answer["frame"])


KEPT = 200
KEPT_WITHOUT_A_FAULT = 50
"""However many have had one."""
KEPT_OF_A_TRAINER = 10
"""With a fault, and without. Once no trainer has more, the oldest go, to leave room for today's trainers."""


class EndedInstances(dict[str, Instance]):
    """By id, in the order in which they ended."""

    def __init__(self) -> None:
        self._faulty: dict[str, deque[str]] = {}
        self._faultless: dict[str, deque[str]] = {}
        """Both have each trainer's ids, oldest first, and first the trainer that has longest added none."""
        self.forgotten = 0
        self.steps: Counter[str] = Counter()
        """By trainer, with those of its instances that have been forgotten, for as long as one is not."""

    def add(self, instance: Instance) -> None:
        by_trainer = self._faulty if instance.group.last_fault else self._faultless
        trainer = instance.group.spec.trainer.id
        by_trainer[trainer] = by_trainer.pop(trainer, deque())
        by_trainer[trainer].append(instance.id)
        self[instance.id] = instance
        self.steps[trainer] += instance.steps
        if len(self) > KEPT:
            has_spare = sum(map(len, self._faultless.values())) > KEPT_WITHOUT_A_FAULT
            self._forget_one(self._faultless if has_spare else self._faulty)

    def _forget_one(self, by_trainer: dict[str, deque[str]]) -> None:
        trainer = max(by_trainer, key=lambda trainer: max(len(by_trainer[trainer]), KEPT_OF_A_TRAINER))
        del self[by_trainer[trainer].popleft()]
        if not by_trainer[trainer]:
            del by_trainer[trainer]
        if trainer not in self._faulty and trainer not in self._faultless:
            del self.steps[trainer]
        self.forgotten += 1
