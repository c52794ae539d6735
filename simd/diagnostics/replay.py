"""`simd replay`: a journal run again, call by call."""

import asyncio
import faulthandler
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from simd.config.models import Config
from simd.diagnostics.common import Finding
from simd.errors import SetupError
from simd.host.gpu import Nvml
from simd.launchers.base import LaunchContext, WorkerPlan
from simd.launchers.environ import shared_environ
from simd.simulators.gym.launcher import GymLauncher
from simd.supervision.spawn_request import InstanceSpec, SpawnRequest, resolve
from simd.worker import counters
from simd_client.core.call_log import Entry
from simd_client.core.journal import Counter
from simd_client.core.saving import Saved
from simd_client.core.session import Session
from simd_client.errors import InstanceLost, RemoteError
from simd_client.making.recipe import Recipe
from simd_client.video import FORMATS, VideoWriter, is_frame, side_by_side
from simd_client.wire import digests, ops
from simd_client.wire.columns import Block
from simd_client.wire.encoding import encode
from simd_client.wire.memory import COUNTERS_OFFSET


class InWorker:
    def __init__(self, session: Session) -> None:
        self._session = session
        description = session.lease()
        self.permission = session.permission
        self.metadata, self.render_mode = description.metadata, description.render_mode

    def run(self, entry: Entry) -> Block:
        call = self._session.run([entry.as_block(0)])
        call.raise_first_error()
        return call.results[0]

    def close(self) -> None:
        self._session.close()


class InThisProcess:
    """Builds the env as a worker would, but with no deadline, no limit and the user's own folders."""

    def __init__(self, recipe: Recipe, config: Config) -> None:
        asked: dict[str, Any] = {
            **recipe.spawn_request(1),
            "envs_per_process": None,
            "lease": True,
            "owner": "this process",
        }
        if "code" in asked:
            asked["code"]["pickles"] = recipe.is_callable
        request = SpawnRequest.model_validate(asked)
        spec = resolve(request, config.model_copy(update={"restrict": False}))
        plan = _plan(spec)
        os.environ.update(plan.environ)
        os.chdir(spec.cwd)
        del sys.argv[1:]  # Some envs parse the command line as they are imported.
        faulthandler.enable()
        # Only now, because simulators read the variables as they are imported.
        from simd.worker.building.build import build
        from simd.worker.env_runner import HostedEnv
        from simd.worker.written_files import WrittenFiles

        worker_spec = spec.worker_spec({"options": plan.options})
        cells = memoryview(bytearray(COUNTERS_OFFSET + 8 * counters.CELLS)).cast("q")
        self._hosted = HostedEnv(build(worker_spec), 0, worker_spec, cells, WrittenFiles())
        self._hosted.start_carrying()
        self.permission = self._hosted.attributes.permission
        self.metadata, self.render_mode = self._hosted.env.metadata, self._hosted.env.render_mode

    def run(self, entry: Entry) -> Block:
        (argument,) = entry.as_block(0).values(self.permission)
        if entry.op == ops.STEP:
            return Block.of(ops.STEPPED, 0, tuple(self._hosted.env.step(argument)), True, self.permission)
        if entry.op == ops.RESET:
            return Block.of(ops.BEGAN, 0, self._hosted.reset(argument), True, self.permission)
        return Block.of(ops.VALUE, 0, self._hosted.answer(argument, op=entry.op), True, self.permission)

    def close(self) -> None:
        self._hosted.env.close()


def _plan(spec: InstanceSpec) -> WorkerPlan:
    env, python = spec.env, spec.python

    if not isinstance(spec.launcher, GymLauncher):
        raise SetupError(f"{spec.name} needs {env.simulator}'s processes beside it; leave out --foreground")
    if Path(python).absolute().parent != Path(sys.executable).parent:
        raise SetupError(f"{spec.name} has its own interpreter. Install simd there, and run: {python} -m simd")
    cards = Nvml().read()
    gpu = None if env.gpu == "none" else next(iter(cards.gpus), None)
    environ = shared_environ(env, python, gpu)
    context = LaunchContext(gpu, cards.installed, environ, python=python, known_names=spec.known_names)
    return asyncio.run(spec.launcher.prepare(env, context))


