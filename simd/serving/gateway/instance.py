"""One instance of a protocol client, which keeps no journal. The gateway runs simd's own client's core in its place."""

from collections.abc import Sequence

from simd_client.core.calls import Call, Request, Worker, Workers
from simd_client.core.dispatch import Dispatcher
from simd_client.core.env_state import Condition, Envs, EnvState
from simd_client.core.journal import Journal
from simd_client.making.recipe import Recipe
from simd_client.transport import Reply, Transport
from simd_client.wire import ops
from simd_client.wire import simd_pb2 as pb
from simd_client.wire.columns import Block
from simd_client.wire.reasons import Reason

_NO_REPLAY = Recipe("", ("",))
_ANY_SIZE = 2**32  # The gateway has checked it.


class ProtocolCall(Call):
    """Keeps a failure as the message that it came in."""

    flags = ops.ALWAYS_STEP
    error: pb.Error | None = None
    loss: pb.Loss | None = None

    def __init__(self, number: int, op: int, layout: bytes, data: bytes, timeout: float = 0.0) -> None:
        super().__init__(op)
        self.number, self.block, self.timeout = number, Block(op, (0,), layout, data), min(max(timeout, 0.0), 1e9)

    def raised(self, env: EnvState, serialized: bytes) -> None:
        self.error = pb.Error.FromString(serialized)

    def lost(self, env: EnvState, loss: pb.Loss) -> None:
        self.loss = loss


class DrivenInstance(Workers):
    def __init__(self, instance_id: str, owner: str, transport: Transport, earlier: "DrivenInstance | None") -> None:
        """It goes on from `earlier`, which another stream may still be using."""
        super().__init__(Envs([Journal(entries=earlier.envs[0].journal.entries if earlier else ())]), flags=0)
        self.owner, self._transport, self.borrowed = owner, transport, True
        self._worker: Worker = Worker([self.envs[0]], [instance_id], 0, "", _ANY_SIZE)
        self.add(self._worker)
        self._dispatcher = Dispatcher(_NO_REPLAY, self, lambda *_: None, recovers=False)  # The protocol has no notices.
        if earlier:
            self._worker.generation = earlier._worker.generation
            self._worker.is_new = earlier._worker.is_new or earlier.is_restoring
            if earlier.envs[0].loss and not earlier.is_gone:
                self.envs[0].become(Condition.LOST_UNTOLD, earlier.envs[0].problem)

    @property
    def is_restoring(self) -> bool:
        return any(request.call.op == ops.RESTORE for request in list(self._worker.queue))

    @property
    def is_gone(self) -> bool:
        loss = self.envs[0].loss
        return loss is not None and Reason(loss.reason).consequences.is_final

    def send(self, call: ProtocolCall) -> None:
        self._dispatcher.send(Request(call, [call.block]))

    def take(self, reply: Reply) -> None:
        self._dispatcher.take([reply])

    def transport(self) -> Transport:
        return self._transport

    def fill(self, envs: Sequence[EnvState]) -> None:
        raise AssertionError("a protocol client spawns its own instances")
