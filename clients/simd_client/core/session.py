"""Numbered calls to a set of envs, and what to do when an instance is lost. Every kind of env uses this."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

from simd_client.core.description import Description
from simd_client.core.instances import Holdings
from simd_client.core.slots import HOPELESS_REASONS, Slot, Ticket, error_for, loss_note
from simd_client.daemons.host import Host
from simd_client.errors import InstanceLost, SimdError, SimdWarning
from simd_client.recipe import Recipe
from simd_client.transport import forks
from simd_client.transport.calls import FINAL_REASONS, Call, Reply, Sprint
from simd_client.wire.decoding import decode, plan_for
from simd_client.wire.encoding import encode
from simd_client.wire.limits import too_large
from simd_client.wire.ops import NEED_AN_EPISODE, OBSERVING, STEPPING
from simd_client.wire.simd_pb2 import RESET, SET, STEP, Loss

# The daemon's restart budget usually ends a crash loop first.
_MOST_ATTEMPTS = 25


class Session:
    def __init__(self, recipe: Recipe, count: int) -> None:
        if not isinstance(count, (int, np.integer)):
            raise TypeError(f"the number of envs must be a whole number, not {count!r}")
        if count < 1:
            raise ValueError(f"the number of envs must be at least 1, not {count}")
        self.recipe = recipe
        self.slots = [Slot(index) for index in range(count)]
        self.used = False
        self._begin()
        forks.watch(self)

    def _begin(self) -> None:
        self.lock = threading.RLock()
        self.holdings = Holdings(self.recipe, self.slots)
        self.finished: list[Ticket] | None = None
        """If it is a list, tickets join it in the order in which they finish."""
        self._pending: dict[int, Ticket] = {}
        self._number = 0
        self.closed = self.interrupted = self._borrowed = False
        self.catch_up: Callable[[], None] | None = None
        """Set while a sprint is under way, to be called before any other call is made."""
        self._sprint: Sprint | None = None
        self._warned_of: set[str] = set()

    def lease(self) -> Description:
        try:
            return self.holdings.fill(self.slots)
        except BaseException:
            self.holdings.close(wait=False)
            raise

    def borrow(self, host: Host, instance_id: str) -> None:
        """Uses an operator's instance, which this session neither owns nor replaces."""
        self._borrowed = True
        self.slots[0].host, self.slots[0].instance_id = host, instance_id

    def run(self, tickets: Sequence[Ticket]) -> None:
        """Sends the calls, and returns once each has a reply or an error."""
        with self.lock:
            self.submit(tickets)
            self.wait(tickets)

    def wait(self, tickets: Sequence[Ticket]) -> None:
        self.recover()
        for ticket in tickets:
            while not ticket.done:
                self.pump()

    def submit(self, tickets: Sequence[Ticket]) -> None:
        self._settle()
        self.send(tickets)

    def send(self, tickets: Sequence[Ticket]) -> None:
        self.used, self._sprint = True, None
        try:
            self._send(tickets)
        except BaseException:
            self.interrupted = True
            raise

    def sprint(self) -> Sprint | None:
        """The transport's short cut to all envs, if it has one and nothing stands in its way."""
        self._settle()
        if self._sprint is None and self.holdings.transport and not self._pending:
            # An attached env's own deadlines travel with each call, which a sprint does not carry.
            plain = not (self._borrowed and self.recipe.limits)
            if plain and all(slot.host and not (slot.loss or slot.must_rewrite or slot.adrift) for slot in self.slots):
                self._sprint = self.holdings.carrier().sprint([slot.instance_id or "" for slot in self.slots])
        return self._sprint

    def _settle(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("this env is closed")
        if self.interrupted:
            self.recover()
        if self.catch_up:
            self.catch_up()

    def pump(self) -> None:
        """Waits for at least one reply."""
        try:
            retries: list[Ticket] = []
            for reply in self.holdings.carrier().collect():
                ticket = self._pending[reply.number] if reply.more else self._pending.pop(reply.number)
                if reply.failure is None:
                    self._accept(ticket, reply)
                elif self._reject(ticket, reply):
                    retries.append(ticket)
            if not self._pending and not any(slot.host for slot in self.slots):
                self.holdings.disconnect()  # Its daemon is gone, and the next may be reached another way.
            if retries:
                self._send(retries)
        except BaseException:
            self.interrupted = True
            if self.closed:
                raise ClosedEnvironmentError("this env was closed during the call") from None
            raise

    def recover(self) -> None:
        """After Ctrl-C no bookkeeping can be trusted. A fresh transport cannot yield a stale reply."""
        if self.interrupted:
            self.holdings.disconnect()
            for ticket in self._pending.values():
                self._finish(ticket, SimdError("the call was interrupted, and its result is lost"))
            self._pending.clear()
            for slot in self.slots:
                slot.adrift = True
            self.catch_up = self._sprint = None
            self.interrupted = False

    def _send(self, tickets: Sequence[Ticket]) -> None:
        homeless = [t for t in tickets if t.slot.host is None and t.op not in NEED_AN_EPISODE]
        if homeless:
            try:
                self.holdings.fill([ticket.slot for ticket in homeless])
            except SimdError as error:
                for ticket in homeless:
                    self._finish(ticket, error)
        calls: list[Call] = []
        for ticket in tickets:
            slot = ticket.slot
            if ticket.done:
                continue
            if slot.loss is not None and ticket.op in NEED_AN_EPISODE:
                self._finish(ticket, error_for(slot.loss, slot.instance_id))
            elif slot.host is None:
                self._finish(ticket, ResetNeeded("call reset() first: a forked or copied env starts afresh"))
            elif slot.adrift and ticket.op in STEPPING:
                self._finish(ticket, ResetNeeded("call reset() first: a call was interrupted, and its result is lost"))
            else:
                self._add_calls(ticket, slot.host, calls)
        if calls:
            self.holdings.carrier().submit(calls, eager=self.finished is not None)

    def _add_calls(self, ticket: Ticket, host: Host, calls: list[Call]) -> None:
        slot = ticket.slot
        if slot.must_rewrite:
            slot.must_rewrite = False
            for layout, data in slot.written.values():
                self._add_calls(Ticket(slot, SET, layout, data), host, calls)
        if ticket.op == RESET:
            keywords = dict(ticket.argument or {})
            keywords["seed"] = slot.seed_for_reset(keywords.get("seed"))
            try:
                ticket.layout, ticket.data = encode(keywords)
            except (TypeError, ValueError) as error:
                self._finish(ticket, error)
                return
        size = len(ticket.layout) + len(ticket.data)
        if size > host.daemon["max_message_bytes"]:
            self._finish(ticket, too_large(size, host.daemon["max_message_bytes"]))
            return
        self._number += 1
        self._pending[self._number] = ticket
        timeout = 0.0
        if self._borrowed:  # A leased instance was given these when it was spawned.
            timeout = self.recipe.limits.get("step_timeout" if ticket.op == STEP else "reset_timeout", 0.0)
        calls.append(Call(slot.instance_id or "", self._number, ticket.op, ticket.layout, ticket.data, timeout))

    def _accept(self, ticket: Ticket, reply: Reply) -> None:
        if ticket.reply is None:
            ticket.reply = reply
        else:
            ticket.reset = reply
        if ticket.op in OBSERVING:
            ticket.slot.observed = (reply.layout, reply.data)
            if ticket.op == RESET:
                ticket.slot.loss, ticket.slot.adrift = None, False
        elif ticket.op == SET and ticket.argument:
            ticket.slot.written.pop(ticket.argument, None)  # The order of the writes may matter.
            ticket.slot.written[ticket.argument] = (ticket.layout, ticket.data)
        if not reply.more:
            ticket.done = True
            if self.finished is not None:
                self.finished.append(ticket)

    def _reject(self, ticket: Ticket, reply: Reply) -> bool:
        """Records a failure, and says whether to send the call again."""
        slot, loss = ticket.slot, reply.failure
        assert loss is not None
        if not isinstance(loss, Loss):
            self._finish(ticket, error_for(loss, reply.instance))
            return False
        self._record_loss(slot, loss)
        resetting = ticket.op == RESET or ticket.reply is not None
        rewrite = ticket.op == SET and not ticket.argument
        safe = not loss.in_call and (resetting or ticket.op not in NEED_AN_EPISODE) and not rewrite
        possible = loss.reason not in HOPELESS_REASONS and not (self._borrowed and loss.reason in FINAL_REASONS)
        ticket.attempts += 1
        if possible and ticket.attempts < _MOST_ATTEMPTS and (safe or (resetting and self.truncates)):
            if resetting:
                warnings.warn(loss.message, SimdWarning, stacklevel=2)
                ticket.op, ticket.survived = RESET, loss
            return True
        self._finish(ticket, error_for(loss, reply.instance))
        return False

    def _record_loss(self, slot: Slot, loss: Loss) -> None:
        slot.loss, slot.must_rewrite = loss, bool(slot.written)
        if self._borrowed and loss.reason == "daemon_lost":
            self._borrowed = False  # The operator's instance went with the daemon.
        if loss.reason not in FINAL_REASONS or loss.reason in HOPELESS_REASONS or self._borrowed:
            return
        lease = slot.lease
        for other in self.slots:
            if other is slot or (loss.reason == "daemon_lost" and lease and other.lease is lease):
                other.host, other.lease, other.loss = None, None, loss

    def _finish(self, ticket: Ticket, error: Exception) -> None:
        ticket.done, ticket.error = True, error
        if self.finished is not None:
            self.finished.append(ticket)

    @property
    def truncates(self) -> bool:
        return self.recipe.on_crash == "truncate"

    def value(self, ticket: Ticket) -> Any:
        """The ticket's result, or its error raised."""
        if ticket.error:
            raise ticket.error
        assert ticket.reply
        self.warn_of_placeholders(ticket.reply)
        return decode(ticket.reply.layout, ticket.reply.data)

    def will_truncate(self, ticket: Ticket) -> bool:
        """Whether this is a failed step that is to pass for a truncated one."""
        lost = isinstance(ticket.error, InstanceLost)
        return self.truncates and lost and ticket.op != RESET and ticket.slot.observed is not None

    def truncation_note(self, ticket: Ticket) -> dict[str, Any] | None:
        """The info of such a step. This warns too."""
        loss = ticket.slot.loss
        if loss is None or not self.will_truncate(ticket):
            return None
        warnings.warn(f"{loss.message} The episode is truncated.", SimdWarning, stacklevel=4)
        return {"simd": loss_note(loss)}

    def warn_of_placeholders(self, reply: Reply) -> None:
        for name in plan_for(reply.layout).placeholders:
            if name not in self._warned_of:
                self._warned_of.add(name)
                message = f"{self.recipe.env} returned a {name}, which cannot travel; a Placeholder stands for it"
                warnings.warn(message, SimdWarning, stacklevel=4)

    def close(self, wait: bool = True) -> None:
        self.closed = True
        self.holdings.close(wait)

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self.close(wait=False)
        except Exception:  # The interpreter may be half gone, contextlib included.
            pass

    def before_fork(self) -> bool:
        if not self.holdings.uses_grpc:
            return True
        if self._borrowed or not self.lock.acquire(blocking=False):
            return False
        try:
            self.recover()
            idle = not (self._pending or self.catch_up)
            if idle:
                self.holdings.disconnect()
            return idle
        finally:
            self.lock.release()

    def after_fork_in_child(self) -> None:
        self.holdings.abandon()
        for slot in self.slots:
            slot.instance_id = slot.host = slot.lease = slot.loss = slot.observed = None
        closed = self.closed
        self._begin()
        self.closed = closed
