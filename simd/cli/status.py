"""`simd ps`, `simd status` and `simd top`."""

import contextlib
import time
from typing import Annotated

import typer
from rich.console import Group
from rich.live import Live

from simd.cli.common import AddressOption, JsonOption, connect, console, print_json
from simd.cli.tables import instance_table, status_table
from simd_client.admin import Admin


def ps(
    all: Annotated[bool, typer.Option("--all", help="Add those that ended recently.")] = False,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the instances."""
    instances = connect(address).instances(all)
    if as_json:
        print_json({"instances": instances})
    else:
        console.print(instance_table(instances))


def status(address: AddressOption = None, as_json: JsonOption = False) -> None:
    """Show the host's budgets and GPUs."""
    admin = connect(address)
    if as_json:
        print_json(admin.status())
    else:
        console.print(status_table(admin.address, admin.status()))


def top(
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between updates.")] = 1.0,
    address: AddressOption = None,
) -> None:
    """Watch the host and its instances, largest first, until Ctrl-C. Into a pipe it prints once."""
    admin = connect(address)
    if not console.is_terminal:
        console.print(_screen(admin))
        return
    live = Live(_screen(admin), console=console, screen=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live:
        while True:
            live.update(_screen(admin), refresh=True)
            time.sleep(interval)


def _screen(admin: Admin) -> Group:
    instances = sorted(admin.instances(), key=lambda instance: -(instance["ram_bytes"] or 0))
    return Group(status_table(admin.address, admin.status()), "", instance_table(instances))
