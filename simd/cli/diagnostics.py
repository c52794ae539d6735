"""The commands that try things out: `doctor`, `check`, `replay` and `demo`."""

import contextlib
import dataclasses
import importlib.util
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import Progress
from rich.text import Text

import simd
import simd_client
from simd.cli.common import ConfigOption, JsonOption, KwargsOption, console, load_config, parse_kwargs, print_json
from simd.cli.tables import instance_table
from simd.errors import SetupError
from simd_client.text import printable

if TYPE_CHECKING:
    from simd.diagnostics.common import Finding

JSON_VERSION = 1
_COLOURS = {"ok": "green", "absent": "dim", "warning": "yellow", "failed": "bold red"}
_VERDICT_WIDTH, _SUBJECT_WIDTH = 9, 20


def doctor(
    config: ConfigOption = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check the envs' settings, but do not start them.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Say whether each simulator, GL backend, GPU and configured env works here, and how to fix it."""
    from simd.diagnostics.doctor import survey

    report(survey(load_config(config), start_envs=not quick), as_json)


def report(findings: Iterable["Finding"], as_json: bool, figures: Callable[[], dict[str, Any]] = dict) -> None:
    """Prints each finding as it comes, and exits with 1 if any is a failure."""
    found = []
    for finding in findings:
        found.append(finding)
        if not as_json:
            _print(finding)
    passed = all(finding.verdict != "failed" for finding in found)
    if as_json:
        print_json(
            {"version": JSON_VERSION, "ok": passed, **figures(), "findings": list(map(dataclasses.asdict, found))}
        )
    if not passed:
        raise typer.Exit(1)


def _print(finding: "Finding") -> None:
    text = printable(f"{finding.detail}\n{finding.remedy}").strip()
    body = textwrap.indent(text, " " * (_VERDICT_WIDTH + _SUBJECT_WIDTH)).lstrip()
    verdict = (finding.verdict.ljust(_VERDICT_WIDTH), _COLOURS[finding.verdict])
    # Never wrapped, so that a command can be copied.
    console.print(Text.assemble(verdict, f"{finding.subject} ".ljust(_SUBJECT_WIDTH), body), soft_wrap=True)


def check(
    env: Annotated[str, typer.Argument(help="A name from the config, or a Gymnasium id.")],
    config: ConfigOption = None,
    kwarg: KwargsOption = None,
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="How many random steps to take.")] = 50,
    as_json: JsonOption = False,
) -> None:
    """Try an env on a private daemon: its data, replay, recovery and cleanup, and how many would fit."""
    from pydantic import ValidationError

    from simd.diagnostics.check import Check

    settings, kwargs = load_config(config), parse_kwargs(kwarg)
    try:
        checked = Check(env, settings, kwargs, steps)
    except ValidationError:
        raise SetupError(f"{env!r} is not the name of an env") from None
    try:
        report(checked.run(), as_json, lambda: {**dataclasses.asdict(checked.figures), "report": checked.bug_report()})
    finally:
        if not as_json:
            print(f"\nTo report a bug, paste this. It holds no token.\n\n{checked.bug_report()}")


