"""A policy's answer as the action or the chunk that an env takes. Nothing is cast that NumPy can hold."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from simd_client.core.results import ARRAY_SPACES
from simd_client.wire import trees

_CHUNK_KEYS = ("chunk_steps", "chunk_rewards", "chunk_success", "chunk_earlier_steps", "frame_drawn")


class BadAction(ValueError):
    """The policy's answer does not fit the env."""


def _copied(value: Any) -> Any:
    """With tensors as arrays. A policy may write its next answer into the same memory."""
    value = trees.to_numpy(value)
    if isinstance(value, np.generic) or not hasattr(value, "__array__"):
        return copy.deepcopy(value)
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array.copy()


def rows_of(answer: Any, count: int, space: Any) -> list[Any]:
    def listed(_: Any, column: Any) -> list[Any]:
        column = _copied(column)
        is_sequence = isinstance(column, (list, tuple)) or np.ndim(column) > 0
        if not is_sequence or len(column) != count:
            given = f"{len(column)} rows" if is_sequence else f"a {type(column).__name__}"
            raise BadAction(
                f"the policy was given {count} observations, and returned {given}; it must return a row for each"
            )
        return list(column)

    return trees.split(space, answer, listed) or [{}] * count


def checked(action: Any, space: Any, chunk: int | None, name: str = "action") -> Any:
    """`space` is the env's, so with a `chunk` it is a batch. A chunk comes back in the form of that batch."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        keys: Any = list(space.spaces if isinstance(space, spaces.Dict) else range(len(space.spaces)))
        is_listed = chunk and isinstance(action, list)
        try:
            given = [[one[key] for one in action] if is_listed else action[key] for key in keys]
        except (LookupError, TypeError):
            raise BadAction(f"the policy's {name} must have the parts {keys}, and is {action!r:.200}") from None
        parts = [checked(part, space[key], chunk, f"{name}[{key!r}]") for key, part in zip(keys, given)]
        return dict(zip(keys, parts)) if isinstance(space, spaces.Dict) else tuple(parts)
    if not isinstance(space, ARRAY_SPACES):
        return copy.deepcopy(action)
    action = list(map(_copied, action)) if isinstance(action, (list, tuple)) else _copied(action)
    try:
        array = np.asarray(action)
    except ValueError:  # Rows of several lengths.
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise BadAction(f"the policy's {name} must be numbers, and is {action!r:.200}")
    _check_shape(array.shape, tuple(space.shape or ()), chunk, name)
    if not np.isfinite(array).all():
        raise BadAction(f"the policy's {name} holds NaN or infinity: {array!s:.200}")
    return array if chunk else action


def _check_shape(shape: tuple[int, ...], wanted: tuple[int, ...], chunk: int | None, name: str) -> None:
    if chunk and not (shape and shape[1:] == wanted[1:] and 0 < shape[0] <= chunk):
        raise BadAction(
            f"with action_chunk = {chunk}, the policy's {name} must have shape {wanted}, or fewer actions; "
            f"one has shape {shape}"
        )
    if not chunk and shape != wanted:
        advice = f". If that is a chunk of actions, pass action_chunk={shape[0]}" if shape[1:] == wanted else ""
        raise BadAction(f"the policy's {name} must have shape {wanted}, and one has shape {shape}{advice}")


def part_of(chunk: Any, start: int, stop: int | None = None) -> Any:
    return trees.map_leaves(lambda column: column[start:stop], chunk)


def length_of(chunk: Any) -> int:
    return len(next(trees.leaves(chunk)))


def without_chunk_keys(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in _CHUNK_KEYS}
