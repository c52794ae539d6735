"""A PettingZoo `ParallelEnv` as one Gymnasium env, so that it takes the same path as any other."""

from __future__ import annotations

from typing import Any

from simd.worker.building.foreign import ForeignEnv, dict_space, has
from simd.worker.faults import Unbuildable


class FromPettingZoo(ForeignEnv):
    """The episode lasts while any agent does. What each agent gets is in the info, for simd_client.pettingzoo."""

    @staticmethod
    def fits(env: Any) -> bool:
        return has(env, "observation_space") and callable(env.observation_space)

    def __init__(self, inner: Any, render_mode: str | None) -> None:
        if hasattr(inner, "agent_iter"):
            raise Unbuildable("the factory returned a turn-based PettingZoo env; return its parallel_env() instead")
        if not hasattr(inner, "possible_agents"):
            raise Unbuildable("a PettingZoo env needs `possible_agents`, so that its spaces are known from the start")
        everyone = list(inner.possible_agents)
        agents = {"possible_agents": everyone, "agents": list(getattr(inner, "agents", ()))}
        super().__init__(
            inner,
            getattr(inner, "render_mode", None) or render_mode,
            observation_space=dict_space({agent: inner.observation_space(agent) for agent in everyone}),
            action_space=dict_space({agent: inner.action_space(agent) for agent in everyone}),
            metadata={**getattr(inner, "metadata", {}), **agents},
        )

    def begin(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.foreign_env.reset(seed=seed, options=options)
        return observations, {"agents": list(self.foreign_env.agents), "infos": infos}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminations, truncations, infos = self.foreign_env.step(action)
        agents = list(self.foreign_env.agents)
        truncated = not agents and any(truncations.values())
        info = {"rewards": rewards, "terminations": terminations, "truncations": truncations, "infos": infos}
        return observations, sum(rewards.values()), not (agents or truncated), truncated, {**info, "agents": agents}
