"""The daemons that a command was pointed at, when there may be several."""

from collections.abc import Callable
from typing import Any, TypeVar

from simd.cli.common import complain
from simd.errors import SetupError
from simd_client.admin import Admin
from simd_client.daemons import autostart
from simd_client.daemons.address import DEFAULT_HOST, DEFAULT_PORT, is_unset, list_addresses
from simd_client.daemons.rest import TIMEOUT_SECONDS
from simd_client.daemons.survey import ANSWER_SECONDS, ask_all
from simd_client.errors import NotFound, SimdError

Json = dict[str, Any]
_Answer = TypeVar("_Answer")

ENDED = ("stopped", "failed")


class Hosts:
    def __init__(self, address: str | None, with_private: bool = True) -> None:
        """With no address: the default daemon, and those that this user's programs have started for themselves."""
        try:
            tokens: dict[str, str | None] = dict(autostart.running()) if with_private and is_unset(address) else {}
            if not tokens or autostart.listens(DEFAULT_HOST, DEFAULT_PORT):
                tokens = {**dict.fromkeys(list_addresses(address)), **tokens}
            self.several = len(tokens) > 1
            timeout = ANSWER_SECONDS if self.several else TIMEOUT_SECONDS
            self.admins = [Admin(one, token, timeout=timeout) for one, token in tokens.items()]
        except ValueError as error:
            raise SetupError(str(error)) from None
        self.failures: list[Json] = []
        """The hosts that did not answer the latest question, and why."""
        self._known: dict[Admin, list[Json]] = {}

    def ask(self, question: Callable[[Admin], _Answer], quiet: bool = False) -> dict[Admin, _Answer]:
        """The answers of those that answer. It is an error if none does."""
        if not self.several:
            return {self.admins[0]: question(self.admins[0])}
        answers, failures = ask_all(self.admins, question)
        self.failures = [{"host": admin.address, "error": str(error)} for admin, error in failures.items()]
        for admin, error in () if quiet and answers else failures.items():
            complain(f"skipping {admin.address}: {error}")
        if not answers:
            raise SimdError(f"none of the {len(self.admins)} hosts can be used")
        return answers

    def label(self, admin: Admin, instance: Json) -> Json:
        return {"host": admin.address, **instance} if self.several else instance

    def joined(self, lists: dict[Admin, list[Json]]) -> list[Json]:
        return [self.label(admin, item) for admin, items in lists.items() for item in items]

    def roomiest(self) -> Admin:
        if not self.several:
            return self.admins[0]
        statuses = self.ask(Admin.status)
        return max(statuses, key=lambda a: (statuses[a]["instance_room"] > 0, statuses[a]["memory"]["room_bytes"]))

    def take_stock(self) -> None:
        """Learns, once, which host has which instance."""
        if self.several and not self._known:
            self._known = self.ask(lambda admin: admin.instances(all=True))

    def holders_of_trainer(self, trainer_id: str) -> list[Admin]:
        if not self.several:
            return self.admins
        lists = self.ask(Admin.instances)
        holders = [admin for admin, live in lists.items() if trainer_id in (one["trainer"]["id"] for one in live)]
        if not holders:
            raise NotFound(f"no live instance has the trainer {trainer_id[:80]!r}; `simd ps` lists them")
        return holders

    def holder_of(self, prefix: str) -> Admin:
        """The daemon with the one instance whose id starts so. As on one host, live instances come first."""
        if not self.several:
            return self.admins[0]
        self.take_stock()
        for ended in (False, True):
            matches = {
                instance["id"]: admin
                for admin, instances in self._known.items()
                for instance in instances
                if prefix and instance["id"].startswith(prefix) and (instance["state"] in ENDED) == ended
            }
            if len(matches) > 1:
                names = [f"{instance_id} at {admin.address}" for instance_id, admin in matches.items()]
                raise SimdError(f"{prefix!r} could be any of {', '.join(names[:8])}")
            if matches:
                return next(iter(matches.values()))
        hosts = ", ".join(admin.address for admin in self._known)
        raise NotFound(f"no instance at {hosts} has an id that starts with {prefix[:80]!r}; `simd ps` lists them")
