"""Every key of the config file, but for those of one simulator, which its launcher adds."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Interval
from pydantic import BeforeValidator, Field, JsonValue, model_validator

from simd.config import placeholders
from simd.config.programs import ProgramConfig
from simd.config.types import (
    Count,
    EnvsPerProcess,
    FilePath,
    GpuChoice,
    ImportName,
    Integer,
    Limit,
    Program,
    Section,
    Size,
    Timeout,
    Variables,
    folded,
    listed,
)
from simd_client.daemons.address import DEFAULT_PORT
from simd_client.wire.limits import DEFAULT_MESSAGE_BYTES

FORMAT_VERSION = 1

Port = Annotated[Integer, Interval(ge=0, le=65535)]
Names = Annotated[list[str], BeforeValidator(listed)]


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "simd"


# Each key's docstring is its entry in docs/reference.md, which `make reference` writes.


class Server(Section):
    host: str = "127.0.0.1"
    """The address to bind, for both ports."""
    port: Port = DEFAULT_PORT
    """REST. With 0, any free port."""
    grpc_port: Port | None = None
    """The gateway. By default the one after `port`."""
    state_dir: FilePath = Field(default_factory=default_state_dir)
    """For the token, the certificate and events. By default `~/.local/state/simd`, or `SIMD_STATE_DIR`."""
    runtime_dir: FilePath | None = None
    """For the socket of same-host clients. By default `run` in the state folder, or `SIMD_RUNTIME_DIR`."""
    group_access: bool = False
    """The daemon's group may read the token and use that socket."""
    tls: bool | None = None
    """By default on beyond loopback. `false` is your consent to plain text there."""
    tls_certificate: FilePath | None = None
    """One of your own, with `tls_key`. By default the daemon makes both."""
    tls_key: FilePath | None = None
    max_message_size: Annotated[Size, Field(ge=10**5, le=2**30)] = DEFAULT_MESSAGE_BYTES
    """For one observation, action or result; at most 1 GiB."""
    lease_timeout: Annotated[Timeout, Field(ge=1, le=86400)] = 30.0
    """How long a client that is cut off keeps its instances."""


class Resources(Section):
    memory: Limit | None = None
    """The RAM budget for all instances. By default 80% of the host's, or the container's."""
    vram: Limit | None = None
    """The budget on each GPU. By default all of it."""
    gpus: Annotated[list[GpuChoice], BeforeValidator(listed)] | None = None
    """The NVIDIA cards that simd may use, by index or UUID. By default all."""
    min_free: Size | None = None
    """With less RAM available, an instance is ended. By default 1/32 of it, from 64 MB to 2 GB."""
    max_instances: Count = 1024
    max_starting: Count = Field(default_factory=lambda: max(4, len(os.sched_getaffinity(0))))
    """How many may be starting at once. By default one for each core, and at least 4."""


class Limits(Section):
    """What a request may set too, though never more loosely than the config does."""

    memory: Size | None = None
    """Reserved for each instance before it starts. By default what such an env has been seen to use."""
    memory_limit: Limit | None = None
    """Above this the instance is killed."""
    vram: Size | None = None
    vram_limit: Limit | None = None
    recycle_above: Limit | None = None
    """Above this much RAM or VRAM, the process is replaced at the next reset."""
    recycle_after_episodes: Count | None = None
    gpu: GpuChoice = "auto"
    """The card with most room, or else software. Or `"none"`; or `"any"`, an index or a UUID, to require one."""
    start_timeout: Timeout = 180.0
    reset_timeout: Timeout = 120.0
    """For a reset, a render or a method call."""
    step_timeout: Timeout = 60.0


class Defaults(Limits):
    """What `[defaults]` can set for every env, Gymnasium ids included."""

    stop_timeout: Timeout = 60.0
    """How long `close()` may take before the worker is killed."""
    replay_limit: Timeout = 600.0
    """The longest that a replay may take."""
    max_restarts: Annotated[Integer, Interval(ge=0)] = 10
    """In a row, without finishing an episode."""
    envs_per_process: EnvsPerProcess = 1
    """Or `"auto"`. A number here is also the most that a client can have."""
    threads: Count = 1
    """For OpenMP, BLAS, numexpr and Numba unless their variables are set, and for Webots and Mesa on a display."""
    template: bool = True
    """Fork workers from a process that has imported NumPy, Gymnasium and MuJoCo, where that is safe."""
    private_home: bool = False
    """Give the instance its own temporary folder, and a `HOME` of links to the real one. Both end with it."""
    private_network: bool = False
    """Its processes share a loopback that no other has."""
    gl: Annotated[Literal["auto", "egl", "osmesa", "none"], BeforeValidator(folded)] = "auto"
    """MuJoCo's backend: `"egl"` if a test frame renders, and else `"osmesa"`. `"none"` turns rendering off."""
    path: Annotated[list[FilePath], BeforeValidator(listed)] = []
    """Folders to import from."""
    environment: Variables = {}
    """Variables, on top of the daemon's less `SIMD_*`, `QT_*` and systemd's."""


