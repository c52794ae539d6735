"""`simd replay`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from simd.cli.doctor import report
from simd.cli.instances import KwargsOption, parse_kwargs
from simd.cli.serve import load_config
from simd.errors import SetupError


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
    from simd.diagnostics import sandbox
    from simd.diagnostics.replay import players
    from simd.diagnostics.replay.rerun import rerun
    from simd.diagnostics.replay.video import Video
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
            daemon = stack.enter_context(sandbox.start(settings, settings.envs))
            keywords.update(address=daemon.address, token=daemon.token)
        session = session_for(saved, keywords, allow_pickle)
        player = players.InThisProcess(session.recipe, load_config(config)) if foreground else players.InWorker(session)
        stack.callback(player.close)
        report(rerun(saved, player, film), as_json=False)