_RENDER = Entry(ops.RENDER, b"", b"")
_TAKE_FRAMES = Entry(ops.CALL, *encode(("take_chunk_frames", [], {})))


class Video(VideoWriter):
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in FORMATS:
            raise SetupError(f"--video takes a file that ends in {', '.join(FORMATS)}, not {path}")
        if not path.absolute().parent.is_dir():
            raise SetupError(f"--video: there is no folder {path.parent}")
        try:
            super().__init__(path)
        except ImportError as error:
            raise SetupError(f"--video: {error}") from None

    def film(self, player: InWorker | InThisProcess, op: int, observation: Any) -> None:
        """After a reset or a step."""
        # The first request also has the worker keep them, and skip none.
        frames = player.run(_TAKE_FRAMES).values(player.permission)[0][0] if player.metadata.get("action_chunk") else []
        if op == ops.RESET or not frames:
            rendered = player.run(_RENDER).values(player.permission)[0] if player.render_mode == "rgb_array" else None
            frames = [side_by_side(observation) if rendered is None else rendered]
        for frame in frames:
            if not is_frame(frame):
                raise SetupError("--video: this env renders no RGB frames. If it can, pass -k render_mode=rgb_array")
            self.add(frame, player.metadata.get("render_fps"))


def rerun(saved: Saved, player: InWorker | InThisProcess, video: Video | None) -> Iterator[Finding]:
    """Goes on past a difference, since the crash at the end may not depend on it."""
    steps, count, place = 0, 0, Counter()
    for entry in saved.entries(0):
        steps, count = steps + (entry.op == ops.STEP), count + 1
        place.count(entry)
    fatal = count if saved.view.get("ends_in_fatal_call") else None
    ending = f", and ends with the call that could not be got past: {place}" if fatal else ""
    yield Finding("journal", "ok", f"it has {steps} steps of {saved.env}{ending}")
    checked, differed, failure, place, told = 0, False, None, Counter(), set(saved.run.get("noise", ()))
    for number, entry in enumerate(saved.entries(0), 1):
        place.count(entry)
        try:
            result = player.run(entry)
        except Exception as error:
            if entry.status == ops.RAISED and not isinstance(error, InstanceLost):
                checked += 1
                continue
            if not isinstance(error, InstanceLost | RemoteError):
                # In the foreground. pdb wants the env's frames, and the command would take an OSError for its own.
                raise RuntimeError(f"{place} raised {type(error).__name__}: {error}").with_traceback(
                    error.__traceback__
                ) from None
            failure = Finding("crash", "failed", f"{place} failed: {error}")
            break
        paths = entry.differences_from(result) if entry.status and not differed else {}
        checked += bool(entry.status) and not paths
        for path in (path for path in paths if path not in told and not differed):
            # One run cannot tell whether an info holds a clock.
            differed = not digests.is_in_info(path) and (entry.op != ops.CALL or entry.status == ops.RAISED)
            told.update([path] if digests.is_in_info(path) else [])
            remedy = "Rendering may be what changed it: try without --video." if video else ""
            yield Finding("results", "failed" if differed else "warning", f"{place} differed in {path}", remedy)
        # A reset that is not checked belongs to an earlier episode.
        if video and entry.op in ops.OBSERVING and (entry.status or number == fatal):
            video.film(player, entry.op, result.values(player.permission)[0][0])
    if not differed:
        yield Finding("results", "ok", f"{checked} equal the recorded ones, bit for bit")
    if fatal or failure:
        yield failure or Finding("crash", "ok", "this time the last call returned")
    if video:
        video.close()
        yield Finding("video", "ok" if video.frames else "absent", f"{video.frames} frames are in {video.path}")
