"""The commands that show and manage the instances of running daemons."""

import contextlib
import io
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from simd.cli.common import (
    AddressOption,
    JsonOption,
    KwargsOption,
    complain,
    console,
    parse_kwargs,
    passing_flags,
    print_json,
)
from simd.cli.tables import ENDED, event_text, host_table, instance_table, instances_by_trainer, status_table
from simd.errors import SetupError
from simd_client.admin import Admin, Json
from simd_client.daemons import autostart
from simd_client.daemons.address import DEFAULT_HOST, DEFAULT_PORT, is_unset, list_addresses
from simd_client.daemons.rest import TIMEOUT_SECONDS
from simd_client.daemons.survey import ANSWER_SECONDS, ask_all
from simd_client.errors import NotFound, SimdError
from simd_client.text import printable

InstanceArgument = Annotated[str, typer.Argument(metavar="ID", help="An instance's id, or the start of it.")]
_Answer = TypeVar("_Answer")
_ROWS_FOR_EACH = 16


class Hosts:
    """The daemons that a command was pointed at."""

    def __init__(self, address: str | None, with_private: bool = True) -> None:
        """With no address: the default daemon, and those that this user's programs have started for themselves."""
        with passing_flags():
            tokens: dict[str, str | None] = dict(autostart.running()) if with_private and is_unset(address) else {}
            if not tokens or autostart.listens(DEFAULT_HOST, DEFAULT_PORT):
                tokens = {**dict.fromkeys(list_addresses(address)), **tokens}
            self.several = len(tokens) > 1
            timeout = ANSWER_SECONDS if self.several else TIMEOUT_SECONDS
            self.admins = [Admin(one, token, timeout=timeout) for one, token in tokens.items()]
        self.failures: list[Json] = []
        """The hosts that did not answer the latest question, and why."""
        self._known: dict[Admin, list[Json]] = {}

    def ask(self, question: Callable[[Admin], _Answer], quiet: bool = False) -> dict[Admin, _Answer]:
        """The answers of those that answer. It is an error if none does."""
        if not self.several:
            return {self.admins[0]: question(self.admins[0])}
        answers, failures = ask_all(self.admins, question)
        self.failures = [{"host": admin.address, "error": str(error)} for admin, error in failures.items()]
        for admin, error in () if quiet and answers else failures.items():
            complain(f"skipping {admin.address}: {error}")
        if not answers:
            raise SimdError(f"none of the {len(self.admins)} hosts can be used")
        return answers

    def label(self, admin: Admin, instance: Json) -> Json:
        return {"host": admin.address, **instance} if self.several else instance

    def joined(self, lists: dict[Admin, list[Json]]) -> list[Json]:
        return [self.label(admin, item) for admin, items in lists.items() for item in items]

    def print_json(self, **fields: object) -> None:
        print_json({**fields, "unreachable": self.failures} if self.several else fields)

    def roomiest(self) -> Admin:
        statuses = self.ask(Admin.status)
        return max(statuses, key=lambda a: (statuses[a]["instance_room"] > 0, statuses[a]["memory"]["room_bytes"]))

    def list_instances(self) -> None:
        """Learns, once, which host has which instance."""
        if self.several and not self._known:
            self._known = self.ask(lambda admin: admin.instances(all=True))

    def holders_of_trainer(self, trainer_id: str) -> list[Admin]:
        lists = self.ask(Admin.instances)
        holders = [admin for admin, live in lists.items() if trainer_id in (one["trainer"]["id"] for one in live)]
        if not holders:
            raise NotFound(f"no live instance has the trainer {trainer_id[:80]!r}; `simd ps` lists them")
        return holders

    def holder_of(self, prefix: str) -> Admin:
        """The daemon with the one instance whose id starts so. As on one host, live instances come first."""
        if not self.several:
            return self.admins[0]
        self.list_instances()
        for ended in (False, True):
            matches = {
                instance["id"]: admin
                for admin, instances in self._known.items()
                for instance in instances
                if prefix and instance["id"].startswith(prefix) and (instance["state"] in ENDED) == ended
            }
            if len(matches) > 1:
                names = [f"{instance_id} at {admin.address}" for instance_id, admin in matches.items()]
                raise SimdError(f"{prefix!r} could be any of {', '.join(names[:8])}")
            if matches:
                return next(iter(matches.values()))
        hosts = ", ".join(admin.address for admin in self._known)
        raise NotFound(f"no instance at {hosts} has an id that starts with {prefix[:80]!r}; `simd ps` lists them")


