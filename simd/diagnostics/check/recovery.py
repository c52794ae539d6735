"""Whether an env comes back: from a reset, from a kill, and exactly, by replay."""

import time
from typing import Any

import numpy as np
import psutil

import simd_client
from simd.diagnostics.check.comparison import Record, compare
from simd.diagnostics.check.subject import SEED, Subject, expecting_a_replay
from simd.diagnostics.findings import Finding
from simd.worker import rehearsal
from simd_client.env import RemoteEnv

_EPISODES_AHEAD = 4
_SMALLEST_IMAGE_SIDE = 8
_NO_REPEAT = 'Keep clocks and unseeded draws out of its results, or use on_crash="replay_or_truncate".'
_HOOKS = "Give the env, or the wrapper that keeps the state, simd_get_state() and simd_set_state(state)."


def is_image(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3
    return is_array and value.size > 0 and sorted(value.shape)[1] >= _SMALLEST_IMAGE_SIDE


def first_frame(env: RemoteEnv, renders: bool) -> Finding:
    """Takes an env that has stepped. A camera that lags shows those steps after one reset, but not after another."""
    images: set[str] = set()

    def look() -> rehearsal.Fingerprint:
        seen = {"observation": env.reset(seed=SEED)[0], "frame": env.render() if renders else None}
        return rehearsal.fingerprint(seen, lambda path, value: images.add(path) if is_image(value) else None)

    first, second, third = look(), look(), look()
    if not images:
        return Finding("first frame", "absent", "this env has no pictures")
    changed = {path for path in first if first[path] != second.get(path)}
    if not changed:
        return Finding("first frame", "ok", "after a reset it shows nothing of the episode before")
    if second != third or changed - images:
        return Finding("first frame", "absent", "it cannot be told, since resets with one seed differ")
    detail = f"after a reset, {min(changed)} still shows the episode before"
    return Finding("first frame", "warning", detail, "Have reset() advance or redraw the cameras before it reads them.")


class Replay:
    """Takes an env that has had an episode, so that what it keeps from one to the next can show."""

    def __init__(self, subject: Subject, env: RemoteEnv) -> None:
        self._subject = subject
        subject.play_a_little(env, None)
        self._saved = simd_client.save(env, check=False)
        self._future = self._play_on(env)

    def _play_on(self, env: RemoteEnv) -> Record:
        return [call for _ in range(_EPISODES_AHEAD) for call in rehearsal.play(env, None, self._subject.actions)]

    def _play_on_in_a_twin(self) -> Record:
        with expecting_a_replay(), self._subject.load(self._saved) as twin:
            state = twin._simd_session.envs[0]
            self._left_out, self._took_history = state.left_out, state.journal.states > 1
            return self._play_on(twin)

    def judge(self, is_deterministic: bool = True) -> Finding:
        """Starts instances, so the env should be closed by now."""
        try:
            found = compare(self._play_on_in_a_twin(), self._future, self._play_on_in_a_twin)
        except simd_client.ReplayFailed as error:
            return Finding("replay", "warning", f"not exact: {error.difference or str(error).rstrip('.')}", _NO_REPEAT)
        if difference := found.unrepeatable or next(iter(found.changed), ""):
            detail = f"a replay would pass for exact, but a later episode then differs, at {difference}"
            return Finding("replay", "warning", detail, _HOOKS if is_deterministic else _NO_REPEAT)
        if not is_deterministic:
            return Finding("replay", "warning", "not known to be exact, since two direct runs differ", _NO_REPEAT)
        if self._left_out:
            detail = f"not known to be exact: these may change and cannot be carried: {', '.join(self._left_out)}"
            return Finding("replay", "warning", detail, _HOOKS)
        detail = f"exact in a later episode, and so are the {_EPISODES_AHEAD} that follow it"
        if self._took_history:
            remedy = f"A recycle cannot carry all its state, and a replay must end within replay_limit. {_HOOKS}"
            return Finding("replay", "ok", f"{detail}, by running its history", remedy)
        return Finding("replay", "ok", detail)


def kill(subject: Subject, env: RemoteEnv) -> Finding:
    env.reset(seed=SEED)
    before, began = subject.admin.instance(str(env.instance_id)), time.monotonic()
    worker = psutil.Process(before["pid"])
    worker.kill()
    try:
        with expecting_a_replay():
            env.step(subject.actions[0])
        outcome = "went on with the episode"
    except simd_client.SimulatorCrashed:
        subject.play_a_little(env, SEED)
        outcome = "began a new episode"
    return Finding("recovery", "ok", f"after SIGKILL, a new process {outcome} in {time.monotonic() - began:.1f} s")