class Wrapping(Section):
    """What the worker does to a single env. simd/worker/building/build.py applies them."""

    pixels: Annotated[bool | Literal["with_state"], BeforeValidator(folded)] = False
    """Observe the rendered frame, or with `"with_state"` a dict of both. This resets the env once as it is built."""
    render_quality: Annotated[Literal["full", "fast"], BeforeValidator(folded)] = "full"
    """`"fast"` turns off shadows and reflections, which dominate in software. It changes the pixels."""
    action_repeat: Count = 1
    """Repeat each action, and sum the rewards."""
    action_chunk: Count | None = None
    """A step takes up to so many actions."""
    skip_unseen_frames: bool = False
    """Inside a chunk or a repeated action, draw only the last `draw_last` frames."""
    draw_last: Count = 1


class SpaceConfig(Section):
    """For an env that declares none."""

    n: Count | None = None
    """A Discrete."""
    shape: Annotated[list[Count], BeforeValidator(listed)] | None = None
    """A Box. A bound that is left out is as wide as the dtype allows."""
    low: float | list[float] | None = None
    high: float | list[float] | None = None
    dtype: Literal["float32", "float64", "uint8", "int32", "int64", "bool"] = "float32"
    spaces: Annotated[dict[str, "SpaceConfig"], Field(min_length=1)] | None = None
    """A Dict."""
    encoded: str | None = None
    """Any of Gymnasium's, as a base64 Value. The client writes this for a Space in a table."""

    @model_validator(mode="after")
    def _is_one_space(self) -> "SpaceConfig":
        if sum(value is not None for value in (self.n, self.shape, self.spaces, self.encoded)) != 1:
            raise ValueError("give one of `shape` (with `low`, `high` and `dtype`), `n` and `spaces`")
        for name, bound in (("low", self.low), ("high", self.high)):
            if isinstance(bound, list) and [len(bound)] != (self.shape or [])[-1:]:
                raise ValueError(f"`{name}` has {len(bound)} numbers, and `shape` is {self.shape}")
        return self


class WrapperConfig(Section):
    name: ImportName
    kwargs: dict[str, JsonValue] = {}

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class EnvConfig(Wrapping, Defaults):
    simulator: str = "gym"
    """Or `"mujoco"`, which is the same but requires MuJoCo; or `"webots"` or `"rlbench"`."""
    python: Program | None = None
    """Python 3.8 or later, with numpy, protobuf, and gymnasium or gym. It needs no simd."""
    cwd: FilePath | None = None
    """The worker's working folder. By default the config file's."""
    kwargs: dict[str, JsonValue] = {}
    """The env's arguments. A client's are added on top."""
    wrappers: Annotated[list[WrapperConfig], BeforeValidator(listed)] = []
    """Each `"module:Class"`, or `{ name, kwargs }`. They go around `pixels` and `action_repeat`, and inside a chunk."""
    batched: bool = False
    """The simulator steps many envs at once, and is called with `num_envs`."""
    autoreset_mode: Annotated[Literal["next_step", "same_step", "disabled"] | None, BeforeValidator(folded)] = None
    """For a batched simulator that does not declare it: `"next_step"`, `"same_step"` or `"disabled"`."""
    observation_space: SpaceConfig | None = None
    """For an env that declares none: `{ shape, low, high, dtype }`, `{ n }`, or `{ spaces }` for a dict of them."""
    action_space: SpaceConfig | None = None
    processes: Annotated[list[ProgramConfig], BeforeValidator(listed)] = []
    """Programs that start before the worker, and belong to the instance."""
    allowed_kwargs: Names = []
    """With the next two, what clients may use under `restrict`."""
    allowed_attributes: Names = []
    allowed_methods: Names = []

    may_be_batched: ClassVar[bool] = False
    """Whether its adapter can return a batch of envs."""
    shares_processes: ClassVar[bool] = False
    """Whether the simulator's library can drive several envs in one."""

    @property
    def has_placeholders(self) -> bool:
        """In any other entry, braces are plain text."""
        return "processes" in self.model_fields_set or self.private_network

    @model_validator(mode="after")
    def _suits_a_batch(self) -> "EnvConfig":
        if self.autoreset_mode and not self.batched:
            raise ValueError("`autoreset_mode` declares a `batched` simulator's mode; for others, pass it to make_vec")
        if self.batched and not self.may_be_batched:
            raise ValueError(f"{self.simulator} has one env in a simulator, so it cannot be `batched`")
        for key in Wrapping.model_fields if self.batched else ():
            if getattr(self, key) != EnvConfig.model_fields[key].default:
                raise ValueError(
                    f"`{key}` works on one env at a time, so it cannot go with `batched`. Use the simulator's own "
                    "arguments, or a vector wrapper."
                )
        return self

    @model_validator(mode="after")
    def _knows_its_placeholders(self) -> "EnvConfig":
        for key in ("kwargs", "environment") if self.has_placeholders else ():
            try:
                placeholders.check(getattr(self, key), allow_bare=True)
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
        return self


class Config(Section):
    version: int = FORMAT_VERSION
    restrict: bool = False
    server: Server = Field(default_factory=Server)
    resources: Resources = Field(default_factory=Resources)
    defaults: Defaults = Defaults()
    envs: dict[str, EnvConfig] = {}
