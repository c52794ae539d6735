"""A request and the config, resolved into everything that an instance needs to start."""

import difflib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from simd.config import placeholders
from simd.config.models import Config, EnvConfig, Limits, Wrapping
from simd.config.types import Duration, EnvsPerProcess
from simd.errors import Forbidden, Invalid, SpawnFailed
from simd.host.capacity import usable_cores
from simd.host.logs import excerpt, one_line
from simd.launchers.base import Launcher
from simd.launchers.context import find_python
from simd.simulators.gym.launcher import GymConfig
from simd.simulators.launchers import LAUNCHERS, check
from simd.supervision import batch_request
from simd.supervision.batch_request import BatchRequest
from simd.supervision.policy import admission, bounds
from simd.supervision.trainer_request import TrainerCode, TrainerProgram, TrainerTable, Variant
from simd.supervision.trainers import OPERATOR, Trainer, TrainerReport
from simd.worker.spec import ProcessSpec, WorkerSpec
from simd_client.making import callables

MAX_COUNT = 4096


class SpawnRequest(Limits):
    env: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,200}$", examples=["HalfCheetah-v5"])]
    kwargs: dict[str, Any] = Field({}, description="Keyword arguments for the env.")
    packed_kwargs: dict[str, str] = Field({}, description="Those that JSON would alter, each as a base64 Value.")
    count: Annotated[int, Field(ge=1, le=MAX_COUNT, strict=True)] = 1
    wait: Duration = Field(0.0, description="How long to wait for room.")
    prefer_rgb_array: bool = Field(False, description="Use that render mode if none is set and the env takes one.")
    lease: bool = Field(False, description="End the instances when this request's connection ends.")
    owner: str = Field("", max_length=200, description="A secret that streams must give to use the instances.")
    terminal: str = Field("", max_length=200, repr=False, description="A secret by which a debugger finds the client.")
    link: int | None = Field(None, description="The link version of simd's own client. Other clients leave it out.")
    envs_per_process: EnvsPerProcess | None = Field(None, description="Only simd's own client can drive several.")
    trainer: TrainerReport | None = Field(None, description="Who is asking. Operators see instances grouped by it.")
    client_socket: str = Field(
        "",
        max_length=200,
        description='"IP PORT" of the client\'s own end. If a proxy is between, it must heartbeat.',
    )
    each: list[Variant] = Field([], fail_fast=True, description="One for each instance, if they differ.")
    taken: list[str] = Field([], description="Keywords that the client took as simd's. The env must not have them.")
    code: TrainerCode | None = Field(None, repr=False, description="Callables, which only the workers load.")
    program: TrainerProgram = Field(TrainerProgram(), repr=False)
    earlier_files: Literal["overwrite", "keep", "leave", "put_back"] = Field(
        "overwrite", description="What becomes of files that exist. The last two are for trying a replay."
    )
    table: TrainerTable | None = Field(None, repr=False, description="The env's settings. `env` is then only a label.")
    batch: BatchRequest | None = Field(None, description="For an env that is `batched`, from simd's own client.")

    @property
    def is_callable(self) -> bool:
        return bool(self.code and self.code.factories)

    @model_validator(mode="after")
    def _parts_agree(self) -> "SpawnRequest":
        if self.each and len(self.each) != self.count:
            raise ValueError(f"`each` has {len(self.each)} entries, and `count` is {self.count}")
        if self.batch and (len(self.batch.shares) != self.count or self.link is None or not self.lease):
            raise ValueError("`batch` needs a `link`, a `lease`, and a share for each of `count`")
        if any(variant.factory >= max(len(self.code.factories) if self.code else 0, 1) for variant in self.each):
            raise ValueError("`each` names a factory that `code.factories` lacks")
        if self.program.rows and len(self.program.rows) != self.count:
            raise ValueError(f"`program.rows` has {len(self.program.rows)} entries, and `count` is {self.count}")
        if self.code and not (self.lease and self.owner):
            raise ValueError("`code` needs a `lease` and an `owner`, so that no other client can use the instances")
        return self


