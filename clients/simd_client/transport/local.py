"""Drives workers directly, on the daemon's own host. The gateway is such a client too.

The daemon hands over a link to each worker, and says when one dies or is replaced. Deadlines are kept here,
outside the worker; the daemon does the killing.
"""

from __future__ import annotations

import contextlib
import math
import os
import secrets
import select
import socket
from collections import deque
from collections.abc import Iterable
from time import monotonic

from simd_client.daemons import tokens
from simd_client.errors import DaemonUnavailable, MessageTooLarge
from simd_client.transport.calls import FINAL_REASONS, Call, Reply, daemon_lost
from simd_client.transport.sprint import TICK_SECONDS, LinkSprint
from simd_client.wire import control
from simd_client.wire.encoding import Buffer
from simd_client.wire.link import EPISODE_OVER, ERROR, LINGER, PACKET_BYTES, Link
from simd_client.wire.ops import NEED_AN_EPISODE, STEPPING
from simd_client.wire.simd_pb2 import RESET, STEP, STEP_AND_RESET, Error, Loss, Op

_DAEMON_PATIENCE_SECONDS = 10.0
_NO_WAIT = int(socket.MSG_DONTWAIT)


class _Channel:
    """One instance's calls. The first of `queue` is the only one that can be in flight."""

    def __init__(self, instance: str) -> None:
        self.instance = instance
        self.queue: deque[Call] = deque()
        self.link: Link | None = None
        self.generation = 0
        self.step_timeout = self.reset_timeout = math.inf
        self.in_flight = False
        self.deadline = math.inf
        self.loss: Loss | None = None
        self.loss_told = False
        self.sprinted: tuple[float, bytes | None] | None = None
        """When a sprint sent the next call, and its reply if the sprint took that too."""

    def timeout(self, call: Call) -> float:
        own = self.step_timeout if call.op in STEPPING else self.reset_timeout
        return call.timeout if 0 < call.timeout < own else own


