"""A finished episode is played again, to tell whether the seed alone decides it, and whether a folder may go on."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from simd_client.core.call_log import Entry
from simd_client.core.saving import Saved
from simd_client.errors import InstanceLost, RemoteError, SimdError
from simd_client.evaluation.order import History, is_same_start, start_of
from simd_client.evaluation.player import Player, journal_of
from simd_client.evaluation.policies import Ask, PolicyFailed
from simd_client.evaluation.results import BadEvaluationFolder, read_journal
from simd_client.evaluation.tally import Tally
from simd_client.wire import digests, ops
from simd_client.wire.objects import PLAIN
from simd_client.wire.trees import leaves

_CLOSE, _FAR = 1e-3, 5e-2
"""As shares of an action's largest number. The first allows for a batch's size, the second for half precision."""
_GO_ON = 'If it is the same policy, pass policy_id="any name", now and from now on. Otherwise use another `out`.'


def calls_in(journal: bytes | None) -> list[Entry]:
    """The reset, and then each step."""
    entries = list(Saved.from_bytes(journal).entries(0)) if journal else []
    resets = [place for place, entry in enumerate(entries) if entry.op == ops.RESET]
    return [entry for entry in entries[resets[-1] :] if entry.op in (ops.RESET, ops.STEP)] if resets else []


def argument_of(call: Entry) -> Any:
    return call.as_block(0).values(PLAIN)[0]


class Played(NamedTuple):
    outcome: dict[str, Any]
    calls: list[Entry]

    def difference(self, other: Played, with_reset_info: bool = False) -> str | None:
        """Observations and flags must be equal. Rewards need only be close: Push-T's vary in their last bit.

        Infos count through the outcome, since one may hold a clock or a process id.
        """
        if self.outcome.get("error") and other.calls:  # A replay that fails has no calls.
            return "the error"
        for number, (own, theirs) in enumerate(zip(self.calls, other.calls)):
            for path in own.differences(theirs):
                is_lenient = digests.is_in_info(path) and (number or not with_reset_info)
                if not (is_lenient or path.startswith("reward")):
                    return f"the {path} of {f'step {number}' if number else 'the reset'}"
        before, after = self._figures(), other._figures()
        changed = (name for name in before if not np.isclose(before[name], after.get(name, math.nan), equal_nan=True))
        return next((f"the {name}" for name in changed), None)

    def _figures(self) -> dict[str, float]:
        own = {name: self.outcome.get(name) for name in ("steps", "success", "reward")}
        figures = {**own, **self.outcome.get("metrics", {})}
        return {name: math.nan if one is None else one for name, one in figures.items()}


def _replay(player: Player, tally: Tally, stored: Played, ask: Ask | None = None) -> tuple[Played, dict[int, Any]]:
    """Takes the stored actions, or without any the policy's. Also returns what the policy answered, by step."""
    answers: dict[int, Any] = {}
    endings = (InstanceLost, RemoteError) if stored.outcome.get("error") else (RemoteError,)
    try:
        while not tally.is_over and (number := len(tally.sent)) != len(stored.calls) - 1:
            if tally.pending is None and ask:
                tally.plan(ask(tally.observation, tally.episode))
                answers[number] = tally.pending
            if stored.calls:
                tally.plan(argument_of(stored.calls[number + 1]))
            tally.step(player.env)
    except endings:
        player.drop_instance()
        return Played(tally.outcome(), []), answers
    return Played(tally.outcome(), calls_in(journal_of(player.env))), answers


def seed_decides(player: Player) -> bool | None:
    """Plays the task's sample again, out of order. None if the starts that were seen are too alike to tell."""
    order, instance = player.order, player.instance
    assert order.sample and instance
    (index, outcome, journal), starts = order.sample, dict(order.starts)
    other = next((other for other, start in starts.items() if not is_same_start(start, starts[index])), None)
    if other is None:
        return None
    sample, instance.history = Played(outcome, calls_in(journal)), History(order.evidence)
    try:
        # Whatever a counter's period, it is unlikely to give one start twice, and then another twice.
        for again in (other, other, index, index):
            observation, info = player.env.reset(**order.reset_arguments(again))
            if not is_same_start(start_of(observation), starts[again]):
                return False
        played = _replay(player, player.begin(index, observation, info), sample)[0]
    except SimdError:
        player.drop_instance()
        return False
    return bool(played.calls) and not sample.difference(played, with_reset_info=True)


def check_resume(player: Player) -> None:
    """Before a folder takes more episodes, a stored one shows whether its env and policy are still the same."""
    results, task = player.job.results, player.order.name
    assert results.folder
    own = [record for record in results.records if record["task"] == task]
    own = [record for record in own if not record["error"]] or own
    if "start" not in own[0]:  # In format 1, the later episodes of an env that counts its resets may be wrong.
        own.reverse()
    # A function for success may have changed either way.
    rule = player.order.task.success
    for record in {(callable(rule) and one["success"]): one for one in reversed(own)}.values():
        stored = Played(record, calls_in(read_journal(results.folder, task, record["index"])))
        if problem := _problem(player, stored, has_policy_id=results.settings["policy_id"] is not None):
            where = f"episode {record['index']} of {task}"
            raise BadEvaluationFolder(f"{results.folder} cannot go on: in {where}, {problem}")


def _problem(player: Player, stored: Played, has_policy_id: bool) -> str | None:
    taken = dict(enumerate(map(argument_of, stored.calls[1:])))
    first, answers = _replay_with_policy(player, stored)
    difference, distances = stored.difference(first), _distances(answers, taken)
    is_far = np.median(distances) > _FAR
    if not difference and (max(distances) <= _CLOSE or (has_policy_id and not is_far)):
        return None
    second, answers_again = _replay_with_policy(player, stored)  # What differs from itself cannot be checked.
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


def _replay_with_policy(player: Player, stored: Played) -> tuple[Played, dict[int, Any]]:
    index, attempt = stored.outcome["index"], 0
    while True:
        try:
            with player.job.policy.episode(anew=attempt > 0) as ask:
                return _replay(player, player.begin(index, *player.reset(index)), stored, ask)
        except (RemoteError, InstanceLost, PolicyFailed) as error:
            player.drop_instance()
            if (attempt := attempt + 1) == player.job.attempts or getattr(error, "kills_all", False):
                raise (error.__cause__ or error) if isinstance(error, PolicyFailed) else error from None


def _distances(one: dict[int, Any], other: dict[int, Any]) -> list[float]:
    return [_distance(one[step], other[step]) for step in one.keys() & other.keys()] or [0.0]


def _distance(one: Any, other: Any) -> float:
    try:
        a, b = (np.concatenate([np.ravel(leaf) for leaf in leaves(both)]).astype(float) for both in (one, other))
    except (TypeError, ValueError):  # Not numbers.
        return float(repr(one) != repr(other))
    return float(np.abs(a - b).max() / max(np.abs(a).max(), np.abs(b).max(), 1e-3)) if a.shape == b.shape else math.inf
