"""Runs one request's calls on the process's envs, and writes a row of the reply for each."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from os import getpid
from time import monotonic_ns
from typing import Any, Callable, Protocol

from simd.worker import counters, faults, notices
from simd.worker.attributes import Attributes
from simd.worker.building.trainer import seed_generators
from simd.worker.carrying.carrier import Carrier
from simd.worker.counters import BOUNDS_NANOSECONDS, EPISODES, FIRST_BUCKET, RESETS, STEP_NANOSECONDS
from simd.worker.inbox import IncomingRequest
from simd.worker.layers import outermost
from simd.worker.notices import pending
from simd.worker.preview import Frames
from simd.worker.programs import Children
from simd.worker.spec import WorkerSpec
from simd.worker.written_files import WrittenFiles
from simd_client.wire import objects, ops
from simd_client.wire.columns import Block
from simd_client.wire.memory import OP, PLACE, STARTED
from simd_client.wire.ops import ENDED, REPLAYING, RESET, STEP, STEP_AND_RESET, STEPPED, WATCH_SPACES
from simd_client.wire.reasons import Reason
from simd_client.wire.reply_writer import ReplyWriter
from simd_client.wire.space_watch import SpaceWatch

_QUICK = BOUNDS_NANOSECONDS[0]
_REPLAY_SECONDS_FOR_A_STEP = 20e-6
"""Beside the env's own time."""


class Process(Protocol):
    """What the runner needs of the worker that it runs in."""

    cells: memoryview
    reply: ReplyWriter
    files: WrittenFiles
    turn_to: Callable[[int], None] | None
    """What to call with an env's place before each call to it, where several share the process."""

    def save_partial_reply(self) -> None:
        """Keeps the rows so far from dying with the process."""

    def recycle_cause(self) -> str | None: ...
    def retire(self, cause: str) -> None: ...
    def end(self, reason: Reason, summary: str) -> None:
        """At once, with no close()."""

    def report(self) -> None:
        """Tells what a call may have brought to light: the renderer, the code that it imported, and its files."""


class HostedEnv:
    def __init__(self, env: Any, place: int, spec: WorkerSpec, cells: memoryview, files: WrittenFiles) -> None:
        self._files, self._spec = files, spec
        self.carrier: Carrier | None = None
        """Only where the env may have to go on in another process."""
        self.env, self.place, self._is_callable = env, place, bool(spec["factories"])
        self.counts = counters.cells_of(cells, place)
        self.replayed = memoryview(bytearray(8 * counters.CELLS)).cast("q")
        """Counters that the daemon does not see."""
        self.other_nanoseconds = 0
        self.episode_began = 0.0
        """By `seconds`."""
        self.told_too_long: set[bool] = set()
        self.has_all_its_state = False
        self.attributes = Attributes(env, spec["allowed"], objects.permission_in(spec))
        self.frames = Frames(env, spec)
        self.over = False
        """Its episode has ended, or its reset has failed."""
        self.note: dict[str, str] | None = None
        """For the next reset's info["simd"]."""

    def start_carrying(self) -> Carrier:
        if self.carrier is None:
            was_used = bool(self.counts[RESETS] or self.attributes.altered)
            seal_key, has_programs = self._spec.get("seal_key"), bool(self._spec.get("programs"))
            self.carrier = Carrier(self.env, was_used, seal_key, self.attributes.permission, has_programs)
        return self.carrier

    def reset(self, arguments: dict[str, Any] | None) -> tuple[Any, Any]:
        self.over = True
        arguments = {"seed": None, "options": None, **(arguments or {})}
        self.note = arguments.pop("note", self.note)
        if "global_seeds" in arguments:
            seed_generators(arguments.pop("global_seeds"))
        if self._is_callable and arguments["options"] is None:  # Many that were written for SB3 take none.
            del arguments["options"]
        observation, info = self.env.reset(**arguments)
        self.over, self.frames.observation, self.frames.was_reset = False, observation, True
        if self.carrier:
            self.carrier.note_reset(arguments)
        if self.note:
            info, self.note = {**info, "simd": self.note}, None
        return observation, info

    def state(self, _: object) -> dict[str, Any]:
        carry, self.episode_began = self.start_carrying().save(), self.seconds()
        missing, unread = carry["missing"], carry["unread"]
        self.has_all_its_state = not (missing or unread)
        self.told_too_long.discard(True)
        about = {"missing": missing, "unread": unread, "seconds": self.episode_began}
        return {"carry": carry, "note": self.note, "files": self._files.sizes(self.place), **about}

    def seconds(self) -> float:
        """How long it would take to run all this process's calls to it again."""
        nanoseconds = self.counts[STEP_NANOSECONDS] + self.replayed[STEP_NANOSECONDS] + self.other_nanoseconds
        steps = sum(self.counts[FIRST_BUCKET:]) + sum(self.replayed[FIRST_BUCKET:])
        return nanoseconds / 1e9 + steps * _REPLAY_SECONDS_FOR_A_STEP

    def answer(self, argument: Any, op: int) -> Any:
        if op == ops.RENDER:
            return self.frames.render()
        if op == ops.GET:
            return self.attributes.get(argument)
        if op == ops.SET:
            return self.attributes.set(*argument)
        if op == ops.CALL:
            return self.attributes.call(*argument)
        if op != ops.RESTORE:
            raise ValueError(f"unknown op {op}")
        carrier, self.attributes.altered = self.start_carrying(), True
        gaps = carrier.restore(argument["carry"], self.reset) if "carry" in argument else {}
        self.note = argument["note"]
        self._files.begin_replay(self.place, argument.get("files", {}), any(gaps.values()))
        return gaps


