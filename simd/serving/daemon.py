"""Puts the daemon together, runs it until it is told to stop, and takes it apart in order."""

import asyncio
import contextlib
import importlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from simd.config.models import Config, Server
from simd.errors import SetupError
from simd.host import cgroups, process
from simd.host.event_loop import clock
from simd.host.folders import Folders
from simd.serving.identity import Identity, set_up_tls
from simd.serving.local_socket import serve_local_socket
from simd.serving.systemd import Notifier, Service
from simd.supervision.launch import Services
from simd.supervision.manager import Manager, keep_deadlines, monitor
from simd.worker.bootstrap.startup import importing
from simd_client.daemons.address import is_loopback, join_host_port
from simd_client.daemons.challenge import fingerprint
from simd_client.daemons.private import ADDRESS_FILE
from simd_client.wire import job_signals, linux

logger = logging.getLogger(__name__)

_OWNER_SECONDS = 0.1


async def serve(read_config: Callable[[], Config], token: str, owner: int | None, expects_env: bool) -> None:
    """Calls `read_config` again on each SIGHUP. A private daemon stops once the process `owner` has ended.

    With `expects_env` it gets ready for a Gymnasium env while it starts.
    """
    config = read_config()
    settings, loop, stop = config.server, asyncio.get_running_loop(), asyncio.Event()
    clock.drive(loop)
    for number in (signal.SIGTERM, signal.SIGINT, job_signals.own_signal()):
        loop.add_signal_handler(number, stop.set)
    if owner:
        _await_end(owner, linux.start_time(owner), stop)
    # A private daemon may inherit its program's line to systemd, but is not the service.
    notifier = Notifier({} if owner else os.environ)
    cgroup_root = cgroups.take_delegated() if notifier.address else None
    process.become_supervisor()
    folders = Folders(settings.state_dir, settings.runtime_dir, settings.group_access)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(folders.claim())
        listener = stack.enter_context(_listen(settings.host, settings.port, "--port"))
        grpc_port = _grpc_port(settings)
        token, token_file = (token, None) if token else folders.load_token()
        host, port = listener.getsockname()[:2]
        identity = Identity(token, token_file, folders.socket, host, set_up_tls(settings, host), port)
        start_slots = asyncio.Semaphore(config.resources.max_starting)
        manager = Manager(config, Services(folders, settings.max_message_size, start_slots, cgroup_root))
        stack.enter_context(manager.services.history.kept_in(folders.events))
        if expects_env:
            stack.callback(asyncio.create_task(manager.warm_up()).cancel)
        with importing():  # They are half of the start, so they load while the warm-up runs.
            await asyncio.to_thread(importlib.import_module, "simd.serving.rest.server")
            from simd.serving.gateway.server import serve_gateway
            from simd.serving.rest.server import serve_api
        await stack.enter_async_context(serve_api(manager, identity, listener))
        stack.enter_context(serve_gateway(identity, settings, grpc_port, manager.live))
        await stack.enter_async_context(serve_local_socket(manager, identity))
        # Instances go first, while their clients can still be told why.
        stack.push_async_callback(manager.close)
        for duty in (monitor, keep_deadlines):
            stack.callback(asyncio.create_task(duty(manager)).cancel)
        service = Service(notifier, manager, identity.address)
        loop.add_signal_handler(signal.SIGHUP, service.reload, read_config)
        stack.callback(loop.add_signal_handler, signal.SIGHUP, lambda: None)
        if signal.SIGHUP in job_signals.blocked():
            threading.Thread(target=_take_hangups, name="simd-hangups", daemon=True).start()
        _announce(identity)
        if owner:
            _tell_address(str(identity.address), settings.state_dir)
        service.ready()
        stack.callback(asyncio.create_task(service.keep_reporting()).cancel)
        if not expects_env:  # A client that is being imported waits only briefly for the list of ids.
            await asyncio.to_thread(importlib.import_module, "gymnasium")
        await stop.wait()
        logger.info("stopping")
        notifier.send(STOPPING=1, STATUS="Stopping")


def _await_end(pid: int, began: int | None, ended: asyncio.Event) -> None:
    """By looking, since a pipe is held open by the program's forks, and clusters' kernels may lack pidfd."""
    with contextlib.suppress(OSError):  # Out of descriptors, for now.
        if began is None or linux.start_time(pid) != began:
            ended.set()
    asyncio.get_running_loop().call_later(_OWNER_SECONDS, _await_end, pid, began, ended)


def _tell_address(address: str, folder: Path) -> None:
    """To the program that a private daemon belongs to."""
    (folder / "draft").write_text(address)
    (folder / "draft").rename(folder / ADDRESS_FILE)
    with contextlib.suppress(BrokenPipeError):  # The process that started it need not be its owner.
        os.write(sys.stdout.fileno(), f"{address}\n".encode())


def _take_hangups() -> None:
    """Unblocks the signal on a thread of its own, so that the daemon's children still start with it blocked."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})
    threading.Event().wait()


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=1024, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise SetupError(
            f"cannot listen on {join_host_port(host, port)}: {cause}; pass another {flag} or --host"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _grpc_port(settings: Server) -> int:
    port = (settings.port + 1) % 65536 if settings.port else 0
    port = port if settings.grpc_port is None else settings.grpc_port
    if port:
        _listen(settings.host, port, "--grpc-port").close()  # gRPC would not say why it cannot bind.
    return port


def _announce(identity: Identity) -> None:
    logger.info("listening on %s, and for gRPC on port %d", identity.address, identity.grpc_port)
    if identity.tls and identity.tls.own_certificate:
        logger.info("its certificate has the SHA-256 fingerprint %s", fingerprint(identity.tls.own_certificate))
    elif not (identity.tls or is_loopback(identity.host)):
        logger.warning(
            "listening beyond loopback without TLS, as `tls = false` or --no-tls asks: anyone on the network path can "
            "read the token, and with it run code as this user"
        )
    logger.info("the token is %s", f"in {identity.token_file}" if identity.token_file else "the one in SIMD_TOKEN")
