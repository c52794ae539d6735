"""Commands that act on instances."""

import contextlib
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

from simd.cli.common import (
    AddressOption,
    InstanceArgument,
    JsonOption,
    check_flags,
    complain,
    console,
    print_json,
)
from simd.cli.hosts import ENDED, Hosts
from simd.cli.tables import instance_table
from simd.errors import SetupError
from simd_client.errors import SimdError
from simd_client.text.units import parse_duration, parse_size

KwargsOption = Annotated[
    list[str] | None,
    typer.Option("--kwarg", "-k", metavar="NAME=VALUE", help="An argument for the env. The value is JSON, or text."),
]


def parse_kwargs(pairs: list[str] | None) -> dict[str, Any]:
    kwargs = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise SetupError(f"--kwarg takes NAME=VALUE, not {pair!r}")
        try:
            kwargs[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            kwargs[name] = text
    return kwargs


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
    check_flags(parse_duration, wait=wait)
    check_flags(parse_size, memory=memory, memory_limit=memory_limit)
    limits = {"wait": wait, "memory": memory, "memory_limit": memory_limit, "gpu": gpu}
    hosts, kwargs = Hosts(address, with_private=False), parse_kwargs(kwarg)
    admin = hosts.roomiest()
    try:
        instances = admin.spawn(env, count, kwargs=kwargs, **limits)
    except ValueError as error:
        raise SetupError(str(error)) from None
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
        _show(
            hosts.joined({admin: admin.kill_trainer(trainer) for admin in hosts.holders_of_trainer(trainer)}), as_json
        )
    else:
        _kill_each(hosts, instance_ids or [], as_json)


def _kill_each(hosts: Hosts, instance_ids: list[str], as_json: bool) -> None:
    killed = []
    hosts.take_stock()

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
