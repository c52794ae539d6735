"""Evaluates LeRobot's policies in LeRobot's envs, with the actions of its own `rollout`. It needs `lerobot`."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
from collections import deque
from typing import Any

import gymnasium
import numpy as np

from simd_client import evaluation
from simd_client.evaluation import Episode, Report, per_episode
from simd_client.evaluation.evaluator import RUN_KEYWORDS
from simd_client.wire.trees import stack

# LeRobot is imported inside functions: workers load this module, and need neither its policies nor PyTorch.

_LIMIT_IF_NONE = 500
"""As LeRobot's."""
_BATCHED_TYPES = ("act", "diffusion")
"""Of other policies, LeRobot's interface does not say what `select_action` remembers or looks at."""


def evaluate(
    policy: Any, env_config: Any, preprocessor: Any, postprocessor: Any, episodes: int = 50, **keywords: Any
) -> Report:
    """One run of an `Evaluator`. It takes the keywords of `simd_client.evaluate`."""
    for_the_run = {name: keywords.pop(name) for name in (*RUN_KEYWORDS, "noise") if name in keywords}
    with Evaluator(env_config, policy.config, **keywords) as evaluator:
        evaluator.stays_warm = False
        return evaluator.run(policy, preprocessor, postprocessor, episodes, **for_the_run)


class Evaluator(evaluation.Evaluator):
    """Keeps the simulators running between checkpoints. Its tasks are named "suite" or "suite/number"."""

    def __init__(self, env_config: Any, policy_config: Any, **keywords: Any) -> None:
        self._env_config, self._shape = env_config, _shape_of(policy_config)
        settings, (chunk, history) = env_config.sim_settings(), self._shape
        integration = importlib.import_module(f"lerobot.sim.integrations.{settings['type']}")
        if not hasattr(integration, "env_fns"):
            raise ValueError(f"LeRobot builds {settings['type']} only as a batch, and evaluate needs single envs")
        suites = integration.env_fns(task=settings["task"], n_envs=1, **settings.get("kwargs", {}))
        keys = {"action_chunk": chunk, "draw_last": history} if chunk > 1 else {}
        tasks = {
            suite if len(own) == 1 else f"{suite}/{number}": {
                "factory": functools.partial(_Env, settings, suite, number, history),
                **keys,
            }
            for suite, own in suites.items()
            for number in own
        }
        keywords.setdefault("metrics", {"max_reward": "last"})
        keywords["skip_unseen_frames"] = keywords.get("skip_unseen_frames", True) and chunk > 1
        super().__init__(tasks, **keywords)

    def run(  # type: ignore[override]
        self,
        policy: Any,
        preprocessor: Any,
        postprocessor: Any,
        episodes: int = 50,
        *,
        noise: Any = None,
        **keywords: Any,
    ) -> Report:
        """`noise` is the first sample of a diffusion, as a tensor of horizon x action size; by default it is drawn."""
        from lerobot.envs import make_env_pre_post_processors

        if _shape_of(policy.config) != self._shape:
            raise ValueError("this policy has another chunk or history than the config that the evaluator was given")
        env_before, env_after = make_env_pre_post_processors(self._env_config, policy.config)
        model = _Model(policy, [env_before, preprocessor, postprocessor, env_after], noise)
        with contextlib.ExitStack() as restore:
            restore.callback(policy.train, policy.training)
            policy.eval()
            if policy.config.type not in _BATCHED_TYPES:
                return super().run(per_episode(model.for_one_episode), episodes, **keywords)
            model.reset()
            return super().run(lambda observations, rows: model.answer_batch(observations, rows), episodes, **keywords)


def _shape_of(config: Any) -> tuple[int, int]:
    """The actions in a chunk, and the frames in a history."""
    if config.type not in _BATCHED_TYPES or getattr(config, "temporal_ensemble_coeff", None) is not None:
        return 1, 1
    return config.n_action_steps, config.n_obs_steps


