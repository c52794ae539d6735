"""What became of one env's turn in a vector step, whether it stepped, reset or failed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from simd_client.core.session import Session
from simd_client.core.slots import Ticket, loss_note, result_nodes
from simd_client.errors import InstanceLost, SimdError
from simd_client.transport.calls import Reply
from simd_client.wire.link import Table
from simd_client.wire.simd_pb2 import RESET, STEP, STEP_AND_RESET


@dataclass
class Outcome:
    """The observation is the slot's latest."""

    info: dict[str, Any]
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    final: tuple[Any, dict[str, Any]] | None = None
    """The ended episode's last observation and info, if the env was reset in the same step."""
    error: Exception | None = None


def tickets_of(session: Session, table: Table) -> list[Ticket]:
    """A sprint's results in the general form."""
    tickets = [Ticket(slot, STEP) for slot in session.slots]
    for ticket, row in zip(tickets, table.rows):
        ticket.done, ticket.reply = True, Reply("", 0, table.layout, row[table.offset :])
    return tickets


def outcomes_of(session: Session, tickets: Sequence[Ticket]) -> list[Outcome]:
    outcomes = [_outcome(session, ticket) for ticket in tickets]
    # A truncated episode ends like any other, so where resets come in the same step, one is due now.
    due = [
        (outcome, Ticket(ticket.slot, RESET))
        for outcome, ticket in zip(outcomes, tickets)
        if ticket.op == STEP_AND_RESET and ticket.reply is None and outcome.error is None
    ]
    if due:
        finals = [(ticket.slot.observation(), outcome.info) for outcome, ticket in due]
        session.run([ticket for _, ticket in due])
        for (outcome, ticket), final in zip(due, finals):
            outcome.error = ticket.error
            if ticket.reply:
                outcome.final, outcome.info = final, _reset_info(session, ticket, ticket.reply)
    return outcomes


def _outcome(session: Session, ticket: Ticket) -> Outcome:
    reply = ticket.reply
    if reply is None:
        note = session.truncation_note(ticket)
        if note:
            return Outcome(note, truncated=True)
        loss = ticket.slot.loss if isinstance(ticket.error, InstanceLost) else None
        return Outcome({"simd": loss_note(loss)} if loss else {}, truncated=bool(loss), error=ticket.error)
    nodes = result_nodes(reply.layout)
    if len(nodes) == 2:
        return Outcome(_reset_info(session, ticket, reply))
    session.warn_of_placeholders(reply)
    reward, terminated, truncated, info = [node.read(reply.data) for node in nodes[1:]]
    if ticket.reset is None:
        return Outcome(info, reward, terminated, truncated, error=ticket.error)
    final = (nodes[0].read(reply.data), info)
    return Outcome(_reset_info(session, ticket, ticket.reset), reward, terminated, truncated, final)


def _reset_info(session: Session, ticket: Ticket, reply: Reply) -> dict[str, Any]:
    session.warn_of_placeholders(reply)
    info: dict[str, Any] = result_nodes(reply.layout)[1].read(reply.data)
    if ticket.survived:
        info["simd"] = loss_note(ticket.survived)
    return info


def raise_first_error(tickets: Sequence[Ticket], outcomes: Sequence[Outcome], results: Any) -> None:
    """Raises what went wrong, if anything did, with everything that went right attached."""
    failed = [(ticket.slot.index, outcome.error) for ticket, outcome in zip(tickets, outcomes) if outcome.error]
    if failed:
        error = failed[0][1]
        if isinstance(error, SimdError):
            error.results, error.indices = results, [index for index, _ in failed]
        raise error
