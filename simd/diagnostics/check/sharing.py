"""Several instances at once: a process for each, and then one for all."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from gymnasium.vector.utils import concatenate, create_empty_array

import simd_client
from simd.diagnostics.check.comparison import Record, compare
from simd.diagnostics.check.subject import SEED, Subject
from simd.diagnostics.findings import Finding
from simd.worker import rehearsal
from simd_client.vector import RemoteVectorEnv

SUBJECT = "envs_per_process"
_STEPS = 20
_TIMING_SECONDS, _FEWEST_TIMINGS = 0.1, 3
_WORTHWHILE_GAIN = 1.2


def step_seconds(step: Callable[[], object]) -> float:
    """The median, which leaves out resets and a busy host's hiccups."""
    timings: list[float] = []
    give_up = time.monotonic() + _TIMING_SECONDS
    while len(timings) < _FEWEST_TIMINGS or time.monotonic() < give_up:
        began = time.perf_counter()
        step()
        timings.append(time.perf_counter() - began)
    return statistics.median(timings)


def _batch(space: Any, actions: list[Any]) -> Any:
    empty: Any = create_empty_array(space, len(actions))
    return concatenate(space, actions, empty)


class Sharing:
    """Takes a vector env with a process for each env."""

    def __init__(self, subject: Subject, apart: RemoteVectorEnv) -> None:
        self._subject, self._count, space = subject, apart.num_envs, apart.single_action_space
        self._actions = [_batch(space, [action] * self._count) for action in subject.actions[:_STEPS]]
        apart.reset(seed=SEED)
        # Going on from one checkpoint makes even an env that draws from an unseeded generator comparable.
        self._saved = simd_client.save(apart)
        self._apart = self._play(apart)
        self.setting: int | str | None = None

    def _play(self, envs: RemoteVectorEnv) -> Record:
        results = (dict(zip(rehearsal.STEP_PARTS, envs.step(actions), strict=True)) for actions in self._actions)
        return [(f"step {number}", rehearsal.fingerprint(result)) for number, result in enumerate(results, 1)]

    def judge(self, seconds_alone: float) -> Finding:
        """Starts instances, so the vector env should be closed by now."""
        try:
            with self._subject.load(self._saved, envs_per_process=self._count, on_crash="raise") as together:
                shared = self._play(together)
                seconds_together = step_seconds(lambda: together.step(self._actions[0]))
        except simd_client.ReplayFailed:
            shared = [("the reset", {})]
        except simd_client.SimdError as error:
            self.setting = 1
            return Finding(SUBJECT, "absent", f"keep to 1: {str(error).splitlines()[0]}")
        found = compare(self._apart, shared, self._play_apart_again)
        if found.unrepeatable:
            return Finding(SUBJECT, "absent", "it cannot be told whether sharing changes an env that does not repeat")
        if found.changed:
            self.setting = 1
            detail = f"keep to 1: its data change when it shares a process, first at {found.changed[0]}"
            return Finding(SUBJECT, "warning", detail, "Draw from the env's np_random, and keep no state in globals.")
        gain = self._count * seconds_alone / seconds_together
        self.setting = "auto" if gain >= _WORTHWHILE_GAIN else 1
        advice = 'use "auto" for more envs than cores' if self.setting == "auto" else "keep to 1"
        figures = f"a process makes {gain:.1f} times as many steps with {self._count} envs as with one"
        return Finding(SUBJECT, "ok", f"{advice}: {figures}, and the data are the same")

    def _play_apart_again(self) -> Record:
        with self._subject.load(self._saved) as again:
            return self._play(again)
