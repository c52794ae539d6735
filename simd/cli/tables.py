"""Instances, hosts and events, for people."""

import itertools
import textwrap
import time
from collections.abc import Mapping, Sequence

from rich.cells import cell_len
from rich.console import Group
from rich.table import Table
from rich.text import Text

from simd_client.admin import Json
from simd_client.text import format_size, one_line, printable

ENDED = ("stopped", "failed")
_NONE = "No instances. Start one with `simd spawn ENV`, or from Python with simd_client.make."
_COLOURS = {"ready": "green", "attached": "cyan", "failed": "red", "stopped": "dim"}
_FIGURES = ("GEN", "PID", "RAM", "VRAM", "GPU", "CPU", "STEPS", "STEPS/S", "AGE")


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def _short(address: str) -> str:
    return address.removeprefix("http://")


def _pid(instance: Json) -> str:
    sharers = instance["envs_in_process"]
    return _figure(instance["pid"], f"{{}} (1/{sharers})" if sharers > 1 else "{}")


def _exit(ending: Json | None) -> str:
    return f"{ending['reason']} {ending['signal'] or ''}".strip() if ending else "-"


def _cells(instance: Json) -> dict[str, str]:
    running, ending, fault = instance["pid"] is not None, instance["last_exit"], instance["last_fault"]
    return {
        **({"HOST": _short(instance["host"])} if "host" in instance else {}),
        "ID": instance["id"],
        "ENV": one_line(instance["env"]) + (f" x {size:,}" if (size := instance["batch_size"]) else ""),
        "STATE": instance["state"],
        "GEN": str(instance["generation"]),
        "PID": _pid(instance),
        "RAM": format_size(instance["ram_bytes"]) if running else "-",
        "VRAM": format_size(instance["vram_bytes"]) if running else "-",
        "GPU": _figure(instance["gpu"], "{}"),
        "CPU": _figure(instance["cpu_percent"], "{:.0f}%"),
        "STEPS": f"{instance['steps']:,}",
        "STEPS/S": _figure(instance["steps_per_second"], "{:,.0f}"),
        "AGE": _age(instance["age_seconds"]),
        "LAST EXIT": f"{_exit(fault)}, then {_exit(ending)}" if fault and fault != ending else _exit(ending),
    }


def _lines(instances: Sequence[Json]) -> list[Text]:
    """A heading, then a line for each. Laying out a thousand rows would take Rich's Table seconds."""
    rows = [_cells(instance) for instance in instances]
    # Columns with nothing to say give way, so that the rest fits a narrow terminal.
    columns = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    widths = {name: max(len(name), *(cell_len(row[name]) for row in rows)) for name in columns}

    def line(cells: Mapping[str, str], styles: Mapping[str, str]) -> Text:
        parts: list[str | tuple[str, str]] = []
        for name in columns:
            gap, cell = " " * (widths[name] - cell_len(cells[name])), (cells[name], styles.get(name, ""))
            parts += [gap, cell, "  "] if name in _FIGURES else [cell, gap, "  "]
        text = Text.assemble(*parts)
        text.rstrip()
        return text

    heading = line({name: name for name in columns}, dict.fromkeys(columns, "bold"))
    return [heading, *(line(row, _styles(instance)) for row, instance in zip(rows, instances, strict=True))]


def _styles(instance: Json) -> dict[str, str]:
    return {"STATE": _COLOURS.get(instance["state"], "yellow"), "LAST EXIT": "red" if instance["last_fault"] else ""}


def instance_table(instances: Sequence[Json]) -> Group | str:
    return Group(*_lines(instances)) if instances else _NONE


def instances_by_trainer(instances: Sequence[Json], most_of_each: int | None) -> Group | str:
    """Where a group is cut short, its instances that have had a fault come first."""
    if not instances:
        return _NONE
    groups: dict[str, list[Json]] = {}
    for instance in instances:
        groups.setdefault(instance["trainer"]["id"], []).append(instance)
    shown = [
        sorted(group, key=lambda one: not one["last_fault"])[:most_of_each]
        if most_of_each and len(group) > most_of_each
        else group
        for group in groups.values()
    ]
    rows = iter(_lines([instance for some in shown for instance in some]))
    lines = [next(rows)]
    for group, some in zip(groups.values(), shown, strict=True):
        lines += [Text.assemble((trainer_name(group[0]["trainer"]), "bold"), f": {_totals(group)}")]
        lines += itertools.islice(rows, len(some))
        if len(some) < len(group):
            lines.append(Text(f"and {len(group) - len(some):,} more; `simd ps --full` lists them", "dim"))
        lines.append(Text())
    return Group(*lines[:-1])


