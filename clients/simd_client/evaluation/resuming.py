"""Before a folder takes more episodes, a stored one shows whether the env and the policy are those that it holds."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from simd_client.errors import InstanceLost, RemoteError
from simd_client.evaluation import journals
from simd_client.evaluation.folder import BadEvaluationFolder, Folder
from simd_client.evaluation.journals import Played
from simd_client.evaluation.player import Job, Player
from simd_client.evaluation.policies import PolicyFailed
from simd_client.wire.trees import leaves

_CLOSE, _FAR = 1e-3, 5e-2
"""As shares of an action's largest number. The first allows for a batch's size, the second for half precision."""
_GO_ON = 'If it is the same policy, pass policy_id="any name", now and from now on. Otherwise use another `out`.'


def check_task(job: Job, folder: Folder, records: list[dict[str, Any]], has_policy_id: bool, player: Player) -> None:
    own = [record for record in records if record["task"] == player.order.name]
    own = [record for record in own if not record["error"]] or own
    if "start" not in own[0]:  # In format 1, the later episodes of an env that counts its resets may be wrong.
        own.reverse()
    # A function for success may have changed either way.
    rule = player.order.task.success
    for record in {(callable(rule) and one["success"]): one for one in reversed(own)}.values():
        stored = Played(record, journals.calls_in(folder.read_journal(record["task"], record["index"])))
        if problem := _problem(job, player, stored, has_policy_id):
            raise BadEvaluationFolder(
                f"{folder.path} cannot go on: in episode {record['index']} of {record['task']}, {problem}"
            )


def _problem(job: Job, player: Player, stored: Played, has_policy_id: bool) -> str | None:
    taken = dict(enumerate(map(journals.argument_of, stored.calls[1:])))
    first, answers = _replay(job, player, stored)
    difference, distances = stored.difference(first), _distances(answers, taken)
    is_far = np.median(distances) > _FAR
    if not difference and (max(distances) <= _CLOSE or (has_policy_id and not is_far)):
        return None
    second, answers_again = _replay(job, player, stored)  # What differs from itself cannot be checked.
    if difference and not first.difference(second):
        changed = "The env or the rules" if stored.calls else "The env, the rules or the policy"
        return f"{difference} is not as stored. {changed} have changed, so use another `out`."
    samples = max(_distances(answers, answers_again)) > _CLOSE
    if not (difference or samples):
        remedy = "It is another policy, so use another `out`." if is_far else _GO_ON
        return f"the policy's actions differ from the stored ones by up to {max(distances):.1%}. {remedy}"
    if has_policy_id:
        return None
    cause = "the policy samples" if samples and not (difference and stored.calls) else "the env does not repeat itself"
    return f"{cause}, so simd cannot check that this is the run that was begun. {_GO_ON}"


def _replay(job: Job, player: Player, stored: Played) -> tuple[Played, dict[int, Any]]:
    """Also the policy's answers, by the number of the step."""
    index, attempt = stored.outcome["index"], 0
    while True:
        try:
            with job.policy.episode(anew=attempt > 0) as ask:
                tally = player.begin(index, *player.reset(index))
                return player.replay(tally, stored.calls, ask, may_crash=bool(stored.outcome["error"]))
        except (RemoteError, InstanceLost, PolicyFailed) as error:
            player.drop_instance()
            if (attempt := attempt + 1) == job.attempts or getattr(error, "kills_all", False):
                raise (error.__cause__ or error) if isinstance(error, PolicyFailed) else error from None


def _distances(one: dict[int, Any], other: dict[int, Any]) -> list[float]:
    return [_distance(one[step], other[step]) for step in one.keys() & other.keys()] or [0.0]


def _distance(one: Any, other: Any) -> float:
    try:
        a, b = (np.concatenate([np.ravel(leaf) for leaf in leaves(both)]).astype(float) for both in (one, other))
    except (TypeError, ValueError):  # Not numbers.
        return float(repr(one) != repr(other))
    return float(np.abs(a - b).max() / max(np.abs(a).max(), np.abs(b).max(), 1e-3)) if a.shape == b.shape else math.inf