class Hub:
    """Not thread-safe, except that one thread may `poll` while another does the rest."""

    def __init__(self, path: str, daemon_id: str, token: str, owner: str, may_linger: bool = True) -> None:
        self._daemon = _connect(path, daemon_id, token, owner)
        self._epoll = select.epoll()
        self._epoll.register(self._daemon, select.EPOLLIN)
        self._channels: dict[str, _Channel] = {}
        self._by_fd: dict[int, _Channel] = {}
        self._replies: list[Reply] = []
        self._lockstep: list[_Channel] = []
        self._eager, self._linger, self._cores = False, 0, len(os.sched_getaffinity(0)) if may_linger else 0
        self._next_tick = 0.0
        self._pinged_at = math.inf
        self._gone: Loss | None = None
        self.unanswered = 0

    def submit(self, calls: Iterable[Call], eager: bool = False) -> None:
        touched = self._lockstep = []
        for call in calls:
            channel = self._channels.get(call.instance) or self._attach(call.instance)
            channel.queue.append(call)
            touched.append(channel)
        self.unanswered += len(touched)
        self._eager, self._linger = eager, LINGER if len(self._channels) < self._cores else 0
        for channel in touched:
            self._advance(channel)

    def sprint(self, instances: list[str]) -> LinkSprint | None:
        """A short cut to these instances, if all are linked and at rest."""
        channels = [self._channels[instance] for instance in instances if instance in self._channels]
        links = [channel.link for channel in channels if channel.link and channel.loss is None]
        if self.unanswered or len(links) < len(instances):
            return None

        def take_over(started: float, packets: list[bytes | None]) -> None:
            for channel, packet in zip(channels, packets):
                channel.sprinted = (started, packet)

        return LinkSprint(links, self._linger, take_over)

    def collect(self) -> list[Reply]:
        """Waits for at least one reply."""
        while True:
            replies = self.gather()
            if replies:
                return replies

    def gather(self) -> list[Reply]:
        """Waits for replies, for about a tick at most."""
        channels, self._lockstep = self._lockstep, []
        if not self._eager:
            # Waiting for the last call first usually means sleeping once, not once for each reply.
            give_up = monotonic() + TICK_SECONDS
            for channel in reversed(channels):
                if channel.in_flight and channel.link:
                    if self._linger:
                        channel.link.linger()
                    self._read_reply(channel, 0)
                    if channel.queue:
                        self._advance(channel)
                        if monotonic() > give_up:
                            break
        return self.handle([] if self._replies else self.poll(TICK_SECONDS))

    def poll(self, timeout: float | None) -> list[tuple[int, int]]:
        return self._epoll.poll(timeout, 256)

    def watch(self, fd: int) -> None:
        """Lets a descriptor of the caller's end a `poll`."""
        self._epoll.register(fd, select.EPOLLIN)

    @property
    def has_replies(self) -> bool:
        return bool(self._replies)

    def handle(self, events: list[tuple[int, int]]) -> list[Reply]:
        """Deals with what `poll` found, and returns the replies that are ready."""
        self._read(events)
        now = monotonic()
        if now >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            # The caller may have been away for long, and a reply that is waiting is not late.
            self._read(self._epoll.poll(0, len(self._by_fd) + 2))
            self._check_deadlines(now)
        replies, self._replies = self._replies, []
        return replies

    def sever(self, host: object = None) -> None:
        """Ends the attachments from any thread. Calls then fail as if the daemon were gone."""
        with contextlib.suppress(OSError):
            self._daemon.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Closes descriptors and nothing more, so a forked child may call it."""
        for channel in self._channels.values():
            if channel.link:
                channel.link.close()
        self._epoll.close()
        self._daemon.close()

    def _attach(self, instance: str) -> _Channel:
        channel = self._channels[instance] = _Channel(instance)
        self._tell_daemon({"op": "attach", "instance": instance})
        channel.loss = self._gone
        return channel

    def _advance(self, channel: _Channel) -> None:
        """Sends the next call, or answers it here if it cannot be sent."""
        while channel.queue and not channel.in_flight:
            call, loss = channel.queue[0], channel.loss
            if loss is not None:
                if not channel.loss_told:
                    channel.loss_told = True
                    while channel.queue:
                        self._fail(channel, loss)
                    return
                if call.op in NEED_AN_EPISODE or loss.reason in FINAL_REASONS:
                    self._fail(channel, loss)
                    continue
            if channel.link is None:
                return
            if channel.sprinted:
                (started, packet), channel.sprinted = channel.sprinted, None
                channel.in_flight, channel.deadline = True, started + channel.timeout(call)
                if packet:
                    self._take_reply(channel, *channel.link.parse(packet))
                continue
            try:
                channel.link.send(call.op | self._linger, call.layout, call.data)
            except MessageTooLarge as error:
                self._fail(channel, Error(types=["builtins.ValueError"], message=str(error)))
                continue
            except ConnectionError:
                pass  # The daemon will say how the worker ended.
            if call.op == RESET:
                channel.loss = None
            channel.in_flight = True
            channel.deadline = monotonic() + channel.timeout(call)

    def _fail(self, channel: _Channel, failure: Error | Loss) -> None:
        self.unanswered -= 1
        self._replies.append(Reply(channel.instance, channel.queue.popleft().number, b"", b"", failure))

    def _read(self, events: list[tuple[int, int]]) -> None:
        for fd, _ in events:
            channel = self._by_fd.get(fd)
            if channel is not None:
                self._read_reply(channel)
                if channel.queue:
                    self._advance(channel)
            elif fd == self._daemon.fileno() and self._gone is None:
                self._read_daemon()

    def _read_reply(self, channel: _Channel, flags: int = _NO_WAIT) -> None:
        if channel.link is None:
            return
        try:
            reply = channel.link.parse(channel.link.socket.recv(PACKET_BYTES, flags))
        except BlockingIOError:
            return
        except ConnectionError:
            self._drop_link(channel)
            return
        if channel.in_flight:
            self._take_reply(channel, *reply)

    def _take_reply(self, channel: _Channel, code: int, layout: bytes, data: Buffer) -> None:
        channel.in_flight, channel.deadline = False, math.inf
        if code == ERROR:
            self._fail(channel, Error.FromString(bytes(data)))
            return
        call = channel.queue.popleft()
        more = code == EPISODE_OVER and call.op == STEP_AND_RESET
        if more:
            channel.queue.appendleft(Call(call.instance, call.number, RESET, b"", b""))
        else:
            self.unanswered -= 1
        if channel.queue:
            data = bytes(data)  # The next call may overwrite the shared memory.
        self._replies.append(Reply(call.instance, call.number, layout, data, None, more))

    def _drop_link(self, channel: _Channel) -> None:
        link, channel.link = channel.link, None
        if link:
            del self._by_fd[link.socket.fileno()]
            self._epoll.unregister(link.socket)
            link.close()

    def _read_daemon(self) -> None:
        try:
            message, fds = control.receive(self._daemon)
        except OSError as error:
            self._lose_daemon(f"The connection to the daemon ended ({error})")
            return
        self._pinged_at = math.inf
        channel = self._channels.get(message.get("instance", ""))
        if channel is None:
            return
        if message["event"] == "lost":
            self._lose(channel, Loss(**message["loss"]))
            return
        # "recycling" or "attached": a reset in flight never began, and goes to the next process.
        self._let_go(channel)
        if message["event"] == "attached":
            channel.link = Link(*fds)
            channel.link.set_patience(TICK_SECONDS)
            channel.generation = message["generation"]
            channel.step_timeout, channel.reset_timeout = message["step_timeout"], message["reset_timeout"]
            self._by_fd[fds[0]] = channel
            self._epoll.register(fds[0], select.EPOLLIN)
            self._advance(channel)

    def _let_go(self, channel: _Channel) -> bool:
        """Takes a departed worker's last reply, if any. Says whether it left a call unanswered."""
        self._read_reply(channel)
        self._drop_link(channel)
        unanswered, channel.in_flight, channel.deadline = channel.in_flight, False, math.inf
        return unanswered

    def _lose(self, channel: _Channel, loss: Loss) -> None:
        if self._let_go(channel) and loss.in_call:
            self._fail(channel, loss)
            channel.loss_told = not channel.queue
        else:
            channel.loss_told = False
        channel.loss = Loss()
        channel.loss.CopyFrom(loss)
        channel.loss.in_call = False
        self._advance(channel)
        if loss.reason in ("unknown", "busy"):
            del self._channels[channel.instance]  # A later call may ask again.

    def _lose_daemon(self, cause: str) -> None:
        if self._gone is None:
            self._gone = daemon_lost(cause)
            self._epoll.unregister(self._daemon)
            for channel in self._channels.values():
                self._lose(channel, self._gone)

    def _check_deadlines(self, now: float) -> None:
        waiting_for_daemon = False
        for channel in self._channels.values():
            if now > channel.deadline:
                channel.deadline = math.inf
                call = channel.queue[0]
                self._tell_daemon(
                    {
                        "op": "overdue",
                        "instance": channel.instance,
                        "generation": channel.generation,
                        "call": Op.Name(STEP if call.op == STEP_AND_RESET else call.op).lower(),
                        "seconds": channel.timeout(call),
                    }
                )
            waiting_for_daemon |= bool(channel.queue) and channel.deadline == math.inf
        if now - self._pinged_at > _DAEMON_PATIENCE_SECONDS:
            self._lose_daemon(f"The daemon has not answered for {_DAEMON_PATIENCE_SECONDS:g} s")
        elif waiting_for_daemon and self._pinged_at == math.inf:
            self._pinged_at = now
            self._tell_daemon({"op": "ping"})

    def _tell_daemon(self, message: control.Message) -> None:
        try:
            control.send(self._daemon, message)
        except OSError as error:
            self._lose_daemon(f"The connection to the daemon ended ({error})")


def _connect(path: str, daemon_id: str, token: str, owner: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        sock.settimeout(_DAEMON_PATIENCE_SECONDS)
        with control.short_path(path) as address:
            sock.connect(address)
        # Through a tunnel, the same path may belong to another daemon, or to no daemon at all.
        nonce = secrets.token_hex(16)
        control.send(sock, {"nonce": nonce})
        if not tokens.matches(control.receive(sock)[0].get("proof"), tokens.proof(token, daemon_id, nonce)):
            raise ConnectionRefusedError("it belongs to another daemon")
        control.send(sock, {"token": token, "owner": owner})
    except OSError as error:
        sock.close()
        raise DaemonUnavailable(f"cannot use the daemon's local socket {path}: {error}") from None
    return sock
