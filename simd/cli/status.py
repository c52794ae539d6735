"""`simd ps`, `status`, `top` and `events`."""

import contextlib
import textwrap
import time
from typing import Annotated

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from simd.cli.common import AddressOption, JsonOption, console, print_json
from simd.cli.hosts import Hosts, Json
from simd.cli.tables import host_table, instances_by_trainer, status_table, trainer_name
from simd_client.admin import Admin
from simd_client.text import printable
from simd_client.text.units import format_size

_ROWS_FOR_EACH = 16


def ps(
    all: Annotated[bool, typer.Option("--all", help="Add those that ended recently.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Cut no group short. A pipe gets them all too.")] = False,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the instances, by trainer."""
    hosts = Hosts(address)
    answers = hosts.ask(lambda admin: (admin.instances(all), admin.status() if all else {}))
    instances = hosts.joined({admin: answer[0] for admin, answer in answers.items()})
    if as_json:
        print_json({"instances": instances, **({"unreachable": hosts.failures} if hosts.several else {})})
    else:
        console.print(instances_by_trainer(instances, _ROWS_FOR_EACH if console.is_terminal and not full else None))
        if forgotten := sum(answer[1].get("forgotten_instances", 0) for answer in answers.values()):
            console.print(Text(f"\nNo longer listed: {forgotten:,} that ended earlier. See `simd events`.", "dim"))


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
    instances = hosts.joined({admin: answer[0] for admin, answer in answers.items()})
    instances.sort(key=lambda instance: -(instance["ram_bytes"] or 0))
    summary = _summary(hosts, {admin: answer[1] for admin, answer in answers.items()})
    return Group(summary, "", instances_by_trainer(instances, _ROWS_FOR_EACH if console.is_terminal else None))


def _summary(hosts: Hosts, statuses: dict[Admin, Json]) -> Group:
    warnings = [
        Text(printable(f"Warning{f' from {admin.address}' * hosts.several}: {warning}"), "yellow")
        for admin, status in statuses.items()
        for warning in status.get("warnings", ())
    ]
    if hosts.several:
        return Group(host_table({admin.address: statuses.get(admin) for admin in hosts.admins}), *warnings)
    return Group(status_table(hosts.admins[0].address, statuses[hosts.admins[0]]), *warnings)


def events(
    instance_id: Annotated[str, typer.Argument(metavar="[ID]", help="Only this instance's, even if it is gone.")] = "",
    trainer: Annotated[str, typer.Option(metavar="ID", help="Only this trainer's.")] = "",
    faults: Annotated[bool, typer.Option("--faults", help="Only what went wrong, with the log's last lines.")] = False,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1)] = 30,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """List starts, crashes, kills and refusals, newest first."""
    hosts = Hosts(address)
    found = hosts.joined(hosts.ask(lambda admin: admin.events(limit, faults, instance_id, trainer)))
    found = sorted(found, key=lambda event: -event["time"])[:limit]
    if as_json:
        print_json({"events": found, **({"unreachable": hosts.failures} if hosts.several else {})})
        return
    for event in found:
        console.print(_entry(event, with_log=faults or bool(instance_id)), soft_wrap=True)
    if not found:
        console.print("No faults." if faults else "No events.")


def _entry(event: Json, with_log: bool) -> Text:
    ids = event["instances"]
    facts = [
        event["env"] + (f" {ids[0]}" if ids else "") + (f" and {len(ids) - 1} more" if len(ids) > 1 else ""),
        *([f"at {event['host']}"] if "host" in event else []),
        f"of {trainer_name(event['trainer'])}",
    ]
    peaks = {name: event[f"peak_{name.lower()}_bytes"] for name in ("RAM", "VRAM")}
    story = [event["message"], ", ".join(f"peak {name} {format_size(size)}" for name, size in peaks.items() if size)]
    if with_log:
        story.append(textwrap.indent(event["log_tail"], "| "))
    return Text.assemble(
        time.strftime("%Y-%m-%d %H:%M:%S  ", time.localtime(event["time"])),
        (printable(f"{event['kind']:12}  "), "bold red" if event["fault"] else "bold"),
        printable(" ".join(facts)),
        printable(textwrap.indent("".join(f"\n{part}" for part in story if part), "    "))
        if event["fault"] or with_log
        else "",
    )
