"""The short cut for a lockstep step on the local transport, while every instance is well.

It writes to each link and reads from each, with no record of the calls. If anything is out of the ordinary
(an episode ends, a reply is slow or large, a worker is gone) the hub takes the calls over where they stand.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic
from typing import Callable

from simd_client.wire.link import NO_SIGPIPE, PACKET_BYTES, RESULT, Link, Table, packet_head

TICK_SECONDS = 0.25


class LinkSprint:
    def __init__(self, links: list[Link], linger: int, take_over: Callable[[float, list[bytes | None]], None]) -> None:
        self._links, self._linger, self._take_over = links, linger, take_over
        self._sends = [link.socket.send for link in links]
        # Waiting for the last call first usually means sleeping once, not once for each reply.
        self._receives = [link.socket.recv for link in reversed(links)]
        self._head, self._layout = b"\xff", b""
        self._packets: list[bytes] = []
        self._started = 0.0

    def start(self, op: int, layout: bytes, rows: Sequence[bytes]) -> bool:
        head = packet_head(op | self._linger, layout, len(rows[0]))
        if head is None:
            return False
        self._packets, self._started = [], monotonic()
        for send, row in zip(self._sends, rows):
            try:  # noqa: SIM105
                send(head + row, NO_SIGPIPE)
            except ConnectionError:
                pass  # Reading will show it too.
        return True

    def finish(self) -> Table | None:
        packets, give_up = self._packets, monotonic() + TICK_SECONDS
        try:
            if self._linger:
                self._links[-1].linger()
            for receive in self._receives:
                packets.append(receive(PACKET_BYTES))
                if monotonic() > give_up:  # Only the hub keeps deadlines.
                    return None
            if not packets[0].startswith(self._head):
                _, layout, data = self._links[-1].parse(packets[0])
                self._head, self._layout = packet_head(RESULT, layout, len(data)) or b"\xff", layout
        except OSError:
            return None
        head = self._head
        for packet in packets:
            if not packet.startswith(head):
                return None
        return Table(self._layout, packets[::-1], len(head))

    def shared_table(self) -> Table | None:
        """After `finish` gave no table: one of views of the shared memory, if size was all that stood in its way."""
        if len(self._packets) < len(self._links) or not all(self._packets):
            return None
        replies = [link.parse(packet) for link, packet in zip(self._links, reversed(self._packets))]
        _, first, _ = replies[0]
        plain = all(code == RESULT and layout == first for code, layout, _ in replies)
        return Table(first, [data for _, _, data in replies], 0) if plain else None

    def hand_over(self) -> None:
        unread: list[bytes | None] = [None] * (len(self._links) - len(self._packets))
        self._take_over(self._started, [*unread, *self._packets[::-1]])