@dataclass
class InstanceSpec:
    name: str
    env: EnvConfig
    launcher: Launcher
    python: str
    cwd: Path
    request: SpawnRequest
    restricted: bool
    known_names: list[str]
    warnings: list[str]
    group_sizes: list[int]
    """How many envs each process holds, largest first."""
    trainer: Trainer = OPERATOR
    first: int = 0
    """In a worker group's copy: how many of the request's instances come before its own."""
    was_built: bool = False
    """In that copy: an earlier process has built its envs, and may have written logs."""
    held_natively: Sequence[str] = ()
    """In that copy: the files that native code had open for writing there."""
    may_reset: bool = False
    """Its reservation covers what a reset builds, or the daemon has let its first one run."""
    batch: BatchRequest | None = None
    _names: Sequence[str] = ()

    def note_built(self, names: Sequence[str]) -> None:
        """`names` has one for each env that a callable made, since only the worker can tell what those are."""
        self.was_built = True
        self._names = [excerpt(one_line(name), 200) for name in names]
        self.name = excerpt(", ".join(dict.fromkeys(self._names)), 200) or self.name

    def name_of(self, place: int) -> str:
        """Callables that share a process may make different envs."""
        return self._names[place] if self._names else self.name

    @property
    def batch_size(self) -> int | None:
        """In a worker group's copy: the envs in its one instance."""
        return self.batch.shares[self.first].size if self.batch else None

    @functools.cached_property
    def kind(self) -> str:
        """Equal for processes that should need the same memory."""
        request = self.request
        settings = self.env.model_dump(mode="json", exclude=set(Limits.model_fields))
        parts = [self.name, settings, request.kwargs, request.packed_kwargs, request.prefer_rgb_array]
        parts += [self.group_sizes[0], request.model_dump(include={"each": True, "code": {"factories", "wrappers"}})]
        parts += [max(share.size for share in self.batch.shares)] if self.batch else []
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def forget_arguments(self) -> None:
        """For instances that have ended. Their kwargs may be megabytes."""
        request = self.request
        self.request = SpawnRequest.model_construct(env=request.env, lease=request.lease, owner=request.owner)

    def worker_spec(self, launch: ProcessSpec, fill: Callable[[Any], Any] = dict) -> WorkerSpec:
        """`fill` fills in the placeholders of the config's kwargs."""
        env, request, size = self.env, self.request, launch.get("envs", 1)
        factories = request.code.factories if request.code else []
        variants = request.each[self.first : self.first + size] or [Variant(factory=0)] * size
        used = {variant.factory for variant in variants}
        allowed = {"attributes": env.allowed_attributes, "methods": env.allowed_methods}
        may_render = not self.restricted or "render_mode" in env.allowed_kwargs
        is_rebuilt = self.was_built or request.earlier_files != "overwrite"
        batch = self.batch and {
            **self.batch.model_dump(exclude={"shares"}),
            **self.batch.shares[self.first].model_dump(),
            "is_rebuilt": self.was_built or request.earlier_files == "keep",
        }
        return {
            **launch,
            "adapter": self.launcher.adapter,
            "path": list(map(str, env.path)),
            "wrappers": [wrapper.model_dump() for wrapper in env.wrappers],
            "replay_limit": env.replay_limit,
            "wrapping": env.model_dump(include=set(Wrapping.model_fields)),
            "table_keys": list(type(env).model_fields),
            "batch": batch or None,
            "taken": request.taken,
            "seeds": request.program.seeds,
            "rows": (request.program.rows or list(range(request.count)))[self.first : self.first + size],
            "settings": request.program.settings,
            "is_rebuilt": is_rebuilt,
            "kwargs": {**fill(env.kwargs), **request.kwargs},
            "spaces": env.model_dump(include={"observation_space", "action_space"}),
            "cwd": str(env.cwd) if env.cwd else None,
            "each": [variant.model_dump() for variant in variants],
            "code": request.code.model_dump(exclude={"factories"}) if request.code else None,
            "factories": [text if index in used else None for index, text in enumerate(factories)],
            "packed_kwargs": self.request.packed_kwargs,
            "prefer_rgb_array": self.request.prefer_rgb_array and may_render,
            "allowed": allowed if self.restricted else None,
            "terminal": "" if self.restricted else request.terminal,
            "asks_before_first_reset": not self.may_reset,
            "recycles": bounds.recycles(env),
            "earlier_files": "keep" if is_rebuilt and request.earlier_files == "overwrite" else request.earlier_files,
        }


