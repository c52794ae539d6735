"""A request and the config, resolved into everything that an instance needs to start."""

import copy
import difflib
import functools
import hashlib
import json
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, model_validator

from simd.config import loader, placeholders
from simd.config.models import Config, EnvConfig, Limits, Wrapping
from simd.config.types import Duration, EnvsPerProcess, Section
from simd.errors import Batched, Forbidden, Invalid, Refusal, SetupError, SpawnFailed
from simd.host.cgroups import usable_cores
from simd.host.logs import excerpt
from simd.launchers.base import Launcher
from simd.launchers.environ import find_python
from simd.simulators.gym.launcher import GymConfig
from simd.simulators.launchers import ENV_TYPES, LAUNCHERS, check
from simd.supervision import policy
from simd.supervision.events import OPERATOR, Trainer, TrainerReport
from simd.worker.spec import ProcessSpec, WorkerSpec
from simd_client.making import callables
from simd_client.text import one_line

MAX_COUNT = 4096
_REMEMBERED_KINDS = 1024

_VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Fact = TypeVar("_Fact")
_BOUND_BY_OPERATOR = (*Limits.model_fields, "envs_per_process")
_Envs = Annotated[int, Field(ge=1, le=2**24, strict=True)]
_Mode = Literal["NextStep", "SameStep", "Disabled"]
_RECYCLING = ("recycle_above", "recycle_after_episodes")


def remember(by_kind: dict[str, _Fact], kind: str, fact: _Fact) -> None:
    """Only the latest kinds are kept, since a sweep makes a new kind for each run."""
    by_kind.pop(kind, None)
    by_kind[kind] = fact
    if len(by_kind) > _REMEMBERED_KINDS:
        del by_kind[next(iter(by_kind))]


class Variant(Section):
    """What one instance has of its own."""

    kwargs: dict[str, Any] = {}
    packed_kwargs: dict[str, str] = {}
    factory: Annotated[int, Field(ge=0)] = Field(0, description="Its index in `code.factories`.")


class TrainerProgram(Section):
    """The trainer as it was when it made the env. A restricted daemon takes only the seeds."""

    seeds: Annotated[list[str], Field(max_length=3, description="For the global random generators.")] = []
    rows: Annotated[list[int], Field(fail_fast=True, description="Each instance's index in its vector env.")] = []
    settings: Annotated[str | None, Field(description="What it has set up in its process, as a base64 Value.")] = None
    variables: dict[_VariableName, _Text] = {}
    is_owner: Annotated[bool, Field(description="It started the daemon, so its variables replace those.")] = False
    cwd: _Text = ""
    path: Annotated[list[_Text], Field(fail_fast=True, description="Its own import folders.")] = []


class TrainerCode(Section):
    python: str = Field(max_length=20, description="The version that pickled it, such as 3.11.")
    context: str = Field(description="The trainer's sys.path, folder and Gymnasium specs, as a base64 Value.")
    factories: Annotated[list[str], Field(fail_fast=True)] = Field([], description="Pickles, in base64.")
    wrappers: str | None = Field(None, description="A pickled list, in base64.")
    pickles: bool = Field(False, description="The client trusts the daemon, so results may hold pickles.")


class TrainerTable(Section):
    entry: dict[str, Any] = Field(description="What `[envs.NAME]` would hold.")
    folder: _Text = Field("", description="What its paths are relative to, and where the env works.")
    path: Annotated[list[_Text], Field(fail_fast=True)] = Field([], description="The trainer's own import folders.")

    def resolve(self, config: Config, is_callable: bool) -> tuple[EnvConfig, dict[str, Any]]:
        """The env under the operator's limits, and the limits that the table asks for.

        With `is_callable`, the request's `code` holds the factory.
        """
        # Another host may lack the trainer's folders.
        shared = {"cwd": self.folder} if os.access(self.folder, os.X_OK) else {}
        shared.update(config.defaults.model_dump(exclude_unset=True))
        entry = {**self.entry, "factory": "trainer:callable"} if is_callable else self.entry
        if named := _named_env(entry.get("id"), config):
            shared.update(named.model_dump(mode="json", exclude_unset=True))
            entry = {"simulator": named.simulator, **{key: value for key, value in entry.items() if key != "id"}}
            if isinstance(entry.get("kwargs"), dict):
                entry["kwargs"] = {**named.kwargs, **entry["kwargs"]}
        try:
            env = loader.parse_table(entry, shared, ENV_TYPES, Path(self.folder))
        except SetupError as error:
            raise SpawnFailed(str(error)) from None
        asked = {name: getattr(env, name) for name in _BOUND_BY_OPERATOR if name in entry}
        rest = {name: value for name, value in entry.items() if name not in asked}
        env = loader.parse_table(rest, shared, ENV_TYPES, Path(self.folder))
        found = [Path(folder) for folder in self.path if os.path.isdir(folder)]
        return env.model_copy(update={"path": list(dict.fromkeys([*env.path, *found]))}), asked


