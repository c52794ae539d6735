"""What an episode's journal says of that episode, without whatever led up to it."""

from __future__ import annotations

from typing import Any

from simd_client.checkpoints import save_episode
from simd_client.core.journal import Entry
from simd_client.core.saving import Saved
from simd_client.env import RemoteEnv
from simd_client.errors import SimdError
from simd_client.wire import digests, ops
from simd_client.wire.objects import PLAIN

_CLOCK = "info['episode']['t']"  # Of Monitor and RecordEpisodeStatistics.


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


def difference(one: Entry, other: Entry) -> str | None:
    """The path of the first value in which their results differ."""
    return next((path for path in one.differences(other) if path != _CLOCK), None)


def first_difference(one: list[Entry], other: list[Entry], with_infos: bool) -> str | None:
    for number, pair in enumerate(zip(one, other)):
        path = difference(*pair)
        if path and (with_infos or not digests.is_in_info(path)):
            return f"{path} of {f'step {number}' if number else 'the reset'}"
    return None
