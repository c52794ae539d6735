"""Has a worker end as its envs would locally: a call that is under way finishes, then close(), and then its threads."""

import signal
import time
from collections.abc import Callable
from dataclasses import replace

from simd.config.models import EnvConfig
from simd.host.event_loop import clock
from simd.host.process import Process
from simd.supervision.exits import CloseFault, Exit
from simd.supervision.worker_channel import WorkerChannel
from simd_client.text import printable
from simd_client.wire.control import Message
from simd_client.wire.ops import CLOSE, STEPPING

_POLL_SECONDS = 0.1
_FORCED_SECONDS = 2.5
"""For a worker to leave a call when an operator ends it."""


class Closing:
    def __init__(self, env: EnvConfig, channel: WorkerChannel, activity: Callable[[], str]) -> None:
        self._env, self._channel, self._activity = env, channel, activity
        self._has_closed = False
        self._fault: CloseFault | None = None
        self._kept_files: list[str] = []

    def hear(self, message: Message) -> None:
        if message["op"] == "closed":
            self._has_closed, self._kept_files = True, message["kept"]
        else:
            summary, detail = (f"its close() raised {printable(message[name])}" for name in ("summary", "detail"))
            self._fault = CloseFault(summary, detail, tuple(message["types"]))

    async def run(self, worker: Process, is_forced: bool) -> None:
        env, channel, asked = self._env, self._channel, time.monotonic_ns()
        channel.tell({"op": "close"})
        worker.send_signal(signal.SIGCONT)  # One that was stopped would use up the whole time.
        limit = f"its stop_timeout of {env.stop_timeout:g} s"
        while not await worker.wait(_POLL_SECONDS) and clock.seconds_since(asked) < env.stop_timeout:
            board = channel.board
            if board.op != CLOSE and not self._has_closed:
                setting = "step_timeout" if board.op in STEPPING else "reset_timeout"
                if is_forced and clock.seconds_since(asked) > _FORCED_SECONDS:
                    return
                if board.op and clock.seconds_since(board.started) > getattr(env, setting):
                    limit = f"its {setting} of {getattr(env, setting):g} s"
                    break
        channel.read()
        how = worker.exited.result() if worker.exited.done() else f"was killed at {limit}"
        if channel.board.op == CLOSE and not self._has_closed:
            where = "in close()"
        elif worker.exited.done():
            return
        else:
            where = "with a thread still running" if self._has_closed else f"{self._activity()}, before its close()"
        summary = f"its process {how} {where}, so what it writes may be incomplete"
        self._fault = CloseFault(summary, summary)

    def added_to(self, ending: Exit) -> Exit:
        summary = f"{ending.summary}, and {self._fault.summary}" if self._fault else ending.summary
        return replace(ending, summary=summary, close_fault=self._fault, kept_files=self._kept_files)
