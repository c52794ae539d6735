"""`simd serve` and `simd token`."""

import asyncio
import functools
import os
import signal
import ssl
from pathlib import Path
from typing import Annotated

import typer

from simd.cli.common import ConfigOption, load_config
from simd.errors import SetupError
from simd.worker.bootstrap.startup import importing
from simd_client.daemons import autostart
from simd_client.daemons.address import is_unset, list_addresses
from simd_client.daemons.host import Host
from simd_client.errors import SimdError

StateDirOption = Annotated[Path | None, typer.Option(help="For the token and workers' private folders.")]


def serve(
    config: ConfigOption = None,
    host: Annotated[str | None, typer.Option(help="The address to bind. By default loopback.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="For REST. By default 7463.")] = None,
    grpc_port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default the next port.")] = None,
    tls: Annotated[
        bool | None, typer.Option(help="By default on beyond loopback. --no-tls lets the token travel in plain text.")
    ] = None,
    state_dir: StateDirOption = None,
    group_access: Annotated[
        bool, typer.Option("--group-access", help="Let the daemon's group read the token and use its socket.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Only check the config, and exit.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log every change of state.")] = False,
    private_to: Annotated[int | None, typer.Option(hidden=True)] = None,
    warm_up: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the daemon, until SIGTERM or Ctrl-C. SIGHUP makes it read the config again."""
    read_config = functools.partial(
        load_config,
        config,
        host=host,
        port=port,
        grpc_port=grpc_port,
        tls=tls,
        state_dir=state_dir,
        runtime_dir=state_dir / "run" if private_to and state_dir else None,
        group_access=group_access or None,
    )
    if check:
        print(f"The config is good. Envs: {', '.join(read_config().envs) or 'none'}.")
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until the daemon takes it over, with something to clean up.
    with importing():
        from simd.host.folders import remove_tree
        from simd.host.logs import start_logging
        from simd.serving import daemon

    start_logging(verbose)
    given = os.environ.get("SIMD_TOKEN", "").strip()
    if not (given.isascii() and given.isprintable()):
        raise SetupError("SIMD_TOKEN may hold only printable ASCII, since it travels in HTTP headers")
    asyncio.run(daemon.serve(read_config, given, private_to, warm_up))
    if private_to and state_dir:
        remove_tree(state_dir)


def token(
    config: ConfigOption = None,
    state_dir: StateDirOption = None,
    certificate: Annotated[
        bool, typer.Option("--certificate", help="Print the TLS certificate, for curl and other clients.")
    ] = False,
) -> None:
    """Print the token, for clients on other machines."""
    if certificate:
        print(ssl.DER_cert_to_PEM_cert(_certificate(config, state_dir)), end="")
        return
    if not (config or state_dir):
        try:
            host = Host(list_addresses(None)[0])
            if not host.token:
                host.connect().close()
            print(host.token)
            return
        except (SimdError, ValueError):
            # The daemon is down, but its token outlives it.
            if is_unset(None) and len(private := autostart.running()) == 1:
                print(private[0].token)
                return
    path = load_config(config, state_dir=state_dir).server.state_dir / "token"
    if not path.exists():
        raise SetupError(f"there is no token in {path}; `simd serve` makes one, unless SIMD_TOKEN is set for it")
    print(path.read_text().strip())


def _certificate(config: Path | None, state_dir: Path | None) -> bytes:
    from simd.serving.identity import first_certificate, own_certificate_file

    if not (config or state_dir):
        try:
            host = Host(list_addresses(None)[0])
            host.connect().close()
        except SimdError:
            if not is_unset(None):  # It may name another host's daemon, whose certificate is not here.
                raise
        else:
            if not host.certificate:
                raise SetupError(f"the daemon at {host.address} has no TLS, and so no certificate")
            return host.certificate
    settings = load_config(config, state_dir=state_dir).server
    path = settings.tls_certificate or own_certificate_file(settings)
    if not path.exists():
        raise SetupError(f"there is no certificate in {path}; `simd serve` makes one when it listens beyond loopback")
    return first_certificate(path)
