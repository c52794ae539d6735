"""Instances and hosts, for people."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from simd.host.logs import printable
from simd_client.units import format_size

Json = dict[str, Any]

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


def _cells(instance: Json) -> dict[str, Any]:
    running, ending = instance["pid"] is not None, instance["last_exit"]
    return {
        **({"HOST": _short(instance["host"])} if "host" in instance else {}),
        "ID": instance["id"],
        "ENV": Text(printable(instance["env"])),
        "STATE": Text(instance["state"], _COLOURS.get(instance["state"], "yellow")),
        "GEN": str(instance["generation"]),
        "PID": _figure(instance["pid"], "{}"),
        "RAM": format_size(instance["ram_bytes"]) if running else "-",
        "VRAM": format_size(instance["vram_bytes"]) if running else "-",
        "GPU": _figure(instance["gpu"], "{}"),
        "CPU": _figure(instance["cpu_percent"], "{:.0f}%"),
        "STEPS": f"{instance['steps']:,}",
        "STEPS/S": _figure(instance["steps_per_second"], "{:,.0f}"),
        "AGE": _age(time.time() - instance["created"]),
        "LAST EXIT": f"{ending['reason']} {ending['signal'] or ''}".strip() if ending else "-",
    }


def instance_table(instances: Sequence[Json]) -> Table | str:
    if not instances:
        return "No instances. Start one with `simd spawn ENV`, or from Python with simd_client.make."
    rows = [_cells(instance) for instance in instances]
    # Columns with nothing to say give way, so that the rest fits a narrow terminal.
    columns = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for name in columns:
        table.add_column(name, justify="right" if name in _FIGURES else "left", no_wrap=name != "ENV", overflow="fold")
    for row in rows:
        table.add_row(*(row[name] for name in columns))
    return table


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
