"""One episode as far as it has been played: its actions, what the rules make of their results, and its video."""

from __future__ import annotations

import contextlib
import math
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Callable

import numpy as np

from simd_client import job_folder
from simd_client.env import RemoteEnv
from simd_client.errors import SimdWarning
from simd_client.evaluation import actions
from simd_client.evaluation.tasks import REDUCTIONS, Episode, Rules, Task
from simd_client.success import reported_success, verdict_of
from simd_client.video import DEFAULT_FPS, VideoWriter, is_frame, side_by_side

USERS_FUNCTIONS = threading.RLock()
"""Held while a function for success, options, metrics or video runs, so that none need be thread-safe."""
_ACTION_REPEAT = "simd.worker.building.wrappers.ActionRepeat"


class Tally:
    def __init__(self, task: Task, rules: Rules, episode: Episode, env: RemoteEnv, observation: Any) -> None:
        """`env` has just been reset."""
        self.task, self._rules, self.episode, self.observation = task, rules, episode, observation
        self.chunk: int | None = env.metadata.get("action_chunk")
        self.limit: int | None = task.max_steps or _stated_limit(env)
        episode.action_space = env.action_space
        self.sent: list[Any] = []
        """The actions or chunks that have run."""
        self.pending: Any = None
        """What is to run next, until it has."""
        self.is_over = False
        self._reward = 0.0
        self._success: bool | None = None
        self._infos: list[dict[str, Any]] = []

    def plan(self, answer: Any) -> None:
        try:
            self.pending = actions.checked(answer, self.episode.action_space, self.chunk)
        except actions.BadAction as error:
            where = f"{self.episode.task}, episode {self.episode.index}, step {self.episode.step}"
            raise actions.BadAction(f"{where}: {error}") from None
        if self.chunk and self.limit:
            self.pending = actions.part_of(self.pending, 0, self.limit - self.episode.step)

    def step(self, env: RemoteEnv) -> None:
        self.observation, _, terminated, truncated, info = result = env.step(self.pending)
        self.sent.append(sent := self.pending)
        self.pending = None
        with USERS_FUNCTIONS:
            for reward, success in self._each_step(result):
                self.episode.step += 1
                self._reward += float(np.sum(reward))
                if success is not None or self._success is not None:
                    self._success = bool(success or (self._success and self.task.success != "last"))
                if success and self._rules.stop_on_success:  # The rest of the chunk was run, but does not count.
                    self.is_over = True
                    return
        self.is_over = bool(truncated or self.episode.step == self.limit or (terminated and not self.task.run_to_limit))
        if self.chunk and terminated and not self.is_over and info["chunk_steps"] < actions.length_of(sent):
            self.pending = actions.part_of(sent, info["chunk_steps"])

    def _each_step(self, result: tuple[Any, ...]) -> Iterator[tuple[Any, bool | None]]:
        info, judge = result[4], self.task.success
        rewards = info["chunk_rewards"][: info["chunk_steps"]] if self.chunk else [result[1]]
        if not (callable(judge) or self._rules.metrics):
            verdicts = info.get("chunk_success", [None] * len(rewards)) if self.chunk else [reported_success(info)]
            yield from zip(rewards, verdicts)
            return
        last = (result[0], rewards[-1], *result[2:4], actions.without_chunk_keys(info))
        for reward, step in zip(rewards, [*info.get("chunk_earlier_steps", ()), last]):
            if self._rules.metrics:
                self._infos.append(step[4])
            if not callable(judge):
                yield reward, reported_success(step[4])
                continue
            verdict = judge(*step[:3], step[3] or self.episode.step + 1 == self.limit, step[4])
            yield reward, bool(verdict_of(verdict) if isinstance(verdict, Mapping) else verdict)

    def outcome(self) -> dict[str, Any]:
        """An episode that is not over has failed in its next step."""
        if not self.is_over:
            return {"reward": self._reward, "steps": self.episode.step + 1}
        with USERS_FUNCTIONS:
            metrics = {name: self._metric(name, how) for name, how in (self._rules.metrics or {}).items()}
        return {"success": self._success, "reward": self._reward, "steps": self.episode.step, "metrics": metrics}

    def _metric(self, name: str, how: Any) -> float | None:
        if callable(how):
            value = how(self._infos)
        else:
            values = [info[name] for info in self._infos if info.get(name) is not None]
            if not all(np.size(one) == 1 and np.asarray(one).dtype.kind in "biuf" for one in values):
                raise TypeError(f"info[{name!r}] is not one number; give that metric a function of the episode's infos")
            value = REDUCTIONS[how](np.array(values, float).ravel()) if values else None
        return None if value is None else float(value)


def _stated_limit(env: RemoteEnv) -> int | None:
    """In actions. Some envs state their limit, and leave it to the caller to keep."""
    description = env._simd_session.instances.description
    assert description
    keeps_it = "TimeLimit" in description.wrappers
    try:
        limit = env._max_episode_steps
    except AttributeError as refusal:
        if keeps_it or "_max_episode_steps" not in (description.attributes or ()):
            return None
        raise ValueError(f"this env states a time limit that cannot be read, so pass max_steps. {refusal}") from None
    if not (isinstance(limit, (int, np.integer)) and limit > 0):
        return None
    is_repeated = not keeps_it and _ACTION_REPEAT in (description.wrapper_types or ())
    return math.ceil(limit / env.action_repeat) if is_repeated else int(limit)


class EpisodeVideo:
    """The frames that the policy saw in one episode."""

    def __init__(self, video: bool | Callable[[Any], Any], folder: Path | None) -> None:
        self._video = video
        self._writer = VideoWriter(job_folder.partial_path(folder).with_suffix(".mp4")) if video and folder else None

    def add(self, env: RemoteEnv, tally: Tally) -> None:
        if not self._writer:
            return
        with USERS_FUNCTIONS:
            frame = self._video(tally.observation) if callable(self._video) else side_by_side(tally.observation)
        if frame is None and self._video is True and env.render_mode == "rgb_array":
            frame = env.render()
        if frame is None:
            advice = 'its observations hold no picture. Build it with render_mode="rgb_array"'
            warnings.warn(f"there is no video of {tally.episode.task}: {advice}", SimdWarning, stacklevel=1)
        elif not is_frame(frame):
            raise ValueError(f"a video's frame is a uint8 array of height x width x 3, not one of {np.shape(frame)}")
        else:
            self._writer.add(frame, (env.metadata.get("render_fps") or DEFAULT_FPS) / (tally.chunk or 1))

    def finish(self) -> Path | None:
        if not (self._writer and self._writer.frames):
            return None
        self._writer.close()
        return self._writer.path

    def close(self) -> None:
        """Deletes it, unless it has gone to its place in the folder."""
        with contextlib.suppress(OSError):  # Ctrl-C reaches FFmpeg too.
            if unused := self.finish():
                unused.unlink(missing_ok=True)
