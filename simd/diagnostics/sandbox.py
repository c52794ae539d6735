"""A private daemon with a config's envs and budgets, but not its ports or folders, which may be in use."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from simd.config.models import Config, EnvConfig
from simd.private import PrivateDaemon, local


def start(config: Config, envs: Mapping[str, EnvConfig]) -> PrivateDaemon:
    return local(
        {
            "server": {"max_message_size": config.server.max_message_size},
            "resources": _as_given(config.resources),
            "defaults": _as_given(config.defaults),
            "envs": {name: {**_as_given(env), "simulator": env.simulator} for name, env in envs.items()},
        }
    )


def _as_given(section: BaseModel) -> dict[str, Any]:
    return section.model_dump(mode="json", exclude_unset=True)
