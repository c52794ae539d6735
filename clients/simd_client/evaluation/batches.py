"""From instances' observations to a policy's batch, and from its answer to their actions. Nothing is cast."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

_NUMERIC = (np.ndarray, np.number, np.bool_, bool, int, float)


def form_of(observation: Any) -> Hashable:
    """Equal for observations that can share a batch."""
    if isinstance(observation, Mapping):
        return frozenset((key, form_of(value)) for key, value in observation.items())
    if type(observation) is tuple:
        return tuple(map(form_of, observation))
    return str((np.shape(observation), np.asarray(observation).dtype)) if isinstance(observation, _NUMERIC) else None


def stack(observations: Sequence[Any]) -> Any:
    """Numbers and arrays gain a first axis. Anything else, such as text, becomes a list."""
    first = observations[0]
    if isinstance(first, Mapping):
        return {key: stack([one[key] for one in observations]) for key in first}
    if type(first) is tuple:
        return tuple(map(stack, zip(*observations)))
    return np.stack(observations) if isinstance(first, _NUMERIC) else list(observations)


def rows_of(actions: Any, count: int, space: Any) -> list[Any]:
    if isinstance(actions, Mapping) and isinstance(space, spaces.Dict):
        columns = [rows_of(actions[key], count, space[key]) for key in space.spaces]
        return [dict(zip(space.spaces, row)) for row in zip(*columns)]
    if isinstance(actions, tuple) and isinstance(space, spaces.Tuple):
        return list(zip(*(rows_of(column, count, part) for column, part in zip(actions, space.spaces))))
    actions = _on_the_host(actions)
    is_sequence = isinstance(actions, (list, tuple)) or np.ndim(actions) > 0
    if not is_sequence or len(actions) != count:
        given = f"{len(actions)} rows" if is_sequence else f"a {type(actions).__name__}"
        raise ValueError(
            f"the policy was given {count} observations, and returned {given}; it must return a row for each"
        )
    return list(actions)


def _on_the_host(value: Any) -> Any:
    """A tensor of PyTorch or JAX as an array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    return np.asarray(value) if hasattr(value, "__array__") and not isinstance(value, np.generic) else value


def batch_of_one(action: Any, space: Any, chunk: int | None, steps_left: int | None) -> Any:
    """For a vector env's `send`. A chunk is cut to `steps_left`."""
    is_listed = chunk is not None and isinstance(action, list)
    if isinstance(space, spaces.Dict):
        parts = {key: [one[key] for one in action] if is_listed else action[key] for key in space.spaces}
        return {key: batch_of_one(part, space[key], chunk, steps_left) for key, part in parts.items()}
    if isinstance(space, spaces.Tuple):
        columns = map(list, zip(*action)) if is_listed else action
        return tuple(batch_of_one(column, part, chunk, steps_left) for column, part in zip(columns, space.spaces))
    action = _on_the_host(action)
    if chunk is None:
        return [action]
    shape = np.shape(action)
    if space.shape and (shape[1:] != space.shape[1:] or not shape or not 0 < shape[0] <= chunk):
        raise ValueError(
            f"with action_chunk = {chunk}, each row that the policy returns must have shape {space.shape}, or fewer "
            f"actions; one has shape {shape}"
        )
    return [action[:steps_left]]
