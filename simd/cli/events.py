"""`simd events`."""

import textwrap
import time
from typing import Annotated

import typer
from rich.text import Text

from simd.cli.common import AddressOption, JsonOption, console, print_json
from simd.cli.hosts import Hosts, Json
from simd.cli.tables import trainer_name
from simd_client.text import printable
from simd_client.text.units import format_size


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
