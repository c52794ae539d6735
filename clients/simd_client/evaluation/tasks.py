"""What is to be evaluated: the tasks, and the rules for each of their episodes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, Callable, Dict, Optional, Union

import numpy as np

from simd_client.pool import check_count

Success = Union[str, Callable[..., Any]]
"""The word "any" or "last", or a function of each step's observation, reward, terminated, truncated and info."""
Options = Optional[Dict[str, Any]]
REDUCTIONS: dict[str, Callable[[Any], Any]] = {
    "max": np.max,
    "min": np.min,
    "mean": np.mean,
    "sum": np.sum,
    "last": lambda values: values[-1],
}
SCORE_NAMES = ("episodes", "errors", "successes", "rate", "rate_low", "rate_high", "reward", "steps")


@dataclasses.dataclass(frozen=True)
class Task:
    env: Any
    """A name, a callable or a table, as for `make`. Tasks with an equal one share their instances."""
    options: Options | Callable[[int], Options] = None
    """For `reset`, or a function from an episode's index to them."""
    max_steps: int | None = None
    """Actions in an episode, whatever their chunks."""
    success: Success | None = None
    run_to_limit: bool | None = None
    """Steps on past `terminated`."""
    seed_decides: bool = False
    """Declares that a reset's seed and options alone decide an episode, whatever came before it."""

    def __post_init__(self) -> None:
        if not (isinstance(self.env, (str, Mapping)) or callable(self.env)):
            raise TypeError(
                "a task's env is a name, a table, or a callable that builds it, such as `lambda: MyEnv()`; "
                f"not a {type(self.env).__name__}"
            )
        if not (self.options is None or isinstance(self.options, Mapping) or callable(self.options)):
            raise TypeError(f"options is a dict, or a function from an index to one, not {self.options!r}")
        if not (self.success in (None, "any", "last") or callable(self.success)):
            raise TypeError(f'success is "any", "last" or a function of the results of a step, not {self.success!r}')
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)

    def options_for(self, index: int) -> Options:
        options = self.options(index) if callable(self.options) else self.options
        if not (options is None or isinstance(options, Mapping)):
            raise TypeError(f"options({index}) must return a dict or None, not a {type(options).__name__}")
        return None if options is None else dict(options)


@dataclasses.dataclass(frozen=True)
class Rules:
    """How a run's episodes end and are scored. A task's own settings win."""

    max_steps: int | None = None
    success: Success = "any"
    run_to_limit: bool = False
    stop_on_success: bool = False
    metrics: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.metrics or {}, Mapping):
            raise TypeError(f'metrics is a dict, such as {{"coverage": "max"}}, not {self.metrics!r}')
        for name, how in (self.metrics or {}).items():
            if not isinstance(name, str) or name in SCORE_NAMES:
                raise ValueError(f"a metric's name is text, and none of {', '.join(SCORE_NAMES)}; not {name!r}")
            if not (callable(how) or how in tuple(REDUCTIONS)):
                raise ValueError(
                    f"metrics[{name!r}] is one of {', '.join(REDUCTIONS)}, or a function of an episode's infos; "
                    f"not {how!r}"
                )

    def apply(self, task: Task) -> Task:
        task = dataclasses.replace(
            task,
            max_steps=task.max_steps or self.max_steps,
            success=task.success or self.success or "any",
            run_to_limit=bool(self.run_to_limit if task.run_to_limit is None else task.run_to_limit),
        )
        if self.stop_on_success and (task.success == "last" or task.run_to_limit):
            raise ValueError('stop_on_success ends an episode early, so it goes with neither "last" nor run_to_limit')
        return task


@dataclasses.dataclass(eq=False)
class Episode:
    """What a policy is told of each row of its batch."""

    task: str
    index: int
    seed: int
    step: int = 0
    """Actions so far. It is 0 again if the episode is run again."""
    info: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The reset's."""
    action_space: Any = None
    """Of its row of the policy's answer."""
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The policy's own, for what it remembers within the episode."""


def by_name(tasks: Any, table_keys: dict[str, Any]) -> dict[str, Task]:
    """Each with `table_keys` added to its env. Equal envs become one object."""
    if isinstance(tasks, (str, list, tuple)):
        names = [tasks] if isinstance(tasks, str) else tasks
        tasks = {name: name for name in names} if all(isinstance(name, str) for name in names) else None
    if not (isinstance(tasks, Mapping) and tasks and all(isinstance(name, str) for name in tasks)):
        raise TypeError('tasks takes a dict from names to envs, such as {"push": make_push}, or a list of ids')
    named: dict[str, Task] = {}
    for name, given in tasks.items():
        try:
            task = given if isinstance(given, Task) else Task(given)
        except TypeError as error:
            raise TypeError(f"tasks[{name!r}]: {error}") from None
        env = _with_keys(task.env, table_keys)
        env = next((other.env for other in named.values() if _is_same(other.env, env)), env)
        named[name] = dataclasses.replace(task, env=env)
    return named


def _with_keys(env: Any, keys: dict[str, Any]) -> Any:
    if not keys:
        return env
    return {**keys, **(env if isinstance(env, Mapping) else {"id" if isinstance(env, str) else "factory": env})}


def _is_same(one: Any, other: Any) -> bool:
    with contextlib.suppress(ValueError):  # Tables that hold different arrays.
        return bool(one is other or one == other)
    return False
