"""A remote PettingZoo `ParallelEnv`."""

from __future__ import annotations

from typing import Any

from pettingzoo import ParallelEnv

from simd_client import env as remote
from simd_client.core.other_apis import OtherApi

_LOCAL = frozenset({"agents", "possible_agents", "metadata", "observation_spaces", "action_spaces", "gymnasium_env"})


def parallel_env(env: Any, **keywords: Any) -> RemoteParallelEnv:
    """As `simd_client.make`, for a factory that returns a `ParallelEnv`."""
    proxy = remote.make(env, **keywords)
    if "possible_agents" not in proxy.metadata:
        proxy.close()
        raise TypeError(f"{env} is not a PettingZoo ParallelEnv; use simd_client.make")
    return RemoteParallelEnv(proxy)


class RemoteParallelEnv(OtherApi, ParallelEnv):  # type: ignore[misc]
    """Reads the steps that simd/worker/building/other_apis.py writes. Other attributes are the remote env's."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.metadata = dict(env.metadata)
        self.possible_agents = self.metadata.pop("possible_agents")
        self.agents = self.metadata.pop("agents")
        self.observation_spaces = dict(env.observation_space.items())
        self.action_spaces = dict(env.action_space.items())

    def observation_space(self, agent: Any) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Any:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, info = self.gymnasium_env.reset(seed=seed, options=options)
        self.agents = info["agents"]
        return observations, _with_note(info["infos"], info)

    def step(self, actions: dict[Any, Any]) -> tuple[Any, Any, Any, Any, Any]:
        observations, _, _, truncated, info = self.gymnasium_env.step(actions)
        if "rewards" not in info:  # on_crash="truncate" made this step up.
            each = {"rewards": 0.0, "terminations": False, "truncations": True, "infos": {}}
            info = {**info, **{name: dict.fromkeys(self.agents, value) for name, value in each.items()}, "agents": []}
        elif truncated:  # Perhaps by max_episode_steps, of which the env knows nothing.
            info["truncations"].update(dict.fromkeys(info["agents"], True))
            info["agents"] = []
        self.agents = info["agents"]
        return observations, info["rewards"], info["terminations"], info["truncations"], _with_note(info["infos"], info)

    def render(self) -> Any:
        return self.gymnasium_env.render()

    def state(self) -> Any:
        return self.gymnasium_env.state()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _LOCAL:
            object.__setattr__(self, name, value)
        else:
            setattr(self.gymnasium_env, name, value)


def _with_note(infos: dict[Any, Any], info: dict[str, Any]) -> dict[Any, Any]:
    """Each agent's info gets what simd has to say of a restart."""
    return {agent: {**own, "simd": info["simd"]} for agent, own in infos.items()} if "simd" in info else infos