class EnvRunner:
    def __init__(self, envs: list[Any], spec: WorkerSpec, process: Process) -> None:
        self._spec, self._process = spec, process
        self._cells, self._reply, self._files = process.cells, process.reply, process.files
        self._flags, self._children = -1, Children()
        self.envs = [HostedEnv(env, place, spec, self._cells, self._files) for place, env in enumerate(envs)]
        self._children.look()
        self._replay_limit = spec["replay_limit"] / len(envs)
        """Each env's share, since they are replayed in turn."""
        self._by_row: dict[int, HostedEnv] = {}
        self._pid = getpid()
        self._forked: list[bool] = []  # A hook that held the runner would keep the envs alive past the exit.
        os.register_at_fork(after_in_child=functools.partial(self._forked.append, True))

    def name_rows(self, rows: Sequence[int]) -> None:
        """Takes the indices by which a new client knows the envs."""
        self._by_row = dict(zip(rows, self.envs))
        self.envs[0].attributes.space_watch = SpaceWatch(None, objects.permission_in(self._spec))

    def start_carrying(self) -> None:
        for hosted in self.envs:
            counters.restart_deadline()
            hosted.start_carrying()
        self._files.watch()

    def _run_with_new_flags(self, request: IncomingRequest) -> None:
        self._flags, is_live = request.flags, not request.flags & REPLAYING
        if request.flags & (ops.CARRYING | REPLAYING):
            self._cells[STARTED], self._cells[OP] = monotonic_ns(), RESET
            self.start_carrying()
        if is_live:
            self._files.end_replay(is_a_step=request.blocks[-1].code in ops.STEPPING)
        self.run(request)
        if is_live:
            self._files.settle()
            if self._files.is_idle and self.envs[0].carrier is None:
                self._files.stop_watching()
            self._check_time(self._by_row, request.flags)
            self._pass_on_notices()

    def _check_time(self, rows: Iterable[int], flags: int) -> None:
        limit = self._replay_limit
        for row in rows if flags & ops.JOURNALING else ():
            hosted = self._by_row[row]
            if (seconds := hosted.seconds()) > limit:
                is_episode = seconds - hosted.episode_began > limit
                if is_episode not in hosted.told_too_long:
                    hosted.told_too_long.add(is_episode)
                    why = f"would take longer to run than its replay_limit of {limit * len(self.envs):g} s"
                    self.notify(row, ("too_long", (row, is_episode, why)))

    def run(self, request: IncomingRequest) -> None:
        flags = request.flags
        if flags != self._flags:
            self._run_with_new_flags(request)
            return
        if request.steps:
            self._step(request.blocks[0].code, request.steps, request.fresh, flags)
        else:
            for block in request.blocks:
                self._run_block(block, flags)
                self._reply.close_blocks()
        if getpid() != self._pid:  # Native code can fork without Python's knowing.
            end_forked_child()
        if flags & WATCH_SPACES:
            self._watch_spaces(closely=request.blocks[-1].code in (RESET, ops.SET, ops.CALL))
        if pending:
            self._pass_on_notices()

    def notify(self, row: int, notice: tuple[str, Any]) -> None:
        self._reply.close_blocks()
        self._reply.add(ops.NOTICE, row, notice)

    def _pass_on_notices(self) -> None:
        while pending:
            self.notify(next(iter(self._by_row)), pending.popleft())

    def _run_block(self, block: Block, flags: int) -> None:
        op = block.code
        try:
            calls = zip(block.rows, block.values(objects.permission_in(self._spec)))
        except ValueError as error:
            for row in block.rows:
                self._fail(row, error)
            return
        if op in ops.STEPPING:
            self._step(op, calls, lambda action: action, flags)
        elif op == RESET:
            self._reset(list(calls), flags)
        elif op == ops.REPLACE:
            self._files.undo()
            self._process.end(Reason.REFRESHED, "was replaced, so that a replay can begin again")
        elif op == ops.QUIET_SET:
            for row, change in calls:
                with contextlib.suppress(Exception):  # Such as a restricted env's refusal.
                    self._by_row[row].attributes.set(*change)
        else:
            self._each(op, list(calls), ops.VALUE, functools.partial(HostedEnv.answer, op=op))
            self._process.report()

    def _watch_spaces(self, closely: bool) -> None:
        hosted = self.envs[0]
        try:
            changes = hosted.attributes.space_watch.changes(outermost(hosted.env), closely)
        except Exception as error:
            notices.warn_trainer(f"the env's spaces cannot be read: {faults.summarize(error, self._spec)}")
        else:
            pending.extend(("space", change) for change in changes)

    def _step(self, op: int, calls: Iterable[tuple[int, Any]], fresh: Callable[[Any], Any], flags: int) -> None:
        cells, reply, envs = self._cells, self._reply, self._by_row
        resets, replaying = [], flags & REPLAYING
        turn_to = self._process.turn_to
        cells[STARTED] = started = monotonic_ns()
        cells[OP] = STEP
        for row, action in calls:
            hosted = envs[row]
            if hosted.over and op != STEP and not flags & ops.ALWAYS_STEP:
                resets.append((row, None))
                continue
            cells[PLACE] = hosted.place
            if turn_to:
                turn_to(hosted.place)
            try:
                result = hosted.env.step(fresh(action))
                hosted.frames.observation, _, terminated, truncated, _ = result
                if self._forked:
                    end_forked_child()
                cells[STARTED] = now = monotonic_ns()
                elapsed, started = now - started, now
                counts = hosted.replayed if replaying else hosted.counts
                counts[STEP_NANOSECONDS] += elapsed
                counts[
                    FIRST_BUCKET if elapsed <= _QUICK else FIRST_BUCKET + bisect_left(BOUNDS_NANOSECONDS, elapsed)
                ] += 1
                over = (terminated is not False or truncated is not False) and _ends(terminated, truncated)
                reply.add(ENDED if over else STEPPED, row, result if type(result) is tuple else tuple(result))
            except Exception as error:
                self._fail(row, error)
                cells[STARTED] = started = monotonic_ns()
                continue
            if over:
                hosted.over = True
                counts[EPISODES] += 1
                if op == STEP_AND_RESET:
                    resets.append((row, None))
        if resets:
            if op == STEP_AND_RESET:
                self._process.save_partial_reply()
            self._reset(resets, flags)

    def _reset(self, calls: Sequence[tuple[int, Any]], flags: int) -> None:
        cause = None
        # A neighbour in the middle of an episode can move to a new process only by a replay.
        moves_others = len(calls) < len(self.envs)
        if self._spec["recycles"] and (flags & ops.JOURNALING or not moves_others) and not flags & REPLAYING:
            self._cells[STARTED], self._cells[OP] = monotonic_ns(), RESET
            cause = self._process.recycle_cause()
        if cause and moves_others and flags & ops.ASK_TO_MOVE:
            self.notify(calls[0][0], ("may_move", calls[0][0]))
            cause = None
        if cause:
            for row, _ in calls:
                self._by_row[row].note = {"reason": "recycled", "message": cause}
        if cause or flags & (ops.CARRYING | REPLAYING) == ops.CARRYING:
            self._each(RESET, calls, ops.STATE, HostedEnv.state)
        if cause:
            if all(hosted.has_all_its_state for hosted in self.envs):
                self._files.hand_over()
            self._process.retire(cause)
        self._each(RESET, calls, ops.BEGAN, HostedEnv.reset)
        self._children.look()
        if not flags & REPLAYING:
            for row, _ in calls:
                hosted = self._by_row[row]
                hosted.counts[RESETS] += not hosted.over
                if hosted.episode_began > self._replay_limit:
                    self._check_time([row], flags)
            self._files.settle()
        self._process.report()

    def _each(self, op: int, calls: Sequence[tuple[int, Any]], status: int, method: Any) -> None:
        cells = self._cells
        self._reply.close_blocks()
        for row, argument in calls:
            hosted = self._by_row[row]
            cells[STARTED] = started = monotonic_ns()
            cells[PLACE], cells[OP] = hosted.place, op
            if self._process.turn_to:
                self._process.turn_to(hosted.place)
            try:
                result = method(hosted, argument)
                if self._forked:
                    end_forked_child()
                if op != ops.GET and status != ops.STATE:
                    hosted.other_nanoseconds += monotonic_ns() - started
                self._reply.add(status, row, result)
            except Exception as error:
                if status == ops.STATE:  # The reset can do without.
                    notices.warn_trainer(f"env {row}'s state could not be saved: {faults.summarize(error, self._spec)}")
                else:
                    self._fail(row, error)

    def _fail(self, row: int, error: Exception) -> None:
        if self._forked:
            end_forked_child()
        if self._cells[OP] != ops.GET and (death := self._children.death()):
            faults.log(error, self._spec)
            self._process.end(Reason.CRASHED, death)
        self._reply.add(ops.RAISED, row, faults.serialize(error, self._spec))


def _ends(terminated: Any, truncated: Any) -> bool:
    try:
        return bool(terminated or truncated)
    except ValueError:  # One flag per agent: pass it on, as a local env would.
        return False


def end_forked_child() -> None:
    """A child that an env forked, and let return, would answer in the worker's place."""
    print("simd ended a process that the env forked, because it returned into the worker", file=sys.stderr)
    os._exit(1)
