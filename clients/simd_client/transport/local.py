"""Drives workers directly, on the daemon's own host. The gateway is such a client too.

The daemon hands over a link to each worker, keeps the deadlines, and says when a process has ended.
"""

from __future__ import annotations

import contextlib
import math
import secrets
import select
import socket
import threading
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import NamedTuple

from simd_client.daemons import tokens
from simd_client.errors import DaemonUnavailable
from simd_client.transport import Reply, daemon_lost
from simd_client.wire import control, link
from simd_client.wire.columns import number_of
from simd_client.wire.link import PACKET_BYTES
from simd_client.wire.memory import Memory
from simd_client.wire.reasons import Reason
from simd_client.wire.simd_pb2 import Loss

TICK_SECONDS = 0.25
_DAEMON_PATIENCE_SECONDS = 10.0
_NO_WAIT = int(socket.MSG_DONTWAIT)


class _Ending(NamedTuple):
    loss: Loss
    request: int
    """The last that the process began."""
    partial_reply: Memory | None = None


class _Channel:
    def __init__(self, worker: str) -> None:
        self.worker = worker
        self.link: link.Link | None = None
        self.generation = 0
        self.endings: list[_Ending] = []
        """Those that the caller may not know of yet."""
        self.request = b""
        self.expected = 0

    def keeps_endings_since(self, generation: int) -> bool:
        self.endings = [ending for ending in self.endings if ending.loss.generation >= generation]
        return bool(self.endings)