def spawn(
    env: Annotated[str, typer.Argument(help="A name from the config, or a Gymnasium id.")],
    count: Annotated[int, typer.Option("--count", "-n", min=1)] = 1,
    kwarg: KwargsOption = None,
    wait: Annotated[str | None, typer.Option(help="How long to wait for room, such as 5m.")] = None,
    memory: Annotated[str | None, typer.Option(help="RAM to reserve for each, such as 600MB.")] = None,
    memory_limit: Annotated[str | None, typer.Option(help="Kill an instance above this.")] = None,
    gpu: Annotated[str | None, typer.Option(help="An index, a UUID, auto, any or none.")] = None,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start instances that stay until they are killed. Use them with simd_client.attach."""
    limits = {"wait": wait, "memory": memory, "memory_limit": memory_limit, "gpu": gpu}
    hosts, kwargs = Hosts(address, with_private=False), parse_kwargs(kwarg)
    admin = hosts.roomiest()
    with passing_flags():
        instances = admin.spawn(env, count, kwargs=kwargs, **limits)
    _show([hosts.label(admin, instance) for instance in instances], as_json)


def logs(
    instance_id: InstanceArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the instance ends.")] = False,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print what an instance's processes have printed."""
    admin, offset = Hosts(address).holder_of(instance_id), 0
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            instance = admin.instance(instance_id)
            instance_id = instance["id"]
            text, offset = admin.read_log(instance_id, offset)
            if not as_json:
                print(text, end="", flush=True)
            elif text or not follow:
                print(json.dumps({"text": text, "next_offset": offset}), flush=True)
            if not follow or instance["state"] in ENDED:
                return
            time.sleep(0.25)


def snapshot(
    instance_id: InstanceArgument,
    file: Annotated[Path, typer.Argument(help="Its ending chooses the format, such as .png or .jpg.")],
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Save an instance's current picture."""
    from PIL import Image

    image = Image.open(io.BytesIO(Hosts(address).holder_of(instance_id).frame(instance_id)))
    try:
        image.save(file, None if file.suffix else "PNG")
    except (ValueError, KeyError):
        raise SetupError(f"cannot write pictures that end in {file.suffix}; try .png or .jpg") from None
    if as_json:
        print_json({"file": str(file), "width": image.width, "height": image.height})
    else:
        console.print(f"Wrote {file} ({image.width} x {image.height}).")


def restart(instance_id: InstanceArgument, address: AddressOption = None, as_json: JsonOption = False) -> None:
    """Replace an instance's process. Its id stays."""
    hosts = Hosts(address)
    admin = hosts.holder_of(instance_id)
    _show([hosts.label(admin, admin.restart(instance_id))], as_json)


def kill(
    instance_ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID...", help="Ids, or the start of each.")
    ] = None,
    trainer: Annotated[
        str | None, typer.Option(metavar="ID", help="All of this trainer's, as `simd ps` names it.")
    ] = None,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """End instances for good."""
    if bool(instance_ids) == bool(trainer):
        raise typer.BadParameter("name either instances or a --trainer")
    hosts = Hosts(address)
    if trainer:
        holders = hosts.holders_of_trainer(trainer)
        _show(hosts.joined({admin: admin.kill_trainer(trainer) for admin in holders}), as_json)
        return
    killed, instance_ids = [], instance_ids or []
    hosts.list_instances()

    def end(instance_id: str) -> dict[str, Any]:
        admin = hosts.holder_of(instance_id)
        return hosts.label(admin, admin.kill(instance_id))

    with ThreadPoolExecutor(16) as pool:
        for attempt in [pool.submit(end, instance_id) for instance_id in instance_ids]:
            try:
                killed.append(attempt.result())
            except SimdError as error:
                complain(error)
    if killed or as_json:
        _show(killed, as_json)
    if len(killed) < len(instance_ids):
        raise typer.Exit(1)


def _show(instances: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json({"instances": instances})
    else:
        console.print(instance_table(instances))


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
        hosts.print_json(instances=instances)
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
        hosts.print_json(hosts=[hosts.label(*pair) for pair in statuses.items()])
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
        for warning in status["warnings"]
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
        hosts.print_json(events=found)
        return
    for event in found:
        console.print(event_text(event, with_log=faults or bool(instance_id)), soft_wrap=True)
    if not found:
        console.print("No faults." if faults else "No events.")
