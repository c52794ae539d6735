"""A request for a simulator that steps many envs at once. Each process of it is one instance."""

from typing import Annotated, Any, Literal

from pydantic import Field

from simd.config.models import Config, EnvConfig
from simd.config.types import Section
from simd.errors import Batched, SpawnFailed
from simd.host.capacity import usable_cores
from simd.supervision.policy import admission

_Envs = Annotated[int, Field(ge=1, le=2**24, strict=True)]
_Mode = Literal["NextStep", "SameStep", "Disabled"]
_RECYCLING = ("recycle_above", "recycle_after_episodes")


class BatchShare(Section):
    first: Annotated[int, Field(ge=0, le=2**24, strict=True)] = Field(description="The index of its first env.")
    size: _Envs


class BatchRequest(Section):
    total: _Envs = Field(description="The envs in all processes, on all hosts.")
    shares: Annotated[list[BatchShare], Field(min_length=1, fail_fast=True, description="One for each instance.")]
    autoreset_mode: _Mode | None = Field(None, description="For a factory that takes one, or that declares none.")
    preferred_mode: _Mode | None = Field(None, description="Only for a factory that takes one.")


def require_shares(
    name: str, batch: BatchRequest | None, count: int, asked: Any, env: EnvConfig, warnings: list[str]
) -> BatchRequest:
    """Refuses a request that is not divided as it must be, and tells the client how."""
    total = batch.total if batch else count
    configured = env.envs_per_process if "envs_per_process" in env.model_fields_set else total
    most = admission.group_sizes(total, asked or configured, usable_cores())[0]
    if configured != "auto" and most > configured:
        if asked != "auto":
            warnings.append(f"envs_per_process={asked} is over the operator's {configured}, which stays in force")
        most = configured
    if batch is None or any(share.size > most for share in batch.shares):
        raise Batched(
            f"{name} has `batched = true`: it steps many envs at once, so only simd_client.make_vec and "
            "simd_client.sb3.make_vec_env can drive it",
            most,
        )
    declared = env.autoreset_mode and env.autoreset_mode.title().replace("_", "")
    return batch.model_copy(update={"autoreset_mode": declared or batch.autoreset_mode})


def settings_for(name: str, env: EnvConfig, config: Config, processes: int) -> EnvConfig:
    """Recycling that was meant for every env passes a batch by. Its own threads get the cores."""
    for key in _RECYCLING:
        if getattr(env, key) not in (None, getattr(config.defaults, key)):
            raise SpawnFailed(
                f"{name} cannot have {key}: a batch's episodes never all end at once, and one of its envs cannot "
                "move to a new process. Use memory_limit, with on_crash='truncate'."
            )
    threads = env.threads if "threads" in env.model_fields_set else max(usable_cores() // processes, 1)
    return env.model_copy(update={**dict.fromkeys(_RECYCLING), "threads": threads})
