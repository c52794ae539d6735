"""Every key of the config file, but for those of one simulator, which its launcher adds."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Interval
from pydantic import BeforeValidator, Field, JsonValue, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from simd.config import placeholders
from simd.config.programs import ProgramConfig
from simd.config.spaces import SpaceConfig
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
_FOR_SINGLE_ENVS = ("pixels", "action_repeat", "action_chunk", "skip_unseen_frames", "draw_last", "render_quality")

Port = Annotated[Integer, Interval(ge=0, le=65535)]
Names = Annotated[list[str], BeforeValidator(listed)]


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "simd"


class Environment(BaseSettings):
    """The SIMD_* variables that the daemon reads."""

    model_config = SettingsConfigDict(env_prefix="SIMD_", env_ignore_empty=True)

    token: SecretStr | None = None
    config: Path | None = None
    state_dir: Path | None = None
    runtime_dir: Path | None = None


class Server(Section):
    host: str = "127.0.0.1"
    port: Port = DEFAULT_PORT
    grpc_port: Port | None = None
    """By default the one after `port`."""
    state_dir: FilePath = Field(default_factory=default_state_dir)
    runtime_dir: FilePath | None = None
    group_access: bool = False
    tls: bool | None = None
    """By default on beyond loopback. False is the operator's consent to plain text there."""
    tls_certificate: FilePath | None = None
    tls_key: FilePath | None = None
    max_message_size: Annotated[Size, Field(ge=10**5, le=2**30)] = DEFAULT_MESSAGE_BYTES
    lease_timeout: Annotated[Timeout, Field(ge=1, le=86400)] = 30.0


class Resources(Section):
    memory: Limit | None = None
    vram: Limit | None = None
    """On each GPU."""
    gpus: Annotated[list[GpuChoice], BeforeValidator(listed)] | None = None
    min_free: Size | None = None
    max_instances: Count = 1024
    max_starting: Count = Field(default_factory=lambda: max(4, len(os.sched_getaffinity(0))))


class Limits(Section):
    """What a request may set too, though never more loosely than the config does."""

    memory: Size | None = None
    memory_limit: Limit | None = None
    recycle_above: Limit | None = None
    recycle_after_episodes: Count | None = None
    vram: Size | None = None
    vram_limit: Limit | None = None
    gpu: GpuChoice = "auto"
    start_timeout: Timeout = 180.0
    reset_timeout: Timeout = 120.0
    step_timeout: Timeout = 60.0


class Defaults(Limits):
    """What `[defaults]` can set for every env, Gymnasium ids included."""

    stop_timeout: Timeout = 60.0
    max_restarts: Annotated[Integer, Interval(ge=0)] = 10
    envs_per_process: EnvsPerProcess = 1
    threads: Count = 1
    template: bool = True
    private_home: bool = False
    gl: Annotated[Literal["auto", "egl", "osmesa", "none"], BeforeValidator(folded)] = "auto"
    path: Annotated[list[FilePath], BeforeValidator(listed)] = []
    environment: Variables = {}
    private_network: bool = False


class WrapperConfig(Section):
    name: ImportName
    kwargs: dict[str, JsonValue] = {}

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class EnvConfig(Defaults):
    simulator: str = "gym"
    python: Program | None = None
    cwd: FilePath | None = None
    kwargs: dict[str, JsonValue] = {}
    wrappers: Annotated[list[WrapperConfig], BeforeValidator(listed)] = []
    batched: bool = False
    autoreset_mode: Annotated[Literal["next_step", "same_step", "disabled"] | None, BeforeValidator(folded)] = None
    """When a batched simulator resets an env whose episode has ended, if it does not declare that itself."""
    pixels: Annotated[bool | Literal["with_state"], BeforeValidator(folded)] = False
    action_repeat: Count = 1
    action_chunk: Count | None = None
    skip_unseen_frames: bool = False
    draw_last: Count = 1
    render_quality: Annotated[Literal["full", "fast"], BeforeValidator(folded)] = "full"
    observation_space: SpaceConfig | None = None
    action_space: SpaceConfig | None = None
    processes: Annotated[list[ProgramConfig], BeforeValidator(listed)] = []
    allowed_kwargs: Names = []
    allowed_attributes: Names = []
    allowed_methods: Names = []

    @property
    def has_placeholders(self) -> bool:
        """In any other entry, braces are plain text."""
        return "processes" in self.model_fields_set or self.private_network

    @model_validator(mode="after")
    def _suits_a_batch(self) -> "EnvConfig":
        if self.autoreset_mode and not self.batched:
            raise ValueError("`autoreset_mode` declares a `batched` simulator's mode; for others, pass it to make_vec")
        if self.batched and self.simulator == "rlbench":
            raise ValueError("RLBench has one env in a simulator, so it cannot be `batched`")
        for key in _FOR_SINGLE_ENVS if self.batched else ():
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
