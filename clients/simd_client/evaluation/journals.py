"""What an episode's journal says of that episode, without whatever led up to it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from simd_client.checkpoints import save_episode
from simd_client.core.call_log import Entry
from simd_client.core.saving import Saved
from simd_client.env import RemoteEnv
from simd_client.errors import SimdError
from simd_client.wire import digests, ops
from simd_client.wire.objects import PLAIN


def journal_of(env: RemoteEnv) -> bytes | None:
    try:
        return save_episode(env)
    except SimdError:  # The episode was lost, or outgrew it.
        return None


def calls_in(journal: bytes | None) -> list[Entry]:
    """The reset, and then each step."""
    entries = list(Saved.from_bytes(journal).entries(0)) if journal else []
    resets = [place for place, entry in enumerate(entries) if entry.op == ops.RESET]
    return [entry for entry in entries[resets[-1] :] if entry.op in (ops.RESET, ops.STEP)] if resets else []


def argument_of(call: Entry) -> Any:
    return call.as_block(0).values(PLAIN)[0]


def observations_differ(one: Entry, other: Entry) -> bool:
    return any(path.startswith("observation") for path in one.differences(other))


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
