"""The daemon's Unix socket. It hands same-host clients, the gateway among them, their links to workers."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from simd.errors import SetupError
from simd.host.event_loop import ControlSocket
from simd.serving.identity import Identity
from simd.serving.unauthenticated import HANDSHAKE_SECONDS, FreeSlot, accepting
from simd.supervision.exits import loss_event
from simd.supervision.manager import Manager
from simd.supervision.worker_group import WorkerGroup
from simd_client.daemons import tokens
from simd_client.daemons.host import other_release
from simd_client.wire import control, link
from simd_client.wire.reasons import Reason

# A client that has just closed may not have been noticed yet.
_HANDOVER_SECONDS = 1.0


class _Caller(ControlSocket):
    def __init__(self, sock: socket.socket, free_slot: FreeSlot, manager: Manager, identity: Identity) -> None:
        super().__init__(sock, self._hear, self._release, trusted=False)
        self._free_slot, self._manager, self._identity = free_slot, manager, identity
        self.owner, self._link, self._has_token = "", None, False
        self.rows: dict[str, list[int]] = {}
        self._groups: set[WorkerGroup] = set()
        self._timer = self._loop.call_later(HANDSHAKE_SECONDS, self.close)
        self.ended = asyncio.Event()

    def _hear(self, message: control.Message) -> None:
        try:
            if not self._has_token:
                self._authenticate(message)
            elif message["op"] == "attach":
                rows, generation = [int(row) for row in message.get("rows", [0])], int(message.get("generation", 0))
                self._attach(str(message["instance"]), rows, generation, self._loop.time() + _HANDOVER_SECONDS)
            else:
                self.send({"event": "pong"})
        except (KeyError, TypeError, ValueError):
            self.close()

    def _authenticate(self, message: control.Message) -> None:
        identity = self._identity
        if "nonce" in message:
            ends = tuple(message.get("connection", ()))
            held = ends if ends in identity.connections else ()
            self.send({"proof": tokens.proof(identity.token, identity.id, message["nonce"], *held)})
        elif tokens.matches(message["token"], identity.token):
            self.owner, self._link = str(message["owner"]), message.get("link")
            self._timer.cancel()
            self._has_token = True
            self._free_slot()
        else:
            self.close()

    def _attach(self, instance_id: str, rows: list[int], generation: int, give_up: float) -> None:
        if self.closed:
            return
        if self._link != link.VERSION:
            self.send(loss_event(instance_id, Reason.BUSY, other_release("This client")))
            return
        instance = self._manager.live.get(instance_id) or self._manager.ended.get(instance_id)
        if instance is None:
            self.send(loss_event(instance_id, Reason.UNKNOWN, f"This daemon has no instance {instance_id!r}."))
            return
        group = instance.group
        if instance.place or len(set(rows)) != len(group.ids):
            problem = f"{instance} shares its process, which only the vector env that started it can drive."
            self.send(loss_event(instance_id, Reason.BUSY, problem))
        elif not group.is_taken_for(self):
            self.rows[instance_id] = rows
            self._groups.add(group)
            group.attach(self, generation)
        elif self._loop.time() < give_up and not group.spec.request.owner:
            self._loop.call_later(0.05, self._attach, instance_id, rows, generation, give_up)
        else:
            self.send(loss_event(instance_id, Reason.BUSY, f"{instance} is in use, and takes one client at a time."))

    def _release(self) -> None:
        self._timer.cancel()
        self._free_slot()
        self.ended.set()
        for group in self._groups:
            group.detach(self)


@contextlib.asynccontextmanager
async def serve_local_socket(manager: Manager, identity: Identity) -> AsyncIterator[None]:
    async def serve(sock: socket.socket, free_slot: FreeSlot) -> None:
        with contextlib.closing(_Caller(sock, free_slot, manager, identity)) as caller:
            await caller.ended.wait()

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            with control.short_path(str(identity.socket)) as address:
                listener.bind(address)
            identity.socket.chmod(0o660 if manager.services.folders.group_access else 0o600)
        except OSError as error:
            raise SetupError(f"cannot listen on {identity.socket}: {error.strerror}") from None
        listener.listen(1024)
        async with accepting(listener, serve):
            yield
