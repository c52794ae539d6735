"""The daemon's Unix socket. It hands same-host clients, the gateway among them, their links to workers."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Sequence

from simd.errors import SetupError
from simd.host.control_socket import ControlSocket
from simd.serving.identity import Identity
from simd.serving.unauthenticated import Slot, accept_bounded
from simd.supervision.losses import loss_event
from simd.supervision.manager import Manager
from simd.supervision.worker_group import WorkerGroup
from simd_client.daemons import tokens
from simd_client.daemons.host import other_release
from simd_client.wire import control, link
from simd_client.wire.reasons import Reason

_HANDSHAKE_SECONDS = 10.0
# A client that has just closed may not have been noticed yet.
_HANDOVER_SECONDS = 1.0


class _Caller:
    def __init__(self, sock: socket.socket, slot: Slot, server: "_LocalServer") -> None:
        self.owner, self._link = "", None
        self._server, self._slot, self._trusted = server, slot, False
        self._groups: dict[str, WorkerGroup] = {}
        self._rows: dict[str, list[int]] = {}
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_HANDSHAKE_SECONDS, self.close)
        self._control = ControlSocket(sock, self._hear, self._on_close, trusted=False)

    def rows(self, instance_id: str) -> list[int]:
        return self._rows[instance_id]

    def send(self, message: control.Message, fds: Sequence[int] = ()) -> None:
        self._control.send(message, fds)

    def close(self) -> None:
        self._control.close()

    def _hear(self, message: control.Message) -> None:
        try:
            if not self._trusted:
                self._authenticate(message)
            elif message["op"] == "attach":
                rows, generation = [int(row) for row in message.get("rows", [0])], int(message.get("generation", 0))
                self._attach(str(message["instance"]), rows, generation, self._loop.time() + _HANDOVER_SECONDS)
            else:
                self.send({"event": "pong"})
        except (KeyError, TypeError, ValueError):
            self.close()

    def _authenticate(self, message: control.Message) -> None:
        identity = self._server.identity
        if "nonce" in message:
            ends = tuple(message.get("connection", ()))
            held = ends if ends in identity.connections else ()
            proof = tokens.proof(identity.token, identity.id, message["nonce"], *held)
            self.send({"proof": proof})
        elif tokens.matches(message["token"], identity.token):
            self.owner, self._link = str(message["owner"]), message.get("link")
            self._timer.cancel()
            self._trusted = True
            self._slot.release()
        else:
            self.close()

    def _attach(self, instance_id: str, rows: list[int], generation: int, give_up: float) -> None:
        if self._control.closed:
            return
        if self._link != link.VERSION:
            self.send(loss_event(instance_id, Reason.BUSY, other_release("This client")))
            return
        manager = self._server.manager
        instance = manager.live.get(instance_id) or manager.ended.get(instance_id)
        if instance is None:
            self.send(loss_event(instance_id, Reason.UNKNOWN, f"This daemon has no instance {instance_id!r}."))
            return
        group = instance.group
        if instance.place or len(set(rows)) != len(group.ids):
            problem = f"{instance} shares its process, which only the vector env that started it can drive."
            self.send(loss_event(instance_id, Reason.BUSY, problem))
        elif not group.is_taken_for(self):
            self._groups[instance_id], self._rows[instance_id] = group, rows
            group.attach(self, generation)
        elif self._loop.time() < give_up and not group.spec.request.owner:
            self._loop.call_later(0.05, self._attach, instance_id, rows, generation, give_up)
        else:
            self.send(loss_event(instance_id, Reason.BUSY, f"{instance} is in use, and takes one client at a time."))

    def _on_close(self) -> None:
        self._timer.cancel()
        self._slot.release()
        self._server.callers.discard(self)
        for group in self._groups.values():
            group.detach(self)


class _LocalServer:
    def __init__(self, manager: Manager, identity: Identity) -> None:
        self.manager, self.identity = manager, identity
        self.callers: set[_Caller] = set()

    def greet(self, sock: socket.socket, slot: Slot) -> None:
        self.callers.add(_Caller(sock, slot, self))


@contextlib.asynccontextmanager
async def serve_local_socket(manager: Manager, identity: Identity) -> AsyncIterator[None]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            with control.short_path(str(identity.socket)) as address:
                listener.bind(address)
            identity.socket.chmod(0o660 if manager.services.folders.group_access else 0o600)
        except OSError as error:
            raise SetupError(f"cannot listen on {identity.socket}: {error.strerror}") from None
        listener.listen(1024)
        server = _LocalServer(manager, identity)
        accepting = asyncio.create_task(accept_bounded(listener, server.greet))
        try:
            yield
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            for caller in list(server.callers):
                caller.close()
