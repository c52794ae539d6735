"""Places instances on a list of hosts. Each daemon still admits or refuses; this only chooses whom to ask."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Dict, NamedTuple

from simd_client.daemons.survey import ANSWER_SECONDS, ask_statuses
from simd_client.errors import Batched, DaemonUnavailable, NoCapacity, SimdError, SimdWarning
from simd_client.making.recipe import Recipe
from simd_client.placement.lease import Lease, close_all, open_all
from simd_client.text import format_size


class Need(NamedTuple):
    """Of one instance, in bytes."""

    ram: int
    vram: int = 0


class Offer(NamedTuple):
    room: float
    """In any unit that all offers share."""
    most: float
    """Instances."""


def instances_that_fit(status: Mapping[str, Any], need: Need, figure: str = "room_bytes") -> float:
    """By a daemon's status. The fraction tells which of two hosts is nearer to full."""
    fit: float = status["memory"][figure] / max(need.ram, 1)
    cards = [gpu[figure] for gpu in status["gpus"]]
    if need.vram and cards and None not in cards:
        fit = min(fit, sum(card // need.vram for card in cards))
    return fit


def divide(count: int, offers: Sequence[Offer]) -> list[int] | None:
    """Shares in proportion to room, or None if the offers do not add up to `count`.

    Each instance goes where that leaves the most room per instance. So, whatever one instance turns out to
    need, these shares fit if any do.
    """
    shares = [0] * len(offers)
    for _ in range(count):
        willing = [i for i, offer in enumerate(offers) if shares[i] < math.floor(offer.most)]
        if not willing:
            return None
        shares[max(willing, key=lambda i: offers[i].room / (shares[i] + 1))] += 1
    return shares


Statuses = Dict[str, Dict[str, Any]]

_RECHECK_SECONDS = 0.5
_RELEASE_SECONDS = 4.0
# Room that is about to be freed is worth a moment even to a request that would not wait.
_FREEING_SECONDS = 5.0


class HostList:
    single_host = False

    def __init__(self, recipe: Recipe) -> None:
        if recipe.grpc_address or os.environ.get("SIMD_GRPC_ADDRESS"):
            raise ValueError(
                "grpc_address and SIMD_GRPC_ADDRESS name one gateway, so they cannot go with several hosts"
            )
        self._wait: float = recipe.limits.get("wait", 0.0)
        # The waiting is done here, with nothing held, so that two trainers never each hold half of what they need.
        self.recipe = dataclasses.replace(recipe, limits={**recipe.limits, "wait": 0})
        self._needs: dict[str, Need] = {}
        self._surveyed: set[str] = set()
        self._skipped: set[str] = set()

    def place(self, rows: Sequence[int], owner: str) -> list[Lease]:
        count, give_up = len(rows), time.monotonic() + self._wait
        while True:
            statuses = self._survey(list(self.recipe.addresses))
            refusals: dict[str, SimdError] = {}
            leases = self._attempt(rows, owner, statuses, refusals)
            if leases:
                return leases
            never = not self._fits_on_empty_hosts(count, statuses)
            freeing = any(status["instances"].get("stopping") for status in statuses.values())
            if never or time.monotonic() >= give_up + (_FREEING_SECONDS if freeing else 0):
                advice = "It would not fit on empty hosts either." if never else "Pass `wait` to wait for room."
                lines = [self._describe(address, statuses, refusals) for address in self.recipe.addresses]
                heading = f"no room for {count} x {self.recipe.env} on {len(lines)} hosts. {advice}"
                raise NoCapacity("\n  ".join([heading, *lines]))
            time.sleep(_RECHECK_SECONDS)

    def close(self, wait: float) -> None:
        pass

    def _attempt(
        self, rows: Sequence[int], owner: str, statuses: Statuses, refusals: dict[str, SimdError]
    ) -> list[Lease]:
        """Leases for all, or for none. What one host refuses is offered to the others."""
        held: list[Lease] = []
        most = dict.fromkeys(statuses, len(rows))
        try:
            while True:
                offers = [self._offer(address, statuses[address], most[address]) for address in statuses]
                shares, waiting = divide(len(rows), offers), iter(rows)
                if shares is None:
                    close_all(held, _RELEASE_SECONDS)
                    return []
                asked = {
                    address: Lease(
                        self.recipe.host(address), self.recipe, list(itertools.islice(waiting, share)), owner
                    )
                    for address, share in zip(statuses, shares)
                    if share
                }
                failures = open_all(list(asked.values()), tolerate=(NoCapacity, DaemonUnavailable))
                for address, lease in asked.items():
                    if lease not in failures:
                        held.append(lease)
                        rows = sorted(set(rows) - set(lease.rows))
                        self._needs[address] = Need(lease.reserved_ram, lease.reserved_vram)
                if not failures:
                    return held
                for address, lease in asked.items():
                    if lease in failures:
                        refusals[address] = failures[lease]
                        most[address] = self._after_refusal(address, len(lease.rows), failures[lease])
                statuses = self._survey(list(statuses))
        except BaseException:
            close_all(held)
            raise

    def _after_refusal(self, address: str, share: int, error: SimdError) -> int:
        """The most to ask of that host from now on."""
        if isinstance(error, DaemonUnavailable):
            self._skip(address, error)
            return 0
        if self._needs:
            self._needs.setdefault(address, max(self._needs.values()))
        return share - 1

    def _offer(self, address: str, status: dict[str, Any], most: int) -> Offer:
        # What another host needed is a guide to this one's share, but no reason not to ask.
        room = instances_that_fit(status, self._needs.get(address) or max(self._needs.values(), default=Need(1)))
        return Offer(room, min(most, status["instance_room"], room if address in self._needs else most))

    def _fits_on_empty_hosts(self, count: int, statuses: Statuses) -> bool:
        if self._skipped:  # One of them may come back.
            return True
        return count <= sum(
            min(
                int(instances_that_fit(status, self._needs.get(address, Need(1)), "budget_bytes")),
                status["instance_room"] + sum(status["instances"].values()),
            )
            for address, status in statuses.items()
        )

    def _survey(self, addresses: list[str]) -> Statuses:
        answers, failures = ask_statuses(addresses, self._ask)
        if not answers:
            raise DaemonUnavailable("\n  ".join(["none of the hosts answers:", *map(str, failures.values())]))
        for address, error in failures.items():
            self._skip(address, error)
        self._skipped -= set(addresses) - set(failures)
        return answers

    def _ask(self, address: str) -> dict[str, Any]:
        with self.recipe.host(address).connect(ANSWER_SECONDS) as connection:
            if address not in self._surveyed:
                self._note_declared_need(address, connection.request("GET", "/v1/envs")["envs"])
                self._surveyed.add(address)
            return dict(connection.request("GET", "/v1/status"))

    def _note_declared_need(self, address: str, envs: list[dict[str, Any]]) -> None:
        entry = next((env for env in envs if env["name"] == self.recipe.env), {})
        if entry.get("batched") and not self.recipe.batch:  # Before its envs are counted as instances.
            raise Batched(f"{self.recipe.env} has `batched = true`, so only a vector env can drive it")
        ram, vram = (max(entry.get(f"{name}_bytes") or 0, self.recipe.declared(name)) for name in ("memory", "vram"))
        if ram:
            self._needs[address] = Need(ram, vram)

    def _skip(self, address: str, error: SimdError) -> None:
        if address not in self._skipped:
            self._skipped.add(address)
            warnings.warn(f"skipping the host {address}: {error}", SimdWarning, stacklevel=2)

    def _describe(self, address: str, statuses: Statuses, refusals: dict[str, SimdError]) -> str:
        if address not in statuses:
            return f"{address}: {'unreachable' if address in self._skipped else 'listed twice'}"
        status, need = statuses[address], self._needs.get(address)
        free = f"{format_size(status['memory']['room_bytes'])} of RAM is free"
        if need:
            each = format_size(need.ram) + (f" and {format_size(need.vram)} of VRAM" if need.vram else "")
            fit = min(int(instances_that_fit(status, need)), status["instance_room"])
            refused = f". It said: {refusals[address]}" if address in refusals else ""
            return f"{address}: room for {fit} at {each} each; {free}{refused}"
        return (
            f"{address}: {refusals.get(address, free)}; resources.max_instances allows {status['instance_room']} more"
        )
