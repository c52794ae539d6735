"""A call's blocks as the arrays and infos of a vector env, exactly as SyncVectorEnv would give them.

Rows of one layout are read together. A number or an array among them is copied as a column, and any other value is
read row by row.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from simd_client.core.old_gymnasium import IS_029
from simd_client.core.session import Session
from simd_client.errors import SimdError
from simd_client.wire import decoding, internals, ops
from simd_client.wire.columns import Block, select
from simd_client.wire.decoding import Node

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
OBSERVATION, REWARD, TERMINATED, TRUNCATED, INFO = 0, 1, 2, 3, -1
_BATCHING_ERRORS = (ValueError, TypeError, AttributeError, IndexError, OverflowError)
_ROWS, _DATA = attrgetter("rows"), attrgetter("data")


class BatchingError(SimdError, ValueError, TypeError):
    """An observation or an info cannot join the batch. SyncVectorEnv raises either of the builtin types."""


class Group:
    """Results of one layout."""

    __slots__ = ("at", "count", "data", "members", "places", "stride")

    def __init__(self, plan: Any, blocks: list[Block], place_of: dict[int, int] | None) -> None:
        self.members, self.stride = plan.root.items, plan.size
        rows, self.data = blocks[0].rows, blocks[0].data
        if len(blocks) > 1:
            rows, self.data = tuple(chain.from_iterable(map(_ROWS, blocks))), b"".join(map(_DATA, blocks))
        self.places = rows if place_of is None else tuple(map(place_of.__getitem__, rows))
        """In the batch."""
        self.count, first = len(rows), self.places[0]
        stop = first + self.count
        in_a_run = self.places[-1] == stop - 1 and self.places == tuple(range(first, stop))
        self.at: Any = slice(first, stop) if in_a_run else np.fromiter(self.places, np.intp, self.count)

    def values(self, node: Node) -> Iterator[tuple[int, Any]]:
        """Each place, with a fresh value."""
        return zip(self.places, node.rows(self.data, self.count, self.stride))


class Results:
    def __init__(self, session: Session, blocks: list[Block], rows: Sequence[int] | None = None) -> None:
        """`rows` gives the order of the batch, which is by default that of all envs."""
        self._session, self._rows = session, session.rows if rows is None else rows
        self._place_of = None if rows is None else {row: place for place, row in enumerate(rows)}
        self.num_envs = len(self._rows)
        began: list[Block] = []
        steps: list[Block] = []
        finals: list[Block] = []
        for block in sorted(blocks, key=_ROWS):
            (began if block.code == ops.BEGAN else steps).append(block)
        if began and sum(map(len, map(_ROWS, blocks))) > self.num_envs:
            reset = set(chain.from_iterable(map(_ROWS, began)))
            ended = [block for block in steps if block.code == ops.ENDED]
            finals = select(ended, reset)
            steps = [block for block in steps if block.code != ops.ENDED]
            if sum(map(len, map(_ROWS, ended))) > sum(map(len, map(_ROWS, finals))):
                steps += select(ended, set(self._rows) - reset)
        self.steps = self._group(steps) if steps else []
        self.resets = self._group(began) if began else []
        self.finals = self._group(finals) if finals else []
        """Steps that ended an episode, whose env was then reset in the same call."""
        self._stepped = self.steps + self.finals

    def _group(self, blocks: list[Block]) -> list[Group]:
        alike: dict[object, list[Block]] = {}
        for block in blocks:
            # Joining rows copies them once more, which pays unless they are a few large arrays.
            joins = type(block.data) is bytes or len(block.data) < 64 * len(block.layout)
            alike.setdefault(block.layout if joins else block, []).append(block)
        groups = []
        for same in alike.values():
            plan = decoding.plan_for(same[0].layout, self._session.permission)
            if plan.placeholders:
                self._session.notices.warn_of_placeholders(same[0].layout)
            groups.append(Group(plan, same, self._place_of))
        return groups

    def observations(self, space: spaces.Space[Any]) -> Any:
        """A fresh batch, in which an env that has no result has its latest observation; None if it has none."""
        groups = self.steps + self.resets
        if sum([group.count for group in groups]) < self.num_envs:
            present = {place for group in groups for place in group.places}
            absent = [self._session.envs[row] for place, row in enumerate(self._rows) if place not in present]
            if any(env.observed is None for env in absent):
                return None
            groups += self._group([env.observed.only(env.index) for env in absent if env.observed])
        return self._stack(space, [(group, group.members[OBSERVATION]) for group in groups], "observation")

    def _stack(self, space: Any, parts: list[tuple[Group, Any]], path: str) -> Any:
        if isinstance(space, ARRAY_SPACES):
            shape, dtype = space.shape, space.dtype
            batch = np.empty((self.num_envs, *shape), dtype)  # type: ignore[misc]
            for group, node in parts:
                column = node.column(group.data, group.count, group.stride)
                if column is None or node.shape != shape or not (node.dtype is dtype or _casts(node.dtype, dtype)):
                    break
                batch[group.at] = column
            else:
                return batch
        elif isinstance(space, spaces.Dict) and all(_has_keys(node, space) for _, node in parts):
            return {
                key: self._stack(part, [(group, node.items[key]) for group, node in parts], f"{path}[{key!r}]")
                for key, part in space.spaces.items()
            }
        return self._stack_values(space, parts, path)

    def _stack_values(self, space: Any, parts: list[tuple[Group, Any]], path: str) -> Any:
        by_place = {place: value for group, node in parts for place, value in group.values(node)}
        values = [by_place[place] for place in range(self.num_envs)]
        try:
            empty: Any = create_empty_array(space, self.num_envs, np.empty)
            return concatenate(space, values, empty) if values else empty
        except (ValueError, TypeError, KeyError, IndexError) as error:
            causes = {row: cause for row, value in zip(self._rows, values) if (cause := _mismatch(space, value, path))}
            if not causes:
                raise
            mismatch = BatchingError("env {}: {}".format(*next(iter(causes.items()))))
            mismatch.indices = list(causes)
            raise mismatch from error

    def scalars(self, member: int, dtype: Any) -> Any:
        """REWARD, TERMINATED or TRUNCATED; 0 for an env that was only reset."""
        batch = np.zeros(self.num_envs, dtype)
        for group in self._stepped:
            column = group.members[member].column(group.data, group.count, group.stride)
            if column is not None and column.ndim == 1:
                batch[group.at] = column
            else:
                for place, value in group.values(group.members[member]):
                    # A tensor of shape (1,) came as an array, which unlike the tensor is no scalar to NumPy.
                    batch[place] = value[0] if isinstance(value, np.ndarray) and value.shape == (1,) else value
        return batch

    def each(self, groups: list[Group], member: int, absent: Any = None) -> list[Any]:
        """That member of each env's result, not batched. Of two results for one env, the later group's."""
        values = [absent] * self.num_envs
        for group in groups:
            for place, value in group.values(group.members[member]):
                values[place] = value
        return values

    def unbatched(self) -> tuple[list[Any], list[Any], list[Any], list[Any], list[Any]]:
        """A step's five results, each as a list of what the envs returned."""
        latest = self.steps + self.resets
        infos = self.each(latest, INFO)
        for group in self.finals:
            for (place, observation), (_, info) in zip(*(group.values(group.members[m]) for m in (OBSERVATION, INFO))):
                infos[place] = {**(infos[place] or {}), "final_obs": observation, "final_info": info}
        terminated, truncated = (self.each(self._stepped, member, False) for member in (TERMINATED, TRUNCATED))
        return self.each(latest, OBSERVATION), self.each(self._stepped, REWARD, 0.0), terminated, truncated, infos

    def infos(self) -> dict[str, Any]:
        try:
            return self._infos_of_029() if IS_029 else self._batch_infos()
        except _BATCHING_ERRORS as error:
            results = self.unbatched()
            clash = _find_clash(dict(zip(self._rows, results[INFO])))
            if clash is None:
                raise
            clash.results = results
            raise clash from error

    def _infos_of_029(self) -> dict[str, Any]:
        """Gymnasium 0.29's are flat, and keep each array apart."""
        infos: dict[str, Any] = {}
        observations, lasts = self.each(self.finals, OBSERVATION), self.each(self.finals, INFO)
        ended = {place for group in self.finals for place in group.places}
        for place, info in enumerate(self.each(self.steps + self.resets, INFO)):
            final = {"final_observation": observations[place], "final_info": lasts[place]} if place in ended else {}
            Infos(self.num_envs)._add_info(infos, {**(info or {}), **final}, place)
        return infos

    def _batch_infos(self) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        groups = self.finals + [group for group in self.steps + self.resets if not _is_empty(group.members[INFO])]
        if len(groups) > 1:
            groups.sort(key=lambda group: min(group.places))  # The first env that has a key sets its type.
        for group in groups:
            node = group.members[INFO]
            if group in self.finals:
                node = decoding.Dict({"final_obs": group.members[OBSERVATION], "final_info": node})
            Infos(self.num_envs).add(infos, group, node)
        return infos


