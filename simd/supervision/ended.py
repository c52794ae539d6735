"""The instances that have ended and can still be looked at. No trainer's crowd out another's, or routine a fault."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping

from simd.supervision.instance import Instance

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