class _Model:
    """A policy with its four processors."""

    def __init__(self, policy: Any, processors: list[Any], noise: Any) -> None:
        self._policy, self._processors, self._noise = policy, processors, noise

    def reset(self) -> None:
        for part in (self._policy, *self._processors):
            part.reset()

    def for_one_episode(self) -> Any:
        """A copy with a memory of its own, and the same weights."""
        from lerobot.processor.relative_action_processor import bind_relative_anchor

        shared = {id(tensor): tensor for tensor in (*self._policy.parameters(), *self._policy.buffers())}
        own = copy.deepcopy(self, shared)
        bind_relative_anchor(own._policy, own._processors[1])
        return own.answer_one

    def answer_one(self, observation: dict[str, Any], episode: Episode) -> Any:
        from lerobot.processor import policy_output_to_transition, transition_to_policy_action

        action = self._call(self._policy.select_action, self._prepare(stack([observation]), [episode], -1), 1)
        return self._finish(transition_to_policy_action(policy_output_to_transition(action)))[0]

    def answer_batch(self, observations: dict[str, Any], episodes: list[Episode]) -> Any:
        import torch

        config, (chunk, history) = self._policy.config, _shape_of(self._policy.config)
        frames = [self._prepare(observations, episodes, place) for place in range(history)]
        batch = frames[-1]
        if config.type == "diffusion":
            batch = {key: torch.stack([frame[key] for frame in frames], dim=1) for key in config.input_features}
        actions = self._call(self._policy.predict_action_chunk, batch, len(episodes))
        if getattr(config, "temporal_ensemble_coeff", None) is not None:
            return self._finish(torch.cat([self._ensemble(*row) for row in zip(actions, episodes)]))
        steps = [self._finish(actions[:, step]) for step in range(chunk)]
        return torch.stack(steps, dim=1) if chunk > 1 else steps[0]

    def _ensemble(self, actions: Any, episode: Episode) -> Any:
        if not episode.state:
            episode.state["ensembler"] = copy.deepcopy(self._policy.temporal_ensembler)
        return episode.state["ensembler"].update(actions[None].clone())

    def _prepare(self, observations: dict[str, Any], episodes: list[Episode], place: int) -> Any:
        from lerobot.envs.utils import prepare_canonical_observation

        batch = prepare_canonical_observation({key: value[:, place] for key, value in observations.items()})
        return self._processors[1](self._processors[0]({**batch, "task": [one.info["prompt"] for one in episodes]}))

    def _call(self, method: Any, batch: Any, rows: int) -> Any:
        import torch

        config = self._policy.config
        noise = {} if self._noise is None else {"noise": self._noise.expand(rows, *self._noise.shape[-2:])}
        precision = torch.autocast(torch.device(config.device).type) if config.use_amp else contextlib.nullcontext()
        with torch.no_grad(), precision:
            return method(batch, **noise)

    def _finish(self, action: Any) -> Any:
        return self._processors[3]({"action": self._processors[2](action)})["action"].float()


class _Env(gymnasium.Wrapper[Any, Any, Any, Any]):
    """One task, with LeRobot's keys. Each array has a first axis over the latest `history` steps."""

    def __init__(self, settings: dict[str, Any], suite: str, number: int, history: int) -> None:
        integration = importlib.import_module(f"lerobot.sim.integrations.{settings['type']}")
        (make,) = integration.env_fns(task=settings["task"], n_envs=1, **settings.get("kwargs", {}))[suite][number]
        super().__init__(make())
        self._suite, self._canonical = suite, integration.canonical_observation
        self._frames: deque[Any] = deque(maxlen=history)
        self._max_reward = -np.inf
        if not self.has_wrapper_attr("_max_episode_steps"):
            self._max_episode_steps = _LIMIT_IF_NONE
        example = stack([self._canonical(copy.deepcopy(self.env.observation_space).sample())] * history)
        bounds: dict[str, tuple[Any, Any]] = {
            key: (0, 255) if one.dtype == np.uint8 else (-np.inf, np.inf) for key, one in example.items()
        }
        self.observation_space = gymnasium.spaces.Dict(
            {key: gymnasium.spaces.Box(*bounds[key], one.shape, one.dtype) for key, one in example.items()}
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed)
        self._frames.extend([self._canonical(observation)] * (self._frames.maxlen or 1))
        self._max_reward = -np.inf
        prompt = getattr(self.env, "task_description", getattr(self.env, "task", self._suite))
        return stack(self._frames), {**info, "prompt": str(prompt)}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._frames.append(self._canonical(observation))
        self._max_reward = max(self._max_reward, float(reward))
        info = {**info, **(info.get("metrics") or {}), "max_reward": self._max_reward}
        return stack(self._frames), reward, terminated, truncated, info