def trainer_name(trainer: Json) -> str:
    if trainer["id"] == "operator":
        return "operator"
    who = "@".join(filter(None, (trainer.get("user"), trainer.get("host"))))
    known = filter(None, (trainer.get("program"), who, trainer.get("pid") and f"pid {trainer['pid']}"))
    about = ", ".join(known)
    return one_line(f"trainer {trainer['id']}" + (f" ({about})" if about else ""))


def _totals(instances: Sequence[Json]) -> str:
    """Each instance gives its share of its process, so nothing is counted twice."""
    running = [instance for instance in instances if instance["pid"] is not None]
    processes = len({(instance.get("host"), instance["pid"]) for instance in running})
    live = sum(instance["state"] not in ENDED for instance in instances)
    parts = [f"{live:,} instance{'s' * (live != 1)}"] if live else []
    if processes < len(running):
        parts[0] += f" in {processes:,} process{'es' * (processes != 1)}"
    if live < len(instances):
        parts.append(f"{len(instances) - live:,} ended")
    if running:
        for name in ("RAM", "VRAM"):
            sizes = [instance[f"{name.lower()}_bytes"] for instance in running]
            measured = [size for size in sizes if size is not None]
            parts.append(
                f"{name} {'over ' * (0 < len(measured) < len(sizes))}{format_size(sum(measured) if measured else None)}"
            )
        parts.append(f"{sum(instance['steps_per_second'] or 0 for instance in running):,.0f} steps/s")
    return ", ".join(parts)


def status_table(address: str, status: Json) -> Table:
    daemon = status["daemon"]
    ram = {name.removesuffix("_bytes"): format_size(size) for name, size in status["memory"].items()}
    states = ", ".join(f"{count} {state}" for state, count in status["instances"].items())
    uptime = _age(daemon["uptime_seconds"])
    rows = [
        ("Daemon", f"simd {daemon['version']} at {address}, gRPC port {daemon['grpc_port']}, up {uptime}"),
        ("Host", f"{status['hostname']}: {status['cpus']} CPUs, {ram['available']} of {ram['total']} available"),
        ("Instances", states or "none"),
        ("RAM", f"{ram['used']} used, {ram['reserved']} reserved of {ram['budget']}; room for {ram['room']}"),
        ("Limits", f"kept by {status['accounting']}"),
    ]
    for gpu in status["gpus"]:
        reserved, budget, room = (format_size(gpu[f"{name}_bytes"]) for name in ("reserved", "budget", "room"))
        rows.append((f"GPU {gpu['index']}", f"{gpu['name']}: {reserved} reserved of {budget}; room for {room}"))
    if status["vram_unknown_reason"]:
        rows.append(("VRAM", f"unknown: {status['vram_unknown_reason']}"))
    rows += [("Renderer", renderer) for renderer in status["renderers"]]
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    for name, text in rows:
        table.add_row(name, Text(printable(text)))
    return table


def host_table(statuses: Mapping[str, Json | None]) -> Table:
    """A row for each host, whose status is None if it did not answer, and one for their sum."""
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for name in ("HOST", "NAME", "VERSION"):
        table.add_column(name, no_wrap=name == "HOST", overflow="fold")
    for name in ("INSTANCES", "CPUS", "RAM USED", "BUDGET", "ROOM", "GPUS", "VRAM ROOM"):
        table.add_column(name, justify="right")
    for address, status in statuses.items():
        if status is None:
            table.add_row(_short(address), Text("unreachable", "red"))
        else:
            names = (Text(printable(name)) for name in (status["hostname"], status["daemon"]["version"]))
            table.add_row(_short(address), *names, *_sums([status]))
    distinct = {status["daemon"]["id"]: status for status in statuses.values() if status}
    table.add_row("Total", "", "", *_sums(list(distinct.values())), style="bold")
    return table


def _sums(statuses: Sequence[Json]) -> list[str]:
    vram = [gpu["room_bytes"] for status in statuses for gpu in status["gpus"]]
    return [
        str(sum(sum(status["instances"].values()) for status in statuses)),
        str(sum(status["cpus"] for status in statuses)),
        *(format_size(sum(s["memory"][f"{name}_bytes"] for s in statuses)) for name in ("used", "budget", "room")),
        str(len(vram)),
        format_size(None if None in vram else sum(vram)) if vram else "-",
    ]


def event_text(event: Json, with_log: bool) -> Text:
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
