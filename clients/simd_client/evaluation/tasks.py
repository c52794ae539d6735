"""What is to be evaluated: the tasks, and the rules for each of their episodes."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, Callable, Optional

Success = Callable[[Any, Any, Any, Any, dict], Any]  # type: ignore[type-arg]
"""Is given each step's observation, reward, terminated, truncated and info."""
Options = Optional[dict]  # type: ignore[type-arg]


@dataclasses.dataclass(frozen=True)
class Task:
    env: Any
    """A name, a callable or a table, as for `make`. Tasks with an equal one share their instances."""
    options: Options | Callable[[int], Options] = None
    """For `reset`, or a function from an episode's index to them."""
    max_steps: int | None = None
    """Actions in an episode, whatever their chunks."""
    success: Success | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.env, (str, Mapping)) or callable(self.env)):
            raise TypeError(
                "a task's env is a name, a table, or a callable that builds it, such as `lambda: MyEnv()`; "
                f"not a {type(self.env).__name__}"
            )
        if not (self.options is None or isinstance(self.options, Mapping) or callable(self.options)):
            raise TypeError(f"options is a dict, or a function from an index to one, not {self.options!r}")
        if not (self.success is None or callable(self.success)):
            raise TypeError(f"success is a function of a step's five results, not {self.success!r}")
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)

    def options_for(self, index: int) -> Options:
        options = self.options(index) if callable(self.options) else self.options
        if not (options is None or isinstance(options, Mapping)):
            raise TypeError(f"options({index}) must return a dict or None, not a {type(options).__name__}")
        return None if options is None else dict(options)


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


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def complete(tasks: Any, table_keys: dict[str, Any], max_steps: int | None, success: Success | None) -> dict[str, Task]:
    """Each task by its name, with what the call gives for all of them. A task's own settings win."""
    if isinstance(tasks, (str, list, tuple)):
        names = [tasks] if isinstance(tasks, str) else tasks
        tasks = {name: name for name in names} if all(isinstance(name, str) for name in names) else None
    if not (isinstance(tasks, Mapping) and tasks and all(isinstance(name, str) for name in tasks)):
        raise TypeError('tasks takes a dict from names to envs, such as {"push": make_push}, or a list of ids')
    completed = {}
    for name, given in tasks.items():
        try:
            task = given if isinstance(given, Task) else Task(given)
        except TypeError as error:
            raise TypeError(f"tasks[{name!r}]: {error}") from None
        env = _with_keys(task.env, table_keys)
        completed[name] = Task(env, task.options, task.max_steps or max_steps, task.success or success)
    return completed


def _with_keys(env: Any, keys: dict[str, Any]) -> Any:
    if not keys:
        return env
    return {**keys, **(env if isinstance(env, Mapping) else {"id" if isinstance(env, str) else "factory": env})}


def by_env(tasks: Mapping[str, Task]) -> list[tuple[str, ...]]:
    """The names of the tasks, together where one instance can run them."""
    groups: list[list[str]] = []
    for name, task in tasks.items():
        group = next((group for group in groups if _is_same(tasks[group[0]].env, task.env)), None)
        if group is None:
            groups.append([name])
        else:
            group.append(name)
    return list(map(tuple, groups))


def _is_same(one: Any, other: Any) -> bool:
    with contextlib.suppress(ValueError):  # Tables that hold different arrays.
        return bool(one is other or one == other)
    return False
