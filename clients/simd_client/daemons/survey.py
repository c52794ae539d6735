"""Asks daemons: several at once, or one that has answered before whether it is still there."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, NamedTuple, TypeVar

from simd_client.daemons.host import Host
from simd_client.errors import DaemonUnavailable, SimdError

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


def naming_host(address: object, error: SimdError) -> SimdError:
    """The same error, with a message that says which of several hosts it came from."""
    if address and str(address) not in str(error):
        error.set_message(f"at {address}: {error}")
    return error


def ask_statuses(
    hosts: Sequence[_Host], ask: Callable[[_Host], dict[str, Any]]
) -> tuple[dict[_Host, dict[str, Any]], dict[_Host, SimdError]]:
    """The status of each daemon, under the first of its names, and the error of each host that is down."""
    answers, failures = ask_all(hosts, ask)
    for host, error in failures.items():
        if not isinstance(error, DaemonUnavailable):  # A wrong token is a mistake, not an outage.
            raise naming_host(host, error)
    first_names = {status["daemon"]["id"]: host for host, status in reversed(answers.items())}
    return {host: status for host, status in answers.items() if host in first_names.values()}, failures


class Absence(NamedTuple):
    cause: str
    is_final: bool
    """The daemon has gone. Otherwise the way to it may be all that is broken."""


def absence(host: Host) -> Absence | None:
    """None if the daemon is still there."""
    try:
        answer = host.health()
    except SimdError as error:
        # A tunnel that is down refuses too, but the daemon's own port does so only once the daemon has ended.
        refused = isinstance(error.__context__, ConnectionRefusedError) and host.daemon.get("is_direct", True)
        return Absence(str(error), refused)
    return None if answer["id"] == host.daemon["id"] else Absence(f"the daemon at {host.address} has restarted", True)
