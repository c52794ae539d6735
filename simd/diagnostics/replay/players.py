"""The two places where a journal's calls can run. Each raises what a call raises."""

import asyncio
import faulthandler
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import simd
from simd.config.models import Config
from simd.errors import SetupError
from simd.host.folders import Scratch
from simd.host.gpu import Nvml
from simd.launchers.base import WorkerPlan
from simd.launchers.context import LaunchContext, shared_environ
from simd.simulators.gym.launcher import GymLauncher
from simd.supervision.spawn_request import InstanceSpec, SpawnRequest, resolve
from simd.worker import counters
from simd_client.core.journal import Entry
from simd_client.core.session import Session
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block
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

    def refuse(*_: object) -> NoReturn:
        raise SetupError(f"{spec.name} needs {env.simulator}'s processes beside it; leave out --foreground")

    if not isinstance(spec.launcher, GymLauncher):
        refuse()
    if Path(python).absolute().parent != Path(sys.executable).parent:
        raise SetupError(f"{spec.name} has its own interpreter. Install simd there, and run: {python} -m simd")
    cards = Nvml().read()
    gpu = None if env.gpu == "none" else next(iter(cards.gpus), None)
    context = LaunchContext(
        python=python,
        code_folder=Path(simd.__path__[0]).parent,
        environ=shared_environ(env, python, gpu),
        own_environ={},
        cwd=spec.cwd,
        scratch=Scratch(Path(os.devnull)),
        gpu=gpu,
        gpu_count=cards.installed,
        known_names=spec.known_names,
        start=refuse,
        defer=refuse,
    )
    return asyncio.run(spec.launcher.prepare(env, context))