class LocalTransport:
    """One thread may `collect` while another does the rest. The latter then holds `lock`."""

    def __init__(self, path: str, daemon_id: str, token: str, owner: str) -> None:
        self.lock = threading.RLock()
        self.spins = False
        """There is a core for each process, so the caller may watch a moment for a reply."""
        self._daemon = _connect(path, daemon_id, token, owner)
        self._epoll = select.epoll()
        self._epoll.register(self._daemon, select.EPOLLIN)
        self._channels: dict[str, _Channel] = {}
        self._by_fd: dict[int, _Channel] = {}
        self._sent: dict[_Channel, None] = {}
        self._replies: list[Reply] = []
        self._eager = False
        self._pinged_at = math.inf
        self._gone: Loss | None = None

    def submit(self, worker: str, generation: int, rows: Sequence[int], request: bytes) -> None:
        """Sends the request, answers it with a loss, or leaves it to wait for the next process."""
        channel = self._channels.get(worker) or self._attach(worker, generation, rows)
        channel.request = request
        channel.expected = generation
        if channel.endings and channel.keeps_endings_since(generation):
            self._answer_with(channel.endings[0], channel)
        elif channel.link:
            self._sent[channel] = None
            try:  # noqa: SIM105
                channel.link.ask(request)
            except ConnectionError:
                pass  # Reading will show it too.

    def flush(self, eager: bool) -> None:
        self._eager = eager

    @property
    def has_replies(self) -> bool:
        return bool(self._replies)

    def wake(self) -> None:
        """Ends another thread's wait in `collect`."""
        self._tell_daemon({"op": "ping"})

    def collect(self, seconds: float = math.inf) -> list[Reply]:
        waited = not (self._replies or self._eager or seconds < 2 * TICK_SECONDS) and self._await_all()
        if not self._replies:
            events = self._epoll.poll(0 if waited else min(seconds, TICK_SECONDS), 256)
            with self.lock:
                for fd, _ in events:
                    if fd in self._by_fd:
                        self._receive([self._by_fd[fd]], _NO_WAIT)
                    elif fd == self._daemon.fileno() and self._gone is None:
                        self._hear_daemon()
                if not events:
                    self._check_daemon()
        with self.lock:
            replies, self._replies = self._replies, []
        return replies

    def _await_all(self) -> bool:
        """Waiting for the last request first usually means sleeping once, not once for each reply."""
        with self.lock:
            channels = list(self._sent)
        if self.spins and channels and channels[-1].link:
            channels[-1].link.spin()
        self._receive(reversed(channels), 0)
        return bool(channels)

    def _receive(self, channels: Iterable[_Channel], flags: int) -> None:
        """A reply from each, until one is missing or a tick has passed."""
        give_up, sent, add_reply = monotonic() + TICK_SECONDS, self._sent, self._replies.append
        try:
            for channel in channels:
                own = channel.link
                if own is None or monotonic() > give_up:
                    break
                head, bulk = own.open(own.socket.recv(PACKET_BYTES, flags))
                if channel in sent:
                    channel.request = b""
                    del sent[channel]
                    add_reply((channel.worker, channel.generation, head, bulk, None))
        except BlockingIOError:
            pass
        except ConnectionError:  # The daemon will say how the worker ended.
            with self.lock:
                self._drop_link(channel)

    def sever(self, host: object = None) -> None:
        """Ends the attachments from any thread. Requests then fail as if the daemon were gone."""
        with contextlib.suppress(OSError):
            self._daemon.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Closes descriptors and nothing more, so a forked child may call it."""
        for channel in self._channels.values():
            if channel.link:
                channel.link.socket.close()
            channel.link, channel.endings = None, []
        self._epoll.close()
        self._daemon.close()

    def _attach(self, worker: str, generation: int, rows: Sequence[int]) -> _Channel:
        channel = self._channels[worker] = _Channel(worker)
        if self._gone is not None:
            channel.endings.append(_Ending(self._gone, 0))
        self._tell_daemon({"op": "attach", "instance": worker, "generation": generation, "rows": list(rows)})
        return channel

    def _answer_with(self, ending: _Ending, channel: _Channel) -> None:
        loss, request, channel.request = Loss(), channel.request, b""
        loss.CopyFrom(ending.loss)
        loss.in_call = number_of(request) == ending.request
        memory = ending.partial_reply if loss.in_call else None
        head, bulk = link.read_partial_reply(memory) if memory else (b"", b"")
        self._replies.append((channel.worker, loss.generation, head, bulk, loss))
        if loss.reason in (Reason.UNKNOWN, Reason.BUSY):
            del self._channels[channel.worker]  # A later request may ask again.

    def _drop_link(self, channel: _Channel) -> None:
        dropped, channel.link = channel.link, None
        self._sent.pop(channel, None)
        if dropped:
            del self._by_fd[dropped.socket.fileno()]
            self._epoll.unregister(dropped.socket)
            dropped.socket.close()

    def _hear_daemon(self) -> None:
        try:
            message, fds = control.receive(self._daemon)
        except OSError as error:
            self._lose_daemon(f"The connection to the daemon ended ({error})")
            return
        self._pinged_at = math.inf
        channel = self._channels.get(message.get("instance", ""))
        try:
            if channel and message["event"] == "lost":
                loss = Loss(**message["loss"])
                self._lose(channel, _Ending(loss, message["request"], *map(Memory, fds)))
            elif channel:
                memory = Memory(fds[1])
                self._link(channel, link.Link(fds.pop(0), memory), message["generation"])
        finally:
            control.close_all(fds)

    def _link(self, channel: _Channel, new: link.Link, generation: int) -> None:
        self._drop_link(channel)
        channel.link, channel.generation = new, generation
        new.set_patience(TICK_SECONDS)
        self._by_fd[new.socket.fileno()] = channel
        self._epoll.register(new.socket, select.EPOLLIN)
        if channel.request:
            self.submit(channel.worker, channel.expected, (), channel.request)

    def _lose(self, channel: _Channel, ending: _Ending) -> None:
        self._receive([channel], _NO_WAIT)  # It may have answered just before it went.
        self._drop_link(channel)
        channel.endings.append(ending)
        del channel.endings[2:-2]
        if channel.request:
            self.submit(channel.worker, channel.expected, (), channel.request)

    def _lose_daemon(self, cause: str) -> None:
        if self._gone is None:
            self._gone = daemon_lost(cause)
            self._epoll.unregister(self._daemon)
            for channel in list(self._channels.values()):
                self._lose(channel, _Ending(self._gone, channel.link.last_begun() if channel.link else 0))

    def _check_daemon(self) -> None:
        """A frozen daemon keeps no deadline, so it is watched while a reply is slow to come."""
        if monotonic() - self._pinged_at > _DAEMON_PATIENCE_SECONDS:
            self._lose_daemon(f"The daemon has not answered for {_DAEMON_PATIENCE_SECONDS:g} s")
        elif self._pinged_at == math.inf and any(channel.request for channel in self._channels.values()):
            self._pinged_at = monotonic()
            self._tell_daemon({"op": "ping"})

    def _tell_daemon(self, message: control.Message) -> None:
        try:
            control.send(self._daemon, message)
        except OSError:
            self.sever()  # Reading then finds the end.


def _connect(path: str, daemon_id: str, token: str, owner: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        sock.settimeout(_DAEMON_PATIENCE_SECONDS)
        with control.short_path(path) as address:
            sock.connect(address)
        # Through a tunnel, the same path may belong to another daemon, or to no daemon at all.
        nonce = secrets.token_hex(16)
        control.send(sock, {"nonce": nonce})
        greeting = control.receive(sock)[0]
        if not tokens.matches(greeting.get("proof"), tokens.proof(token, daemon_id, nonce)):
            raise ConnectionRefusedError("it belongs to another daemon")
        control.send(sock, {"token": token, "owner": owner, "link": link.VERSION})
    except OSError as error:
        sock.close()
        raise DaemonUnavailable(f"cannot use the daemon's local socket {path}: {error}") from None
    return sock