class Infos:
    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs

    def add(self, infos: dict[str, Any], group: Group, node: Node) -> dict[str, Any]:
        if not isinstance(node, decoding.Dict):
            for place, info in group.values(node):
                self._add_info(infos, info or {}, place)
            return infos
        data, count, stride, present = group.data, group.count, group.stride, np.zeros(self.num_envs, bool)
        present[group.at] = True
        for key, item in node.items.items():
            array, column = infos.get(key), item.column(data, count, stride)
            if isinstance(item, decoding.Dict) and key != "final_obs":
                infos[key] = self.add({} if array is None else array, group, item)
            elif column is None or is_special(key, item) or not (array is None or _matches(array, column)):
                for place, value in group.values(item):
                    self._add_info(infos, {key: value}, place)
                continue
            else:
                if array is None:
                    array = infos[key] = np.zeros((self.num_envs, *column.shape[1:]), column.dtype)
                array[group.at] = column
            if (mask := infos.get(name := f"_{key}")) is None:
                infos[name] = present.copy()
            else:
                mask[group.at] = True
        return infos

    def _add_info(self, infos: dict[str, Any], info: dict[str, Any], place: int) -> Any:
        """Gymnasium's own way, which needs only `num_envs`."""
        return internals.find("add_info")(self, infos, info, place)

    def _init_info_arrays(self, kind: type) -> Any:
        """0.29's `_add_info` calls it."""
        return internals.find("init_info_arrays")(self, kind)


