"""Rows that are processes, each with a batch of envs. The simulator ends its own episodes, and gives its own arrays."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from simd_client.batched import infos as batch_infos
from simd_client.core import attributes
from simd_client.core.calls import Call
from simd_client.core.description import Description
from simd_client.core.old_gymnasium import AutoresetMode
from simd_client.core.results import ARRAY_SPACES
from simd_client.core.rows import Listed, Rows
from simd_client.core.session import Session, start_session
from simd_client.errors import Batched
from simd_client.making.batch_plan import BatchPlan
from simd_client.making.recipe import Recipe
from simd_client.wire import ops, trees
from simd_client.wire.columns import Block
from simd_client.wire.encoding import encode

_MOST_INSTANCES = 4096
_INDEXING_OPTIONS = ("env_idx", "env_id", "env_ids")


class BatchRows(Rows):
    is_batched = True

    def __init__(self, session: Session, description: Description) -> None:
        plan, traits = session.recipe.batch, description.batch
        assert plan and traits
        if lacking := {plan.autoreset_mode, traits.get("asked_mode")} - {None, traits["autoreset_mode"]}:
            session.close()
            its, asked = (AutoresetMode(mode).name.lower() for mode in (traits["autoreset_mode"], lacking.pop()))
            raise ValueError(
                f'{session.recipe.env} is batched, and resets its envs itself: its autoreset mode is "{its}", and it '
                f'lacks "{asked}". Leave autoreset_mode out.'
            )
        own = description.observation_space, description.action_space
        super().__init__(session, plan.total, AutoresetMode(traits["autoreset_mode"]), own)
        self._name, self._traits, self._spans = session.recipe.env, traits, plan.spans
        self._sizes: list[int] = [span.stop - span.start for span in self._spans]
        self.size, self._reward_dtype = self._sizes[0], np.dtype(float)
        self.has_masks: bool = traits["has_masks"] or self.size == 1
        self._final_form = traits["final_key"], traits["stacks_finals"]

    def envs_in(self, rows: Sequence[int]) -> Any:
        return np.concatenate([np.arange(0), *(np.r_[self._spans[row]] for row in rows)])

    def rows_of(self, ids: Any) -> tuple[int, ...]:
        indices = super().rows_of(ids)
        rows = tuple(dict.fromkeys(index // self.size for index in indices))
        if not np.array_equal(indices, self.envs_in(rows)):
            raise self._refusal(f"it takes all {self.size} envs of a process at once, in their order")
        return rows

    def rows_to_take(self, count: int | None, awaited: Collection[int]) -> int:
        sizes = [self._sizes[row] for row in awaited]
        if count is None or not 0 < count < sum(sizes):
            return super().rows_to_take(None if count == sum(sizes) else count, awaited)
        if count % sizes[0] or len(set(sizes)) > 1:
            raise self._refusal(f"a process's envs are ready together, and any {count} cannot be made of {sizes}")
        return count // sizes[0]

    def _refusal(self, consequence: str) -> ValueError:
        return ValueError(f"{self._name} is batched, so {consequence}. envs_per_process makes smaller batches.")

    def steps(self, actions: Any, rows: tuple[int, ...]) -> list[Block]:
        blocks, start, count = [], 0, sum([self._sizes[row] for row in rows])
        for row in rows:
            cut = functools.partial(_cut, slice(start, start := start + self._sizes[row]), count)
            own = trees.map_columns(cut, self.action_space, actions)
            blocks.append(Block.of(self.op, row, own, False, self.session.permission))
        return blocks

    def listed_steps(self, actions: Any) -> list[Block]:
        return self.steps(actions, self.session.rows)

    def resets(self, seed: Any, options: Any, rows: Sequence[int]) -> list[Block]:
        if isinstance(options, list):
            distinct = {id(one): one for one in options}.values()
            if len({encode(one, False, self.session.permission) for one in distinct}) != 1:
                raise ValueError(f"{self._name} is batched, so one reset serves all its envs, with one dict of options")
            options = options[0]
        options, mask = self._take_mask(self._with_indices_as_mask(options) if len(self._spans) > 1 else options)
        count, start = sum(self._sizes[row] for row in rows), 0
        if len(rows) > 1:
            self._refuse_indexing(options, {count, count if mask is None else mask.sum()})
        seeds: Any = {}
        each: Any = {}
        for row in rows:
            own = None if mask is None else mask[self._spans[row]]
            if seed is None or isinstance(seed, numbers.Integral):
                seeds[row] = None if seed is None else int(seed) + self._spans[row].start
            elif len(seed) == count:
                seeds[row] = seed[start : (start := start + self._sizes[row])]
            elif own is not None and len(seed) == mask.sum():  # As ALE takes them.
                seeds[row] = seed[start : (start := start + int(own.sum()))]
            else:
                raise ValueError(f"{len(seed)} seeds were given for {count} envs")
            if own is None:
                each[row] = options
            elif own.any() and self._traits["has_masks"]:
                each[row] = {**options, "reset_mask": own}
            elif own.all():
                each[row] = options or None
            elif own.any():
                raise ValueError(
                    f"{self._name} cannot reset only some envs of a batch, as far as simd knows. If its reset obeys "
                    'options["reset_mask"], say so with metadata["reset_mask"] = True.'
                )
        return self.session.resets(list(each), seeds, each)

    def _with_indices_as_mask(self, options: Any) -> Any:
        if not (self._traits["takes_env_idx"] and isinstance(options, Mapping) and "env_idx" in options):
            return options
        options, mask = dict(options), np.zeros(self.count, bool)
        mask[trees.to_numpy(options.pop("env_idx"))] = True
        return {**options, "reset_mask": mask}

    def _refuse_indexing(self, options: Any, counts: set[int]) -> None:
        """Each process counts its envs from 0, so it would take such an option to mean other envs."""
        for key, value in options.items() if isinstance(options, Mapping) else ():
            lengths = {len(leaf) for leaf in trees.leaves(value) if type(leaf) is list or getattr(leaf, "shape", None)}
            if key in _INDEXING_OPTIONS or lengths & counts:
                raise ValueError(
                    f"the option {key!r} seems to index envs, and {self._name}'s are in several processes. Use "
                    "reset_mask, or one process, or give each its own options with async_reset(options=..., ids=...)."
                )

    def results(self, call: Call, rows: Sequence[int] | None = None) -> Any:
        session, rows = self.session, self.session.rows if rows is None else rows
        if not rows:
            return super().results(call, rows)
        steps: dict[int, Any] = {}
        resets: dict[int, Any] = {}
        for block in call.results:
            session.notices.warn_of_placeholders(block.layout)
            (resets if block.code == ops.BEGAN else steps).update(zip(block.rows, block.values(session.permission)))
        parts = [self._part(row, steps.get(row), resets.get(row)) for row in rows]
        if len(parts) == 1 or None in parts:
            return None if None in parts else parts[0]
        observations, rewards, terminated, truncated, infos = zip(*parts)
        return (
            trees.join(self.observation_space, observations),
            *map(np.concatenate, (rewards, terminated, truncated)),
            batch_infos.join(self.observation_space, infos, list(map(np.logical_or, terminated, truncated))),
        )

    def _part(self, row: int, step: Any, reset: Any) -> Any:
        if step and type(step[2]) is not bool:  # What simd puts in a lost step's place has plain flags.
            self._reward_dtype = getattr(step[1], "dtype", self._reward_dtype)
            for key in batch_infos.FINAL_KEYS:
                if key in step[4]:
                    self._final_form = key, not batch_infos.is_listed(step[4][key])
            return step
        size, env, is_cut = self._sizes[row], self.session.envs[row], bool(step and step[3])
        if not (step or reset or env.observed):
            return None
        infos = batch_infos.for_each(step[4], size) if step else {}
        if reset:
            own = reset[1]
            told = batch_infos.for_each({"simd": own["simd"]}, size) if "simd" in own else {}
            infos = {**own, **told, **(self._finals(step[0], infos, size) if is_cut else {})}
        observations = (reset or step)[0] if reset or step else env.observation()
        return observations, np.zeros(size, self._reward_dtype), np.zeros(size, bool), np.full(size, is_cut), infos

    def _finals(self, observations: Any, infos: dict[str, Any], size: int) -> dict[str, Any]:
        """Those of a lost process's episodes, in the form that the simulator gives its own."""
        key, is_stacked = self._final_form
        finals = {key: observations, "final_info": infos}
        if not is_stacked:
            finals[key] = trees.objects(trees.split(self.observation_space, observations))
            if key == "final_observation":  # Gymnasium 0.29
                finals["final_info"] = trees.objects(batch_infos.split(infos, size))
        return {**finals, **{f"_{name}": np.ones(size, bool) for name in finals}}

    def listed_reset(self, call: Call) -> tuple[Any, list[Any]]:
        observations, infos = self.reset_results(call)
        return observations, batch_infos.split(infos, self.count)

    def listed_results(self, call: Call) -> Listed | None:
        if (found := self.results(call)) is None:
            return None
        observations, rewards, terminated, truncated, batched = found
        dones = np.logical_or(terminated, truncated)
        ended, finals = np.flatnonzero(dones).tolist(), None
        for key in batch_infos.FINAL_KEYS:
            finals, _ = batched.pop(key, finals), batched.pop(f"_{key}", None)
        infos = batch_infos.split(batched, self.count)
        last_infos = [info.pop("final_info", info) for info in infos]
        if self.mode is AutoresetMode.SAME_STEP:
            firsts = {index: infos[index] for index in ended}
            for index in ended:
                infos[index] = dict(last_infos[index] or {})
        else:
            finals, (observations, firsts) = observations, self._begin_episodes(dones, call, observations)
        if finals is None or batch_infos.is_listed(finals):
            lasts = {} if finals is None else {index: finals[index] for index in ended}
        else:
            lasts = {index: trees.take(self.observation_space, finals, index) for index in ended}
        for info in infos:
            info.pop("episode", None)  # SB3 takes it for the end of one, and ManiSkill gives it at every step.
        stepped = np.zeros(self.count, int)
        stepped[self.envs_in([row for block in call.results if block.code != ops.BEGAN for row in block.rows])] = 1
        flags = [np.asarray(one, bool).tolist() for one in (terminated, truncated)]
        return Listed(observations, np.asarray(rewards), flags[0], flags[1], infos, stepped, lasts, firsts)

    def _begin_episodes(self, dones: Any, step: Call, observations: Any) -> tuple[Any, dict[int, Any]]:
        """The observations after it, and the first infos. A loss that is about to be raised is left for later."""
        dones[self.envs_in(list(step.errors))] = False
        if not dones.any():
            return observations, {}
        call = self.session.run(self.resets(None, {"reset_mask": dones}, self.session.rows))
        self.raise_first_error(call)
        observations, infos = self.listed_reset(call)
        return observations, {index: infos[index] for index in np.flatnonzero(dones).tolist()}

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], ids: Sequence[int]) -> list[Any]:
        if name == "spec":
            return [None] * len(ids)
        rows = self.rows_of(ids)
        return self._for_each_env(rows, attributes.call(self.session, rows, name, args, kwargs))

    def read(self, name: str, ids: Sequence[int]) -> list[Any]:
        if name == "spec":
            return [None] * len(ids)
        found = attributes.read(self.session, rows := self.session.rows, name)
        values = self._for_each_env(
            rows, [[functools.partial(_call_one, own)] if callable(own) else own for own in found]
        )
        return [values[index] for index in ids]

    def write(self, name: str, values: Sequence[Any], ids: Sequence[int]) -> None:
        rows, given = self.rows_of(ids), iter(values)
        each = [[next(given) for _ in range(self._sizes[row])] for row in rows]
        alike = [own[:1] if all(value is own[0] for value in own) else own for own in each]
        attributes.write(self.session, rows, name, alike)

    def _for_each_env(self, rows: Sequence[int], by_row: Sequence[Sequence[Any]]) -> list[Any]:
        """Each process gives a value for each of its envs, or one for all."""
        return [value for own, row in zip(by_row, rows) for value in list(own) * (self._sizes[row] // len(own))]


def _cut(span: slice, count: int, space: Any, column: Any) -> Any:
    is_bfloat16 = trees.is_bfloat16(column)
    if isinstance(space, ARRAY_SPACES):
        column = np.asarray(trees.to_numpy(column))
    elif isinstance(space, (spaces.Dict, spaces.Tuple)):
        kind = type(space).__name__
        raise TypeError(f"a batch of actions of a {kind} space is a {kind.lower()} with an array for each of its parts")
    if len(column) != count:
        raise ValueError(f"{len(column)} actions were given for {count} envs")
    return {trees.BFLOAT16: column[span]} if is_bfloat16 else column[span]


def _call_one(method: Any, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)[0]


def lease(recipe: Recipe, count: int, mode: Any, preferred_mode: str | None = None) -> tuple[Session, Description]:
    """The session's recipe has a `batch` if it is one. Of a name only the daemon knows that, and tells by refusing."""
    Session.check_count(count)
    told = {**(recipe.table or {}), **recipe.limits}
    most = told.get("envs_per_process")
    if told.get("batched") is not True:
        with contextlib.suppress(Batched):
            if count > _MOST_INSTANCES and len(recipe.addresses) == 1 and not recipe.uses_ray:
                # A request for so many is turned down before its name is looked up.
                start_session(recipe, 1)[0].close()
            return start_session(recipe, count)
    _refuse_what_no_batch_can(recipe)
    plan = BatchPlan(
        int(count), most if type(most) is int and most > 0 else int(count), mode and mode.value, preferred_mode
    )
    while True:
        try:
            return start_session(dataclasses.replace(recipe, batch=plan, prefer_rgb_array=False), len(plan.spans))
        except Batched as refusal:
            if not 0 < refusal.most < plan.most:
                raise
            plan = plan._replace(most=refusal.most)


def _refuse_what_no_batch_can(recipe: Recipe) -> None:
    if recipe.replays:
        raise ValueError(
            f'{recipe.env} is batched, so it cannot have on_crash="{recipe.on_crash}": a simulator that steps all its '
            'envs at once cannot replay one of them. Use "truncate".'
        )
    if len(recipe.members) > 1:
        raise ValueError(
            f"{recipe.env} is batched, so one call builds all its envs, and it takes no list of envs or of kwargs"
        )
    if recipe.observation_mode != "same":
        raise ValueError(f"{recipe.env} is batched, so its envs have one space, and it takes no observation_mode")
