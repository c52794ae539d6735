"""What the API answers. A figure that is not known is null, never 0."""

from typing import Any

from pydantic import BaseModel, Field

from simd.host.sampler import HistoryPoint
from simd.supervision.events import Evaluation, Event, Trainer
from simd.supervision.policy import State


class HealthInfo(BaseModel):
    status: str = "ok"
    id: str
    link: int = Field(description="The version of the link that simd's own client uses.")
    token_file: str | None = None
    claim: str | None = None
    proof: str | None = None


class DaemonInfo(BaseModel):
    id: str = Field(description="New at each start.")
    version: str
    pid: int
    port: int
    grpc_port: int
    tls: bool
    socket: str
    link: int = Field(description="The version of the link that simd's own client uses.")
    max_message_bytes: int
    uptime_seconds: float
    time: float = Field(description="Now, by its clock.")


class ExitInfo(BaseModel):
    reason: str
    fault: bool = Field(description="Nobody asked for it: a crash, a timeout, a memory kill or a failed start.")
    message: str
    signal: str | None
    code: int | None
    log_tail: str
    time: float


class InstanceInfo(BaseModel):
    id: str
    env: str
    simulator: str
    state: State
    generation: int = Field(description="How many processes it has had.")
    pid: int | None
    envs_in_process: int = Field(description="How many instances share its pid, its limits and its exits.")
    batch_size: int | None = Field(None, description="The envs that it steps at once, if it is `batched`.")
    endpoint: str = Field(description="The gateway, as host:port, at which gRPC calls name this id.")
    leased: bool
    trainer: Trainer
    created: float
    age_seconds: float = Field(description="By the daemon's clock. It stops when the instance ends.")
    ram_bytes: int | None = Field(
        description="Its equal share of `process_ram_bytes`. Other sizes and rates are shares too."
    )
    process_ram_bytes: int | None = Field(description="Of the whole process tree, with shared pages counted once.")
    peak_ram_bytes: int | None
    reserved_ram_bytes: int
    memory_limit_bytes: int | None
    vram_bytes: int | None
    vram_unknown_reason: str | None
    peak_vram_bytes: int | None
    reserved_vram_bytes: int
    gpu: int | None = Field(description="The card that it was seen on, or else the one it was given.")
    gpu_name: str | None
    renderer: str | None
    cpu_percent: float | None
    steps: int = Field(description="With an `action_chunk`, this and `steps_per_second` count chunks.")
    action_chunk: int | None
    trainer_ended_steps: int = Field(description="Of all its trainer's instances that have ended.")
    evaluation: Evaluation | None
    steps_per_second: float | None
    code: dict[str, Any] | None = Field(None, description="For one instance: the `packages` and `files` that it runs.")
    last_exit: ExitInfo | None
    last_fault: ExitInfo | None = Field(description="The latest exit that was a fault, whatever has followed it.")
    exits: list[ExitInfo] | None = Field(description="The last ten and the last fault, newest first. Null in lists.")
    history: list[HistoryPoint] | None = Field(None, description="About two minutes, with `?history=true`.")


class InstanceList(BaseModel):
    instances: list[InstanceInfo]


class EventList(BaseModel):
    events: list[Event]


class LeaseInfo(BaseModel):
    timeout: float = Field(description="Seconds after which a client that is cut off loses its instances.")
    heartbeat: bool = Field(description="The client must send `PUT /v1/lease` on this connection more often than that.")


class Spawned(InstanceList):
    daemon: DaemonInfo
    warnings: list[str]
    lease: LeaseInfo | None
    lease_id: str | None = Field(
        description="For `PUT /v1/leases/{id}`, if the client gave its `link` and may be cut off."
    )
    descriptions: list[str] = Field(description="For a lease: each distinct description, as a base64 Value.")
    description_indices: list[int] = Field(description="For a lease: which of those each instance has.")


class DescriptionInfo(BaseModel):
    id: str
    env: str
    kwargs: dict[str, Any]
    packed_kwargs: dict[str, str]
    description: str = Field(description="Spaces, metadata and render mode, as a base64 Value.")
    daemon: DaemonInfo


class LogText(BaseModel):
    text: str
    next_offset: int


class MemoryInfo(BaseModel):
    total_bytes: int = Field(description="The host's RAM, or the container's limit.")
    available_bytes: int = Field(description="What is left of the host's RAM, after all its programs.")
    budget_bytes: int = Field(description="What all instances together may take.")
    used_bytes: int = Field(description="What the instances use.")
    reserved_bytes: int = Field(description="For each instance, the larger of its reservation and its use.")
    room_bytes: int = Field(description="What new instances could have.")


class GpuInfo(BaseModel):
    index: int
    name: str
    uuid: str
    total_bytes: int | None = Field(description="The card's VRAM.")
    free_bytes: int | None = Field(description="What is left of the card's VRAM, after all its programs.")
    budget_bytes: int | None = Field(description="What the instances on the card may take together.")
    reserved_bytes: int = Field(description="For each instance on the card, the larger of its reservation and its use.")
    room_bytes: int | None = Field(description="What new instances could have of the card.")
    instances: int


class Status(BaseModel):
    daemon: DaemonInfo
    hostname: str
    cpus: int
    restricted: bool
    accounting: str = Field(description="How memory is measured and bounded: `cgroup` or `polling`.")
    memory: MemoryInfo
    gpus: list[GpuInfo]
    vram_unknown_reason: str | None
    instances: dict[str, int] = Field(description="Live instances by state.")
    instance_room: int = Field(description="How many more `resources.max_instances` allows.")
    forgotten_instances: int = Field(0, description="How many that have ended are no longer listed.")
    renderers: list[str] = Field(description="Those in use.")
    warnings: list[str] = Field([], description="What is wrong with the file of events, or was at the start.")


class EnvInfo(BaseModel):
    name: str
    simulator: str
    source: str = Field(description="Its id, factory, world or task.")
    batched: bool = False
    python: str | None
    memory_bytes: int | None
    memory_limit_bytes: int | None
    vram_bytes: int | None


class EnvList(BaseModel):
    envs: list[EnvInfo]
    gymnasium: dict[str, dict[str, Any]] = Field(description="The daemon's Gymnasium ids, with their time limits.")
    python_prefix: str | None = Field(description="The virtualenv in which ids are built. Null if it is restricted.")
