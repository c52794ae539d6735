"""Gets the GL choice and the template ready for a Gymnasium env that is sure to be asked for."""

import contextlib
import sys
from pathlib import Path

from simd.config.models import EnvConfig
from simd.errors import SpawnFailed
from simd.launchers import gl
from simd.launchers.context import LaunchContext, shared_environ
from simd.supervision.manager import Manager


async def warm_up(manager: Manager) -> None:
    services, env = manager.services, EnvConfig(**manager.config.defaults.model_dump(exclude_unset=True))
    with contextlib.suppress(SpawnFailed, OSError):  # The request will meet it again, and report it.
        gpu = next(iter(manager.budgets.candidates(env)), None)
        context = LaunchContext(
            python=sys.executable,
            code_folder=services.folders.code_folder,
            environ=shared_environ(env, sys.executable, gpu),
            own_environ={},
            cwd=Path("/"),
            scratch=services.folders.new_scratch(),
            gpu=gpu,
            gpu_count=services.sampler.gpus.installed,
            known_names=[],
            start=NotImplemented,  # Choosing GL starts no helper.
            defer=NotImplemented,
            templates=services.templates,
        )
        choice = await gl.choose(env, context, needs_mujoco=False)
        await services.templates.get(
            context.boot("simd.worker.bootstrap.template"), {**context.environ, **choice.environ}
        )