def resolve(request: SpawnRequest, config: Config) -> InstanceSpec:
    if (request.code or request.table) and config.restrict:
        raise Forbidden(
            "the daemon has `restrict = true`, so it runs no callable, no wrappers and no table from a client. "
            "Ask its operator to name the env, with its wrappers, in the config."
        )
    if config.restrict:
        seeds_alone = TrainerProgram(seeds=request.program.seeds, rows=request.program.rows)
        request = request.model_copy(update={"program": seeds_alone})
    env, asked = _find_env(request, config)
    given = {*request.kwargs, *request.packed_kwargs}
    given.update(name for variant in request.each for name in (*variant.kwargs, *variant.packed_kwargs))
    refused = sorted(given - set(env.allowed_kwargs))
    if config.restrict and refused:
        raise Forbidden(f"the daemon is restricted, and {request.env} has no {', '.join(refused)} in allowed_kwargs")
    asked.update(request.model_dump(include=set(Limits.model_fields), exclude_unset=True, exclude_none=True))
    envs_per_process = asked.pop("envs_per_process", None)
    granted, warnings = bounds.tighten(env, asked)
    path = dict.fromkeys([*env.path, *map(Path, request.program.path)])
    env = env.model_copy(update={**granted, "path": list(path)})
    launcher = LAUNCHERS[env.simulator]
    if request.earlier_files == "leave" and (env.processes or not env.shares_processes):
        raise SpawnFailed(f"{request.env} has programs beside its worker, which cannot be denied writes")
    health = check(env)
    if health.state != "healthy":
        raise SpawnFailed(f"{request.env} cannot run here: {health}")
    if not env.has_placeholders and (
        name := next(filter(placeholders.is_known, placeholders.names_in(env.kwargs)), "")
    ):
        warnings.append(f"{{{name}}} in the kwargs stays as it is. To have it filled in, add `processes = []`")
    cwd = env.cwd or _own_folder(request.program.cwd)
    names = list(config.envs)
    envs_per_process, batch = request.envs_per_process or envs_per_process, request.batch
    if env.batched:
        batch = batch_request.require_shares(request.env, batch, request.count, envs_per_process, env, warnings)
        env, sizes = batch_request.settings_for(request.env, env, config, request.count), [1] * request.count
    elif batch:
        raise SpawnFailed(f"{request.env} is not `batched` on this host")
    else:
        sizes = _group_sizes(request, envs_per_process, env, warnings)
    python = find_python(env)
    return InstanceSpec(
        request.env, env, launcher, python, cwd, request, config.restrict, names, warnings, sizes, batch=batch
    )


def _group_sizes(request: SpawnRequest, asked: Any, env: EnvConfig, warnings: list[str]) -> list[int]:
    configured = env.envs_per_process
    if request.link is None or not request.lease:
        if asked not in (None, 1, "auto"):
            raise Invalid(
                "envs_per_process: only a vector env of simd's own client can drive several envs in a process"
            )
        return [1] * request.count
    wanted = asked or configured
    if why := _why_alone(env):
        if asked not in (None, 1, "auto"):
            raise SpawnFailed(f'{request.env} cannot have envs_per_process={asked}: {why}. Use 1 or "auto".')
        wanted = 1
    sizes = admission.group_sizes(request.count, wanted, usable_cores() if wanted == "auto" else 1)
    if "envs_per_process" in env.model_fields_set and configured != "auto" and sizes[0] > configured:
        if asked != "auto":
            warnings.append(f"envs_per_process={asked} is over the operator's {configured}, which stays in force")
        return admission.group_sizes(request.count, configured, 1)
    return sizes


def _why_alone(env: EnvConfig) -> str | None:
    if not env.shares_processes:
        return f"{env.simulator}'s library drives one simulator for each process"
    return "its envs would share their programs, ports and network" if env.has_placeholders else None


def _find_env(request: SpawnRequest, config: Config) -> tuple[EnvConfig, dict[str, Any]]:
    """With the limits that the request's table asks for."""
    if request.table:
        return request.table.resolve(config, request.is_callable)
    if request.is_callable:
        return GymConfig(id=callables.NAME, **config.defaults.model_dump(exclude_unset=True)), {}
    return config.envs.get(request.env) or _unlisted(request.env, config), {}


def _unlisted(name: str, config: Config) -> EnvConfig:
    if config.restrict:
        near = difflib.get_close_matches(name, config.envs, n=3)
        offer = f"did you mean {' or '.join(near)}?" if near else f"it has {', '.join(config.envs) or 'none'}"
        raise Forbidden(f"the daemon is restricted to the envs in its config, and {name!r} is not one; {offer}")
    for launcher in LAUNCHERS.values():
        if env := launcher.resolve(name, config):
            return env
    return GymConfig(id=name, **config.defaults.model_dump(exclude_unset=True))


def _own_folder(trainers: str) -> Path:
    try:
        return Path(trainers) if os.path.isdir(trainers) else Path.cwd()
    except OSError:  # It was deleted under the daemon.
        return Path("/")