def _has_keys(node: Node, space: spaces.Dict) -> bool:
    return isinstance(node, decoding.Dict) and node.items.keys() >= space.spaces.keys()


def _is_empty(node: Node) -> bool:
    return isinstance(node, decoding.Dict) and not node.items


def _casts(given: Any, wanted: Any) -> bool:
    return bool(given == wanted or np.can_cast(given, wanted, "same_kind"))


def _matches(array: Any, column: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == column.dtype and array.shape[1:] == column.shape[1:]


def is_special(key: str, node: Node) -> bool:
    """Gymnasium treats each of these in a way of its own."""
    return key == "final_obs" or (type(node) is decoding.Scalar and node.dtype.kind == "b")


def _mismatch(space: spaces.Space[Any], value: Any, path: str) -> str | None:
    """Why `value` cannot join a batch of `space`."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            try:
                mismatch = _mismatch(part, value[key], f"{path}[{key!r}]")
            except (KeyError, IndexError, TypeError):
                mismatch = f"{path}[{key!r}] is missing"
            if mismatch:
                return mismatch
    elif isinstance(space, ARRAY_SPACES):
        array = np.asarray(value)
        if array.shape != space.shape:
            is_batch = array.ndim > 1 and array.shape[1:] == space.shape
            advice = ". A simulator that steps many envs at once needs `batched = true`" if is_batch else ""
            return f"{path} has shape {array.shape}, but its space says {space.shape}{advice}"
        if not _casts(array.dtype, space.dtype):
            return f"{path} has dtype {array.dtype}, which does not cast to its space's {space.dtype}"
    return None


def _find_clash(infos: Mapping[int, Any], path: str = "info") -> BatchingError | None:
    """Which key keeps these infos, by env, from being batched."""
    for key in dict.fromkeys(key for info in infos.values() for key in info or ()):
        values = {row: info[key] for row, info in infos.items() if info and key in info}
        if all(isinstance(value, dict) for value in values.values()):
            if clash := _find_clash(values, f"{path}[{key!r}]"):
                return clash
            continue
        batch: dict[str, Any] = {}
        for place, (row, value) in enumerate(values.items()):
            try:
                Infos(len(values))._add_info(batch, {key: value}, place)
            except _BATCHING_ERRORS:
                first = next(iter(values))
                both = ", and ".join(f"{_kind(values[one])} in env {one}" for one in dict.fromkeys((first, row)))
                clash = BatchingError(
                    f"{path}[{key!r}] cannot be batched: it is {both}. Give it one type and shape, or make it a list; "
                    "or take the results with recv(batched=False)."
                )
                clash.indices = [row]
                return clash
    return None


def _kind(value: Any) -> str:
    return f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else f"of type {type(value).__name__}"
