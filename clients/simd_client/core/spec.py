"""Gymnasium specs whose `make()` goes through simd. An env's own would build the simulator in this process."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from gymnasium.envs.registration import EnvSpec

if TYPE_CHECKING:
    from simd_client.making.recipe import Recipe

SPEC_FIELDS = ("max_episode_steps", "reward_threshold", "nondeterministic")


def entry_point(fields: dict[str, Any]) -> str:
    return "simd_client.registry:make_unlimited" if fields.get("max_episode_steps") else "simd_client.env:make"


def spec_for(recipe: Recipe, remote: dict[str, Any]) -> EnvSpec:
    fields = {name: remote[name] for name in SPEC_FIELDS if name in remote}
    name = re.sub(r"[^\w.-]", ".", recipe.env.rpartition(":")[2].strip("<>"))
    return EnvSpec(
        f"simd/{name}",
        entry_point=entry_point(fields if remote.get("limit_is_outermost") else {}),
        kwargs={**recipe.keywords(), "env": recipe.source},
        disable_env_checker=True,
        order_enforce=False,
        **fields,
    )
