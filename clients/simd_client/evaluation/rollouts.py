"""Whole trajectories, made again from the journals of an evaluation's folder."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from simd_client.checkpoints import session_for
from simd_client.core.call_log import Entry
from simd_client.core.saving import Saved
from simd_client.env import RemoteEnv
from simd_client.errors import InstanceLost, RemoteError, ReplayFailed
from simd_client.evaluation import actions
from simd_client.evaluation.player import journal_of
from simd_client.evaluation.replays import argument_of, calls_in
from simd_client.evaluation.results import read_journal
from simd_client.making import options
from simd_client.pool import Pool, check_count, in_background
from simd_client.wire.trees import map_leaves


@dataclasses.dataclass(repr=False)
class Rollout:
    """Lists with an entry for each step. `observations` and `infos` begin with the reset's, and so have one more."""

    task: str
    index: int
    seed: int
    success: bool | None
    observation_space: Any
    action_space: Any
    """Of a single action."""
    observations: list[Any] = dataclasses.field(default_factory=list)
    infos: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    actions: list[Any] = dataclasses.field(default_factory=list)
    rewards: list[Any] = dataclasses.field(default_factory=list)
    terminations: list[bool] = dataclasses.field(default_factory=list)
    truncations: list[bool] = dataclasses.field(default_factory=list)
    """The last is true also where the evaluation ended the episode."""


def regenerate(
    folder: Path, wanted: list[dict[str, Any]], parallel: int | None, own: dict[str, Any] | None, given: dict[str, Any]
) -> Iterator[Rollout]:
    """In order, with no more in memory than there are instances. `own` are the keywords of this program's run."""
    keywords = {**{name: value for name, value in (own or {}).items() if name in options.ALL - {"kwargs"}}, **given}
    allow_pickle, environment = keywords.pop("allow_pickle", own is not None), keywords.pop("environment", None)

    def make(saved: Saved, **keywords: Any) -> RemoteEnv:
        session = session_for(saved, keywords, allow_pickle, environment)
        return RemoteEnv(session, session.lease())

    with contextlib.closing(Pool(keywords, make)) as pool:
        pool.size = count = pool.cores if parallel is None else check_count("parallel", parallel)
        under_way: deque[Future[Rollout]] = deque()
        for task, group in itertools.groupby(wanted, lambda episode: episode["task"]):
            episodes = list(group)
            saved = Saved.from_bytes(_journal(folder, task, episodes[0]["index"]))
            for episode in episodes:
                if len(under_way) == count:
                    yield under_way.popleft().result()
                under_way.append(in_background(_regenerate, pool, saved, folder, episode))
        while under_way:
            yield under_way.popleft().result()


def _journal(folder: Path, task: str, index: int) -> bytes:
    if journal := read_journal(folder, task, index):
        return journal
    raise ReplayFailed(f"{folder} has no journal of episode {index} of {task}")


def _regenerate(pool: Pool, saved: Saved, folder: Path, episode: dict[str, Any]) -> Rollout:
    task, index = episode["task"], episode["index"]
    instance = pool.acquire(saved, lambda one: (one.history or 0) <= index)
    for passed in range(instance.history or 0, index):  # The env may count its resets.
        calls = calls_in(read_journal(folder, task, passed))
        arguments = argument_of(calls[0]) if calls else {"seed": episode["seed"] - index + passed}
        with contextlib.suppress(RemoteError, InstanceLost):  # As it may have in the run. The results are checked.
            instance.env.reset(**arguments)
    rollout = _play(instance.env, episode, calls_in(_journal(folder, task, index)))
    instance.history = index + 1
    pool.release(instance)
    return rollout


def _unbatched(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _unbatched(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_unbatched, space))
    if isinstance(space, spaces.Box):
        return spaces.Box(space.low[0], space.high[0], dtype=space.dtype)
    return space[0] if isinstance(space, spaces.MultiDiscrete) else space


def _play(env: RemoteEnv, episode: dict[str, Any], calls: list[Entry]) -> Rollout:
    """A chunk's actions go one by one, so that each frame is drawn."""
    chunk, (observation, info) = env.metadata.get("action_chunk"), env.reset(**argument_of(calls[0]))
    facts = [episode[name] for name in ("task", "index", "seed", "success")]
    facts += [env.observation_space, _unbatched(env.action_space) if chunk else env.action_space]
    played, ends = Rollout(*facts), [0]
    played.observations, played.infos = [observation], [info]
    for sent in map(argument_of, calls[1:]):
        sent = actions.checked(sent, env.action_space, chunk)
        for place in range(actions.length_of(sent) if chunk else 1)[: episode["steps"] - len(played.actions)]:
            step = env.step(actions.part_of(sent, place, place + 1) if chunk else sent)
            played.actions.append(map_leaves(operator.itemgetter(place), sent) if chunk else sent)
            played.infos.append(actions.without_chunk_keys(step[4]))
            for own, value in zip((played.observations, played.rewards, played.terminations, played.truncations), step):
                own.append(value)
            if step[2] or step[3]:
                break
        ends.append(len(played.actions))
    played.truncations[-1] |= not played.terminations[-1]
    # A last chunk may have run on past the episode's end, and its frame may not have been drawn.
    again = calls_in(journal_of(env))
    differ = (path for call, end in zip(calls[:-1], ends) if again for path in call.differences(again[end]))
    is_same = np.isclose(sum(map(np.sum, played.rewards)), episode["reward"], rtol=1e-4, equal_nan=True)
    if not is_same or any(path.startswith("observation") for path in differ):
        raise ReplayFailed(f"episode {played.index} of {played.task} did not give its stored results again")
    return played
