"""One question to several daemons at once."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, TypeVar

from simd_client.errors import SimdError

ANSWER_SECONDS = 5.0
"""How long one silent host may hold up the rest."""

_Host = TypeVar("_Host")
_Answer = TypeVar("_Answer")


def ask_all(
    hosts: Sequence[_Host], question: Callable[[_Host], _Answer]
) -> tuple[dict[_Host, _Answer], dict[_Host, SimdError]]:
    """The answers and the failures, each in the order of `hosts`."""
    answers, failures = {}, {}
    with ThreadPoolExecutor(max(len(hosts), 1), "simd-ask") as pool:
        for host, attempt in [(host, pool.submit(question, host)) for host in hosts]:
            try:
                answers[host] = attempt.result()
            except SimdError as error:
                failures[host] = error
    return answers, failures
