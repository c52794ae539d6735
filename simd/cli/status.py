"""`simd ps`, `simd status` and `simd top`."""

import contextlib
import time
from typing import Annotated

import typer
from rich.console import Group
from rich.live import Live
from rich.table import Table

from simd.cli.common import AddressOption, JsonOption, console, print_json
from simd.cli.hosts import Hosts, Json
from simd.cli.tables import host_table, instance_table, status_table
from simd_client.admin import Admin


def ps(
    all: Annotated[bool, typer.Option("--all", help="Add those that ended recently.")] = False,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the instances."""
    hosts = Hosts(address)
    instances = _joined(hosts, hosts.ask(lambda admin: admin.instances(all)))
    if as_json:
        print_json({"instances": instances, **({"unreachable": hosts.failures} if hosts.several else {})})
    else:
        console.print(instance_table(instances))


def status(address: AddressOption = None, as_json: JsonOption = False) -> None:
    """Show each host's budgets and GPUs."""
    hosts = Hosts(address)
    statuses = hosts.ask(Admin.status)
    if not as_json:
        console.print(_summary(hosts, statuses))
    elif hosts.several:
        print_json({"hosts": [hosts.label(*pair) for pair in statuses.items()], "unreachable": hosts.failures})
    else:
        print_json(statuses[hosts.admins[0]])


def top(
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between updates.")] = 1.0,
    address: AddressOption = None,
) -> None:
    """Watch the hosts and their instances, largest first, until Ctrl-C. Into a pipe it prints once."""
    hosts = Hosts(address)
    if not console.is_terminal:
        console.print(_screen(hosts))
        return
    live = Live(_screen(hosts), console=console, screen=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live:
        while True:
            live.update(_screen(hosts), refresh=True)
            time.sleep(interval)


def _screen(hosts: Hosts) -> Group:
    answers = hosts.ask(lambda admin: (admin.instances(), admin.status()), quiet=True)
    instances = _joined(hosts, {admin: answer[0] for admin, answer in answers.items()})
    instances.sort(key=lambda instance: -(instance["ram_bytes"] or 0))
    summary = _summary(hosts, {admin: answer[1] for admin, answer in answers.items()})
    return Group(summary, "", instance_table(instances))


def _joined(hosts: Hosts, lists: dict[Admin, list[Json]]) -> list[Json]:
    return [hosts.label(admin, instance) for admin, instances in lists.items() for instance in instances]


def _summary(hosts: Hosts, statuses: dict[Admin, Json]) -> Table:
    if hosts.several:
        return host_table({admin.address: statuses.get(admin) for admin in hosts.admins})
    return status_table(hosts.admins[0].address, statuses[hosts.admins[0]])
