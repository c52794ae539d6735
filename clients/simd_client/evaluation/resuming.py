"""Before a folder takes more episodes, a stored one shows whether the env and the policy are those that it holds."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from simd_client.core.journal import Entry
from simd_client.errors import InstanceLost, RemoteError
from simd_client.evaluation import journals
from simd_client.evaluation.folder import BadEvaluationFolder, Folder
from simd_client.evaluation.player import Job, Player
from simd_client.evaluation.policies import PolicyFailed
from simd_client.wire.trees import leaves

_CLOSE, _FAR = 1e-3, 5e-2
"""As shares of an action's largest number. The first allows for a batch's size, the second for half precision."""
_GO_ON = 'If it is the same policy, pass policy_id="any name", now and from now on. Otherwise use another `out`.'


class _Played(NamedTuple):
    outcome: dict[str, Any]
    calls: list[Entry]
    answers: dict[int, Any]
    """By the number of the step."""


def check_task(job: Job, folder: Folder, records: list[dict[str, Any]], has_policy_id: bool, player: Player) -> None:
    own = [record for record in records if record["task"] == player.order.name and not record["error"]]
    if "start" not in own[0]:  # In format 1, the later episodes of an env that counts its resets may be wrong.
        own.reverse()
    # A function for success may have changed either way.
    rule = player.order.task.success
    for record in {(callable(rule) and one["success"]): one for one in reversed(own)}.values():
        calls = journals.calls_in(folder.read_journal(record["task"], record["index"]))
        stored = _Played(record, calls, dict(enumerate(map(journals.argument_of, calls[1:]))))
        if problem := _problem(job, player, stored, has_policy_id):
            raise BadEvaluationFolder(
                f"{folder.path} cannot go on: in episode {record['index']} of {record['task']}, {problem}"
            )


def _problem(job: Job, player: Player, stored: _Played, has_policy_id: bool) -> str | None:
    first = _replay(job, player, stored)
    difference, distances = _difference(stored, first), _distances(first, stored)
    is_far = np.median(distances) > _FAR
    if not difference and (max(distances) <= _CLOSE or (has_policy_id and not is_far)):
        return None
    second = _replay(job, player, stored)  # What differs from itself cannot be checked.
    if difference and not _difference(first, second):
        changed = "The env or the rules" if stored.calls else "The env, the rules or the policy"
        return f"{difference} is not as stored. {changed} have changed, so use another `out`."
    samples = max(_distances(first, second)) > _CLOSE
    if not (difference or samples):
        remedy = "It is another policy, so use another `out`." if is_far else _GO_ON
        return f"the policy's actions differ from the stored ones by up to {max(distances):.1%}. {remedy}"
    if has_policy_id:
        return None
    cause = "the policy samples" if samples and not (difference and stored.calls) else "the env does not repeat itself"
    return f"{cause}, so simd cannot check that this is the run that was begun. {_GO_ON}"


def _replay(job: Job, player: Player, stored: _Played) -> _Played:
    """The policy is asked, but the stored actions are taken, if there are any."""
    index = stored.outcome["index"]
    answers: dict[int, Any] = {}
    for _ in range(job.attempts - 1):
        with contextlib.suppress(RemoteError, InstanceLost):
            start = player.reset(index)
            break
    else:
        start = player.reset(index)
    tally = player.begin(index, *start)
    try:
        with job.policy.episode() as ask:
            while not tally.is_over and (len(tally.sent) in stored.answers or not stored.calls):
                if tally.pending is None:
                    tally.plan(ask(tally.observation, tally.episode))
                    answers[len(tally.sent)] = tally.pending
                    if stored.calls:
                        tally.plan(stored.answers[len(tally.sent)])
                tally.step(player.env)
    except RemoteError:
        player.drop_instance()
        return _Played(tally.outcome(), [], answers)
    except PolicyFailed as failure:
        raise failure.__cause__ or failure from None
    return _Played(tally.outcome(), journals.calls_in(journals.journal_of(player.env)), answers)


def _difference(one: _Played, other: _Played) -> str | None:
    def figures(played: _Played) -> dict[str, float]:
        own = {name: played.outcome.get(name) for name in ("steps", "success", "reward")}
        return {
            name: math.nan if one is None else one for name, one in {**played.outcome.get("metrics", {}), **own}.items()
        }

    before, after = figures(one), figures(other)
    changed = (name for name in before if not np.isclose(before[name], after.get(name, math.nan), equal_nan=True))
    # An info may hold a clock or a process id.
    path = journals.first_difference(one.calls, other.calls, with_infos=False) or next(changed, None)
    return path and f"the {path}"


def _distances(one: _Played, other: _Played) -> list[float]:
    steps = one.answers.keys() & other.answers.keys()
    return [_distance(one.answers[step], other.answers[step]) for step in steps] or [0.0]


def _distance(one: Any, other: Any) -> float:
    try:
        a, b = (np.concatenate([np.ravel(leaf) for leaf in leaves(both)]).astype(float) for both in (one, other))
    except (TypeError, ValueError):  # Not numbers.
        return float(repr(one) != repr(other))
    return float(np.abs(a - b).max() / max(np.abs(a).max(), np.abs(b).max(), 1e-3)) if a.shape == b.shape else math.inf