def replay(
    file: Annotated[Path, typer.Argument(help="Holds an error's `journal`, or what simd_client.save returned.")],
    index: Annotated[int | None, typer.Option(min=0, help="Which env, if a vector env was saved.")] = None,
    address: Annotated[
        str | None, typer.Option("--address", "-a", help="The daemon. By default SIMD_ADDRESS, or else this host's.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="Use a private daemon, or the foreground, with this config.")
    ] = None,
    foreground: Annotated[bool, typer.Option("--foreground", help="Run in this process, for gdb or pdb.")] = False,
    video: Annotated[Path | None, typer.Option(help="Write the episode to this .mp4, .webm or .gif file.")] = None,
    kwarg: KwargsOption = None,
    allow_pickle: Annotated[
        bool, typer.Option("--allow-pickle", help="Run code that the file holds or names.")
    ] = False,
    trust_daemon: Annotated[bool, typer.Option("--trust-daemon", help="As the keyword of make().")] = False,
) -> None:
    """Run a crash report or a saved env again, and name the first result that differs."""
    from simd.diagnostics.common import private_daemon
    from simd.diagnostics.replay import InThisProcess, InWorker, Video, rerun
    from simd_client.checkpoints import session_for
    from simd_client.core import saved_file
    from simd_client.core.saving import Saved

    if address and (config or foreground):
        raise SetupError("--address names a running daemon, so it goes with neither --config nor --foreground")
    saved = Saved.from_bytes(saved_file.read(file))
    count = len(saved.journals)
    if (index is None and count > 1) or (index or 0) >= count:
        raise SetupError(f"{file} holds {count} of {saved.env}: choose one with --index, from 0 to {count - 1}")
    saved = saved.only(index or 0)
    saved.prefer_rgb_array |= video is not None
    keywords = {"address": address, "on_crash": "raise", "trust_daemon": trust_daemon, "kwargs": parse_kwargs(kwarg)}
    with contextlib.ExitStack() as stack:
        film = stack.enter_context(contextlib.closing(Video(video))) if video else None
        if config and not foreground:
            settings = load_config(config)
            daemon = stack.enter_context(private_daemon(settings, settings.envs))
            keywords.update(address=daemon.address, token=daemon.token)
        session = session_for(saved, keywords, allow_pickle)
        player = InThisProcess(session.recipe, load_config(config)) if foreground else InWorker(session)
        stack.callback(player.close)
        report(rerun(saved, player, film), as_json=False)


_ROBOTS = {"cheetah": "HalfCheetah-v5", "ant": "Ant-v5", "humanoid": "Humanoid-v5", "pusher": "Pusher-v5"}
_SIDE = 256


def demo(
    out: Annotated[Path, typer.Option(help="Where to write the picture.")] = Path("simd-demo.png"),
    steps: Annotated[int, typer.Option(min=1, help="For each robot.")] = 50,
) -> None:
    """Run four MuJoCo robots with cameras on a private daemon, and save a picture of them."""
    if not importlib.util.find_spec("mujoco"):
        raise SetupError("the demo needs MuJoCo, which is simd's `mujoco` extra: pip install 'gymnasium[mujoco]'")
    given_up = threading.Event()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # MuJoCo writes a log file where it works.
        daemon = stack.enter_context(simd.local(_config(folder)))
        console.print(f"A private daemon is up at {daemon.address}.")
        with Progress(console=console) as progress, ThreadPoolExecutor(len(_ROBOTS)) as pool:

            def drive(name: str) -> Any:
                bar = progress.add_task(name, total=steps)
                env = stack.enter_context(simd_client.make(name, address=daemon.address, transport="grpc"))
                frame, _ = env.reset(seed=0)
                env.action_space.seed(0)
                for _ in range(steps):
                    frame, _, terminated, truncated, _ = env.step(env.action_space.sample())
                    if given_up.is_set():
                        break
                    if terminated or truncated:
                        env.reset()
                    progress.advance(bar)
                return frame

            started = time.monotonic()
            try:
                frames = list(pool.map(drive, _ROBOTS))
            finally:
                given_up.set()  # After Ctrl-C or an error, the pool still waits for its threads.
        instances = simd_client.Admin(daemon.address).instances()
        console.print(f"Stepped them over gRPC in {time.monotonic() - started:.1f} s, start-up included.\n")
        console.print(instance_table(instances))
        console.print(f"\nRenderer: {instances[0]['renderer']}")
    _write_picture(frames, out)
    console.print(f"Wrote {out}.")


def _config(cwd: str) -> dict[str, Any]:
    size = {"width": _SIDE, "height": _SIDE}
    shared = {"simulator": "mujoco", "pixels": True, "render_quality": "fast", "kwargs": size, "cwd": cwd}
    envs = {name: {"id": env_id, **shared} for name, env_id in _ROBOTS.items()}
    envs["cheetah"]["kwargs"] = {**size, "camera_name": "track"}
    return {"envs": envs}


def _write_picture(frames: list[Any], path: Path) -> None:
    from PIL import Image, ImageDraw

    sheet = Image.new("RGB", (_SIDE * len(frames), _SIDE))
    for column, (env_id, frame) in enumerate(zip(_ROBOTS.values(), frames, strict=True)):
        sheet.paste(Image.fromarray(frame), (column * _SIDE, 0))
        ImageDraw.Draw(sheet).text((column * _SIDE + 8, 6), env_id, font_size=14, stroke_width=1, stroke_fill="black")
    sheet.save(path, None if path.suffix else "PNG")
