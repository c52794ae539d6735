"""`simd demo`."""

import contextlib
import importlib.util
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import Progress

import simd_client
from simd.cli.common import console
from simd.cli.tables import instance_table
from simd.errors import SetupError

_ROBOTS = {"cheetah": "HalfCheetah-v5", "ant": "Ant-v5", "humanoid": "Humanoid-v5", "pusher": "Pusher-v5"}
_SIDE = 256


def demo(
    out: Annotated[Path, typer.Option(help="Where to write the picture.")] = Path("simd-demo.png"),
    steps: Annotated[int, typer.Option(min=1, help="For each robot.")] = 50,
) -> None:
    """Run four MuJoCo robots with cameras on a private daemon, and save a picture of them."""
    from simd.private import local

    if not importlib.util.find_spec("mujoco"):
        raise SetupError("the demo needs MuJoCo, which is simd's `mujoco` extra: pip install 'gymnasium[mujoco]'")
    given_up = threading.Event()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # MuJoCo writes a log file where it works.
        daemon = stack.enter_context(local(_config(folder)))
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
