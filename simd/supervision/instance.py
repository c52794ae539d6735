"""One env as operators and clients name it. Its process, and so its state and its fate, are its group's."""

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
