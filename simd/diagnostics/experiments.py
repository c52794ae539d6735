"""The experiments that `simd check` makes on an env."""

import contextlib
import dataclasses
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import psutil
from gymnasium.vector.utils import concatenate, create_empty_array

import simd_client
from simd.config.models import EnvConfig, WrapperConfig
from simd.diagnostics.common import Finding
from simd.worker import rehearsal
from simd_client.core.session import Session
from simd_client.env import RemoteEnv
from simd_client.making.recipe import Recipe
from simd_client.vector import AutoresetMode, RemoteVectorEnv
from simd_client.wire import digests

SEED = 0
FEW_STEPS = 5


@dataclass
class Subject:
    name: str
    keywords: dict[str, Any]
    """As for `make`."""
    actions: list[Any] = field(default_factory=list)
    prefers_frames: bool = True

    @property
    def admin(self) -> simd_client.Admin:
        return simd_client.Admin(self.keywords["address"], self.keywords["token"])

    def make(self) -> RemoteEnv:
        session = self._session(1)
        return RemoteEnv(session, session.lease())

    def make_vec(self, count: int) -> RemoteVectorEnv:
        session = self._session(count)
        return RemoteVectorEnv(session, session.lease(), AutoresetMode.NEXT_STEP)

    def _session(self, count: int) -> Session:
        recipe = Recipe.from_keywords(self.name, {**self.keywords, "on_crash": "replay", "envs_per_process": 1})
        recipe.prefer_rgb_array = self.prefers_frames
        return Session(recipe, count)

    def load(self, data: bytes, **keywords: Any) -> Any:
        with expecting_a_replay():
            return simd_client.load(data, **self.keywords, **keywords)

    def play_a_little(self, env: RemoteEnv, seed: int | None) -> list[tuple[str, rehearsal.Fingerprint]]:
        return rehearsal.play(env, seed, self.actions[:FEW_STEPS])


@contextlib.contextmanager
def expecting_a_replay() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(has replayed|could not be carried)", simd_client.SimdWarning)
        yield


Record = Sequence[tuple[str, digests.Fingerprint]]

# Two runs of an env with little randomness can agree by chance, and something else would get the blame.
_MOST_REPEATS = 3


class Comparison(NamedTuple):
    changed: list[str]
    """Each place, such as "step 3, in reward", where the runs differ though the reference repeats."""
    noise: set[str]
    """The keys of infos that no run repeats."""
    unrepeatable: str = ""
    """Where the reference itself does not repeat, beyond its infos."""


def compare(reference: Record, other: Record, repeat: Callable[[], Record], at_least: int = 0) -> Comparison:
    """`repeat` runs the reference again. It is called `at_least` so often, and then while a difference is left."""
    changed, noise = list(_differences(reference, other)), set[str]()
    for count in range(_MOST_REPEATS):
        if not changed and count >= at_least:
            break
        try:
            again = repeat()
        except simd_client.ReplayFailed as error:
            return Comparison([], noise, error.difference or str(error))
        for call, path in _differences(reference, again):
            if not digests.is_in_info(path):
                return Comparison([], noise, f"{call}, in {path}")
            noise.add(path)
        changed = [(call, path) for call, path in changed if path not in noise]
    return Comparison([f"{call}, in {path}" for call, path in changed], noise)


def _differences(reference: Record, other: Record) -> Iterator[tuple[str, str]]:
    """Runs that differ in length have differed before that, in when an episode ended."""
    for (call, expected), (_, found) in zip(reference, other, strict=False):
        yield from ((call, path) for path in digests.differences(expected, found))


def same_as_direct(served: Record, run_directly: Callable[[], Record]) -> Finding:
    subject, found = "same as direct", compare(run_directly(), served, run_directly, at_least=1)
    if found.unrepeatable:
        detail = f"this env is not deterministic: two direct runs with one seed differ at {found.unrepeatable}"
        remedy = "Draw random numbers from the env's np_random, and have reset() restore all state."
        return Finding(subject, "warning", detail, remedy)
    if found.changed:
        detail = f"simd changed it: {_MOST_REPEATS + 1} direct runs agree, but simd's differs at {found.changed[0]}"
        remedy = "Try template = false, private_home = false or more `threads`. If none helps, it is a bug in simd."
        return Finding(subject, "failed", detail, remedy)
    if found.noise:
        varying = ", ".join(sorted(found.noise))
        return Finding(subject, "ok", f"equal to a direct run but for {varying}, which direct runs vary too")
    return Finding(subject, "ok", f"all {len(served)} results equal a direct run's, bit for bit")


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
    psutil.Process(before["pid"]).kill()
    try:
        with expecting_a_replay():
            env.step(subject.actions[0])
        outcome = "went on with the episode"
    except simd_client.SimulatorCrashed:
        subject.play_a_little(env, SEED)
        outcome = "began a new episode"
    return Finding("recovery", "ok", f"after SIGKILL, a new process {outcome} in {time.monotonic() - began:.1f} s")


