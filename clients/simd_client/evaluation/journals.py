"""What an episode's journal says of that episode, without whatever led up to it."""

from __future__ import annotations

from typing import Any

from simd_client.checkpoints import save_episode
from simd_client.core import digests
from simd_client.core.journal import Entry, as_block
from simd_client.core.saving import Saved
from simd_client.env import RemoteEnv
from simd_client.errors import SimdError
from simd_client.wire import ops
from simd_client.wire.objects import PLAIN


def journal_of(env: RemoteEnv) -> bytes | None:
    try:
        return save_episode(env)
    except SimdError:  # The episode was lost, or outgrew it.
        return None


def calls_in(journal: bytes | None) -> list[Entry]:
    """The reset, and then each step."""
    entries = Saved.from_bytes(journal).entries(0) if journal else []
    resets = [place for place, entry in enumerate(entries) if entry.op == ops.RESET]
    return [entry for entry in entries[resets[-1] :] if entry.op in (ops.RESET, ops.STEP)] if resets else []


def argument_of(call: Entry) -> Any:
    return as_block(call, 0).values(PLAIN)[0]


def difference(one: Entry, other: Entry) -> str | None:
    """The path of the first value in which their results differ."""
    if one[4:] == other[4:]:
        return None
    return digests.first_difference(one.status, one.result_layout, one.digest, other.result_layout, other.digest)


def first_difference(one: list[Entry], other: list[Entry], with_infos: bool) -> str | None:
    for number, pair in enumerate(zip(one, other)):
        path = difference(*pair)
        if path and (with_infos or path.startswith(("observation", "reward", "terminated", "truncated"))):
            return f"{path} of {f'step {number}' if number else 'the reset'}"
    return None
