"""Where an evaluation's next instance goes, and how many cores there are for them."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from typing import Any, Callable, TypeVar

from simd_client.admin import Admin
from simd_client.daemons import autostart
from simd_client.daemons.address import is_unset, list_addresses, names_ray
from simd_client.daemons.survey import ANSWER_SECONDS, ask_all
from simd_client.errors import DaemonUnavailable, NoCapacity, SimdWarning

_Started = TypeVar("_Started")


class Hosts:
    """Instances come and go one by one, so it spreads them itself: in proportion to each host's cores."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self._keywords, self._addresses = keywords, list_addresses(keywords.get("address"))
        self._held: Counter[str | None] = Counter()
        self._lock = threading.Lock()
        self._cores: dict[str | None, int] = {None: self._cores_of_one()} if len(self._addresses) == 1 else {}
        """By address; None where the keywords say which."""
        if not self._cores:
            self._survey()

    @property
    def cores(self) -> int:
        return sum(self._cores.values())

    def _status(self, address: str | None) -> dict[str, Any]:
        return Admin(address, self._keywords.get("token"), self._keywords.get("ca_file"), ANSWER_SECONDS).status()

    def _cores_of_one(self) -> int:
        if names_ray(self._addresses[0]):
            return self._room_on_ray()
        address = self._keywords.get("address")
        if is_unset(address) and not self._keywords.get("grpc_address"):
            autostart.choose(may_start=True)
        try:
            return int(self._status(address)["cpus"])
        except DaemonUnavailable:  # The first start says so, or waits for it.
            return 1

    def _room_on_ray(self) -> int:
        import ray

        from simd_client.placement.ray.reservation import join

        join(self._addresses[0])
        free, each = ray.available_resources(), {"CPU": 1, **(self._keywords.get("ray_resources") or {})}
        return max(int(min((free.get(name, 0) / amount for name, amount in each.items() if amount), default=1)), 1)

    def _survey(self) -> None:
        statuses, failures = ask_all(self._addresses, self._status)
        for address, error in failures.items():
            if not (statuses and isinstance(error, DaemonUnavailable)):
                raise type(error)(f"at {address}: {error}")
            warnings.warn(f"skipping the host {address}: {error}", SimdWarning, stacklevel=2)
        # Two names for one daemon would count its cores twice.
        self._cores = dict(
            {status["daemon"]["id"]: (name, status["cpus"]) for name, status in statuses.items()}.values()
        )

    def start(self, make: Callable[[dict[str, Any]], _Started]) -> tuple[_Started, str | None]:
        """Gives `make` the keywords for one host after another, until one has room. `release` that one later."""
        untried = list(self._cores)
        refusals: list[Exception] = []
        while untried:
            with self._lock:
                address = min(untried, key=lambda address: self._held[address] / self._cores[address])
                self._held[address] += 1
            untried.remove(address)
            try:
                return make({**self._keywords, "address": address} if address else self._keywords), address
            except BaseException as error:
                self.release(address)
                if not isinstance(error, (NoCapacity, DaemonUnavailable)):
                    raise
                refusals.append(error)
        raise next((error for error in refusals if isinstance(error, NoCapacity)), refusals[0])

    def release(self, address: str | None) -> None:
        with self._lock:
            self._held[address] -= 1