class BatchShare(Section):
    first: Annotated[int, Field(ge=0, le=2**24, strict=True)] = Field(description="The index of its first env.")
    size: _Envs


class BatchRequest(Section):
    total: _Envs = Field(description="The envs in all processes, on all hosts.")
    shares: Annotated[list[BatchShare], Field(min_length=1, fail_fast=True, description="One for each instance.")]
    autoreset_mode: _Mode | None = Field(None, description="For a factory that takes one, or that declares none.")
    preferred_mode: _Mode | None = Field(None, description="Only for a factory that takes one.")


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
        "", max_length=200, description='"IP PORT" of the client\'s own end. If a proxy is between, it must heartbeat.'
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
    batch: BatchRequest | None
    trainer: Trainer = OPERATOR
    may_reset: bool = False
    """Its reservation covers what a reset builds, or the daemon has let its first one run."""
    # The rest are set in each worker group's own copy.
    ids: Sequence[str] = ()
    """Of its instances. Clients name the process by the first."""
    first: int = 0
    """How many of the request's instances come before its own."""
    builds: int = 0
    """How many earlier processes have built its envs, and may have written logs."""
    held_natively: Sequence[str] = ()
    """The files that native code had open for writing there."""
    code: dict[str, Any] | None = None
    """The versions and files that its latest process runs, or ran."""
    _names: Sequence[str] = ()

    def for_process(self, number: int) -> "InstanceSpec":
        own = copy.copy(self)
        own.kind, own.first = self.kind, sum(self.group_sizes[:number])
        own.ids = [secrets.token_hex(4) for _ in range(self.group_sizes[number])]
        return own

    def subject(self, place: int = 0) -> str:
        """How messages name one of its instances."""
        others = f", in one process with {len(self.ids) - 1} more" if len(self.ids) > 1 else ""
        return f"{self.name_of(place)} (instance {self.ids[place]}{others})"

    def note_built(self, names: Sequence[str]) -> None:
        """`names` has one for each env that a callable made, since only the worker can tell what those are."""
        self.builds += 1
        self._names = [excerpt(one_line(name), 200) for name in names]
        self.name = excerpt(", ".join(dict.fromkeys(self._names)), 200) or self.name

    def name_of(self, place: int) -> str:
        """Callables that share a process may make different envs."""
        return self._names[place] if self._names else self.name

    @property
    def batch_size(self) -> int | None:
        """The envs in a batch's one instance."""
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
        is_rebuilt = self.builds > 0 or request.earlier_files != "overwrite"
        batch = None
        if self.batch:
            batch = self.batch.model_dump(exclude={"shares"}) | self.batch.shares[self.first].model_dump()
            batch["is_rebuilt"] = self.builds > 0 or request.earlier_files == "keep"
        return {
            **launch,
            "adapter": self.launcher.adapter,
            "path": list(map(str, env.path)),
            "wrappers": [wrapper.model_dump() for wrapper in env.wrappers],
            "replay_limit": env.replay_limit,
            "wrapping": env.model_dump(include=set(Wrapping.model_fields)),
            "table_keys": list(type(env).model_fields),
            "batch": batch,
            "taken": request.taken,
            "seeds": request.program.seeds,
            "rows": (request.program.rows or list(range(request.count)))[self.first : self.first + size],
            "settings": request.program.settings,
            "is_rebuilt": is_rebuilt,
            "builds": self.builds,
            "kwargs": {**fill(env.kwargs), **request.kwargs},
            "spaces": env.model_dump(include={"observation_space", "action_space"}),
            "cwd": str(env.cwd) if env.cwd else None,
            "each": [variant.model_dump() for variant in variants],
            "code": request.code.model_dump(exclude={"factories"}) if request.code else None,
            "factories": [text if index in used else None for index, text in enumerate(factories)],
            "packed_kwargs": request.packed_kwargs,
            "prefer_rgb_array": request.prefer_rgb_array and may_render,
            "allowed": allowed if self.restricted else None,
            "terminal": "" if self.restricted else request.terminal,
            "asks_before_first_reset": not self.may_reset,
            "recycles": any(getattr(env, key) for key in _RECYCLING),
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
    granted, warnings = policy.tighten(env, asked)
    path = dict.fromkeys([*env.path, *map(Path, request.program.path)])
    env = env.model_copy(update={**granted, "path": list(path)})
    launcher = LAUNCHERS[env.simulator]
    if request.earlier_files == "leave" and (env.processes or not env.shares_processes):
        raise SpawnFailed(f"{request.env} has programs beside its worker, which cannot be denied writes")
    health = check(env)
    if health.state != "healthy":
        raise SpawnFailed(f"{request.env} cannot run here: {health}")
    name = next(filter(placeholders.is_known, placeholders.names_in(env.kwargs)), None)
    if name and not env.has_placeholders:
        warnings.append(f"{{{name}}} in the kwargs stays as it is. To have it filled in, add `processes = []`")
    cwd = env.cwd or _own_folder(request.program.cwd)
    wanted, batch, sizes = request.envs_per_process or envs_per_process, request.batch, [1] * request.count
    if env.batched:
        batch = _checked_batch(request, wanted, env, warnings)
        env = _batch_settings(request.env, env, config, request.count)
    elif batch:
        raise SpawnFailed(f"{request.env} is not `batched` on this host")
    elif _may_share(request, wanted, env):
        sizes = _group_sizes(request.count, wanted, 1, env, warnings)
    python, names = find_python(env), list(config.envs)
    return InstanceSpec(
        request.env, env, launcher, python, cwd, request, config.restrict, names, warnings, sizes, batch
    )


def _may_share(request: SpawnRequest, wanted: Any, env: EnvConfig) -> bool:
    """Whether several envs may have one process. If not, it is an error to insist."""
    if request.link is None or not request.lease:
        error: Refusal = Invalid(
            "envs_per_process: only a vector env of simd's own client can drive several envs in a process"
        )
    elif env.has_placeholders or not env.shares_processes:
        alone = f"{env.simulator}'s library drives one simulator for each process"
        why = "its envs would share their programs, ports and network" if env.shares_processes else alone
        error = SpawnFailed(f'{request.env} cannot have envs_per_process={wanted}: {why}. Use 1 or "auto".')
    else:
        return True
    if wanted not in (None, 1, "auto"):
        raise error
    return False


def _group_sizes(count: int, wanted: Any, default: int, env: EnvConfig, warnings: list[str]) -> list[int]:
    """As `wanted`, within the operator's envs_per_process."""
    configured = env.envs_per_process if "envs_per_process" in env.model_fields_set else None
    chosen: Any = wanted or configured or default
    sizes = policy.group_sizes(count, chosen, usable_cores() if chosen == "auto" else 1)
    if isinstance(configured, int) and sizes[0] > configured:
        if wanted != "auto":
            warnings.append(f"envs_per_process={wanted} is over the operator's {configured}, which stays in force")
        return policy.group_sizes(count, configured, 1)
    return sizes


def _checked_batch(request: SpawnRequest, wanted: Any, env: EnvConfig, warnings: list[str]) -> BatchRequest:
    """Refuses a request that is not divided as it must be, and tells the client how."""
    batch = request.batch
    total = batch.total if batch else request.count
    most = _group_sizes(total, wanted, total, env, warnings)[0]
    if batch is None or any(share.size > most for share in batch.shares):
        raise Batched(
            f"{request.env} has `batched = true`: it steps many envs at once, so only simd_client.make_vec and "
            "simd_client.sb3.make_vec_env can drive it",
            batch_size=most,
        )
    declared = env.autoreset_mode and env.autoreset_mode.title().replace("_", "")
    return batch.model_copy(update={"autoreset_mode": declared or batch.autoreset_mode})


def _batch_settings(name: str, env: EnvConfig, config: Config, processes: int) -> EnvConfig:
    """Recycling that was meant for every env passes a batch by. Its own threads get the cores."""
    for key in _RECYCLING:
        if getattr(env, key) not in (None, getattr(config.defaults, key)):
            raise SpawnFailed(
                f"{name} cannot have {key}: a batch's episodes never all end at once, and one of its envs cannot "
                "move to a new process. Use memory_limit, with on_crash='truncate'."
            )
    threads = env.threads if "threads" in env.model_fields_set else max(usable_cores() // processes, 1)
    return env.model_copy(update={**dict.fromkeys(_RECYCLING), "threads": threads})


def _find_env(request: SpawnRequest, config: Config) -> tuple[EnvConfig, dict[str, Any]]:
    """With the limits that the request's table asks for."""
    if request.table:
        return request.table.resolve(config, request.is_callable)
    name = callables.NAME if request.is_callable else request.env
    if config.restrict and name not in config.envs:
        near = difflib.get_close_matches(name, config.envs, n=3)
        offer = f"did you mean {' or '.join(near)}?" if near else f"it has {', '.join(config.envs) or 'none'}"
        raise Forbidden(f"the daemon is restricted to the envs in its config, and {name!r} is not one; {offer}")
    named = None if request.is_callable else _named_env(name, config)
    return named or GymConfig(id=name, **config.defaults.model_dump(exclude_unset=True)), {}


def _named_env(name: object, config: Config) -> EnvConfig | None:
    """The entry for a name that the config or a launcher knows."""
    if not isinstance(name, str):
        return None
    listed = (launcher.resolve(name, config) for launcher in LAUNCHERS.values())
    return config.envs.get(name) or next(filter(None, listed), None)


def _own_folder(trainers: str) -> Path:
    try:
        return Path(trainers) if os.path.isdir(trainers) else Path.cwd()
    except OSError:  # It was deleted under the daemon.
        return Path("/")