SHARING = "envs_per_process"
_SHARED_STEPS = 20
_TIMING_SECONDS = 0.1
_WORTHWHILE_GAIN = 1.2


def step_seconds(env: RemoteEnv | RemoteVectorEnv, choose: Callable[[], Any], at_least: int = 3) -> float:
    """The median, which leaves out a busy host's hiccups and a vector env's resets. `choose` gives an action."""
    timings: list[float] = []
    give_up = time.monotonic() + _TIMING_SECONDS
    while len(timings) < at_least or time.monotonic() < give_up:
        action, began = choose(), time.perf_counter()
        result = env.step(action)
        timings.append(time.perf_counter() - began)
        if isinstance(env, RemoteEnv) and any(result[2:4]):
            env.reset()
    return statistics.median(timings)


def _batch(space: Any, actions: list[Any]) -> Any:
    empty: Any = create_empty_array(space, len(actions))
    return concatenate(space, actions, empty)


class Sharing:
    """Takes a vector env with a process for each env."""

    def __init__(self, subject: Subject, apart: RemoteVectorEnv) -> None:
        self._subject, self._count, space = subject, apart.num_envs, apart.single_action_space
        self._actions = [_batch(space, [action] * self._count) for action in subject.actions[:_SHARED_STEPS]]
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
                seconds_together = step_seconds(together, lambda: self._actions[0])
        except simd_client.ReplayFailed:
            shared = [("the reset", {})]
        except simd_client.SimdError as error:
            self.setting = 1
            return Finding(SHARING, "absent", f"keep to 1: {str(error).splitlines()[0]}")
        found = compare(self._apart, shared, self._play_apart_again)
        if found.unrepeatable:
            return Finding(SHARING, "absent", "it cannot be told whether sharing changes an env that does not repeat")
        if found.changed:
            self.setting = 1
            detail = f"keep to 1: its data change when it shares a process, first at {found.changed[0]}"
            return Finding(SHARING, "warning", detail, "Draw from the env's np_random, and keep no state in globals.")
        gain = self._count * seconds_alone / seconds_together
        self.setting = "auto" if gain >= _WORTHWHILE_GAIN else 1
        advice = 'use "auto" for more envs than cores' if self.setting == "auto" else "keep to 1"
        figures = f"a process makes {gain:.1f} times as many steps with {self._count} envs as with one"
        return Finding(SHARING, "ok", f"{advice}: {figures}, and the data are the same")

    def _play_apart_again(self) -> Record:
        with self._subject.load(self._saved) as again:
            return self._play(again)


SKIPPING = "skip_unseen_frames"
_WITHOUT_SKIPPING, _WITH_SKIPPING = "simd.drawing", "simd.skipping"
_USUAL_CHUNK, _TIMED_CHUNKS = 8, 7


def skipping_entries(env: EnvConfig) -> dict[str, EnvConfig]:
    """The env with skipping off and on, for the private daemon's config."""
    chunk = env.action_chunk or (None if env.skip_unseen_frames and env.action_repeat > 1 else _USUAL_CHUNK)
    drawing = env.model_copy(update={"action_chunk": chunk, "skip_unseen_frames": False})
    wrappers = [*env.wrappers, WrapperConfig(name="simd.worker.rehearsal:SkipWitness")]
    skipping = drawing.model_copy(update={"skip_unseen_frames": True, "wrappers": wrappers})
    return {_WITHOUT_SKIPPING: drawing, _WITH_SKIPPING: skipping}


def judge_skipping(subject: Subject, env: EnvConfig) -> tuple[Finding, float | None]:
    """With the gain, if a frame was skipped. The worker itself compares both ways, and warns if they differ."""
    seconds = []
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for name in (_WITHOUT_SKIPPING, _WITH_SKIPPING):
            with dataclasses.replace(subject, name=name).make() as timed:
                timed.reset(seed=SEED)
                seconds.append(step_seconds(timed, timed.action_space.sample, _TIMED_CHUNKS))
                has_skipped = name == _WITH_SKIPPING and timed.get_wrapper_attr("has_skipped_a_frame")
    refusals = [str(one.message) for one in heard if str(one.message).startswith(SKIPPING)]
    if refusals or not has_skipped:
        why = refusals[0] if refusals else "nothing was skipped: it drew no frame that simd could leave out"
        return Finding(SKIPPING, "warning" if env.skip_unseen_frames else "absent", why), None
    chunk, gain = skipping_entries(env)[_WITH_SKIPPING].action_chunk, seconds[0] / seconds[1]
    steps = f"chunks of {chunk}" if chunk else f"repeats of {env.action_repeat}"
    return Finding(SKIPPING, "ok", f"the results are the same, and {steps} run {gain:.1f} times as fast"), gain
