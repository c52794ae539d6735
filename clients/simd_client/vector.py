"""Many remote envs as one Gymnasium vector env, in lockstep or first-ready."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Sequence
from typing import Any, Dict, Tuple, TypeVar

from gymnasium.error import AlreadyPendingCallError, ResetNeeded
from gymnasium.vector import utils

from simd_client.batched.rows import lease, rows_for
from simd_client.core import results
from simd_client.core.calls import Call
from simd_client.core.description import Description
from simd_client.core.first_ready import FirstReady
from simd_client.core.journal import Entry
from simd_client.core.old_gymnasium import HAS_MODES, VectorEnv
from simd_client.core.old_gymnasium import AutoresetMode as AutoresetMode
from simd_client.core.session import Session, delivers
from simd_client.errors import SimdError
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block

Results = Tuple[Any, Any, Any, Any, Dict[str, Any]]
_View = TypeVar("_View", bound="RemoteVectorEnv")


def make_vec(
    env: Any,
    num_envs: int | None = None,
    autoreset_mode: str | AutoresetMode | None = None,
    **keywords: Any,
) -> RemoteVectorEnv:
    """Starts `num_envs` instances of `env`, all or none. Keywords are as for `make`.

    `env` and `kwargs` may be lists, with an entry for each env. `num_envs` is by default their length, or else 1.
    `autoreset_mode` is by default Gymnasium's, or a batched simulator's own; if that declares none, this does.
    """
    mode = None if autoreset_mode is None else parse_mode(autoreset_mode)
    count = _count(env, keywords) if num_envs is None else num_envs
    return RemoteVectorEnv(*lease(Recipe.from_keywords(env, keywords, count), count, mode), mode)


def _count(env: Any, keywords: dict[str, Any]) -> int:
    return next((len(given) for given in (env, keywords.get("kwargs") or None) if isinstance(given, (list, tuple))), 1)


def start(env: Any, count: int | None, keywords: dict[str, Any]) -> tuple[Session, Description]:
    """An instance for each env, which a batched simulator refuses."""
    count = _count(env, keywords) if count is None else count
    session = Session(Recipe.from_keywords(env, keywords, count), count)
    return session, session.lease()


def parse_mode(mode: str | AutoresetMode) -> AutoresetMode:
    for known in AutoresetMode:
        if mode is known or str(mode).lower() in (known.name.lower(), known.value.lower()):
            return known
    raise ValueError(f"autoreset_mode must be one of {[known.value for known in AutoresetMode]}, not {mode!r}")


def _observation_spaces(session: Session, description: Description, count: int) -> tuple[Any, Any]:
    """The batch's, and a single env's."""
    mode, single = session.recipe.observation_mode, description.observation_space
    if isinstance(mode, tuple):
        return mode
    if mode == "same":
        return utils.batch_space(single, count), single
    if description.observation_spaces is None:  # Kept there for copies, which have no instances to ask.
        found = filter(None, map(session.description_of, session.rows))
        description.observation_spaces = [own.observation_space for own in found]
    return utils.batch_differing_spaces(description.observation_spaces), single


class RemoteVectorEnv(VectorEnv):
    """For a batched simulator the results are its own, and `ids` and counts must come to whole processes."""

    _may_step_ended_envs = False

    def __init__(self, session: Session, description: Description, autoreset_mode: AutoresetMode | None) -> None:
        self._simd_session, self._description, self._first_ready = session, description, FirstReady(session)
        self.num_envs = session.recipe.batch.total if session.recipe.batch else len(session.rows)
        self.observation_mode, self.render_mode = session.recipe.observation_mode, description.render_mode
        self.observation_space, self.single_observation_space = _observation_spaces(session, description, self.num_envs)
        self._rows = rows = rows_for(session, description, autoreset_mode, self.single_observation_space)
        self.action_space, self.single_action_space = rows.batched_action_space, rows.action_space
        self.autoreset_mode = rows.mode
        self.metadata = {**description.metadata, **({"autoreset_mode": rows.mode} if HAS_MODES else {})}
        session.instances.description = description

    @property
    def instance_ids(self) -> list[str | None]:
        """For each env. Those of a batch share one."""
        return self._rows.instance_ids

    @property
    def simd_transport(self) -> str | None:
        """Either "local" or "grpc"; None before first use."""
        return self._simd_session.instances.transport_name

    @delivers
    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._reset_results(self._simd_session.run(self._resets(seed, options)))

    @delivers
    def step(self, actions: Any) -> Results:
        if self._first_ready.awaited:
            raise AlreadyPendingCallError("recv() the results that are on their way, or reset()", "send")
        return self._results(self._simd_session.run(self._steps(self._simd_session.rows, actions)))

    @delivers
    def async_reset(self, seed: Any = None, options: Any = None, ids: Any = None) -> None:
        """Starts resets in the envs `ids`, by default in all. `recv` returns each first observation with reward 0.

        `seed` and `options` may be lists, with an entry for each of those envs.
        """
        if blocks := self._resets(seed, options, None if ids is None else self._rows.rows_of(ids)):
            self._first_ready.send(blocks)

    @delivers
    def send(self, actions: Any, ids: Any = None) -> None:
        """Starts a step in each of the envs `ids`, by default in all."""
        rows = self._simd_session.rows if ids is None else self._rows.rows_of(ids)
        if busy := [row for row in rows if row in self._first_ready.awaited]:
            envs = self._rows.envs_in(busy).tolist()
            raise AlreadyPendingCallError(f"envs {envs} have results that recv() has not returned", "send")
        if rows:
            self._first_ready.send(self._steps(rows, actions))

    @delivers
    def recv(
        self, count: int | None = None, timeout: float | None = None, batched: bool = True
    ) -> tuple[Any, Any, Any, Any, Any, Any]:
        """The results of the first `count` envs to be ready, by default of all that are under way, and their ids.

        After `timeout` seconds it returns those that are ready, which may be none. Without `batched`, each of the five
        is a list of the envs' own values. An env's error is raised by itself: the other results stay for the next call.
        """
        if self._rows.is_batched and not batched:
            raise ValueError("a batched simulator's envs have no results of their own for recv(batched=False)")
        wanted = self._rows.rows_to_take(count, self._first_ready.awaited)
        rows, call = self._first_ready.take(wanted, math.inf if timeout is None else time.monotonic() + timeout)
        if batched:
            return (*self._results(call, rows), self._rows.envs_in(rows))
        found = results.Results(self._simd_session, call.results, rows).unbatched()
        call.raise_first_error(found)
        return (*found, self._rows.envs_in(rows))

    def _resets(self, seed: Any, options: Any, rows: Sequence[int] | None = None) -> list[Block]:
        blocks = self._rows.resets(seed, options, self._simd_session.rows if rows is None else rows)
        self._first_ready.discard(block.rows[0] for block in blocks)
        return blocks

    def _reset_results(self, call: Call) -> tuple[Any, dict[str, Any]]:
        found: tuple[Any, dict[str, Any]] = self._rows.reset_results(call)
        self._rows.raise_first_error(call, found)
        return found

    def _steps(self, rows: tuple[int, ...], actions: Any) -> list[Block]:
        must_be_reset = self._rows.op == ops.STEP and not self._may_step_ended_envs
        if must_be_reset and (unreset := [row for row in rows if self._simd_session.envs[row].over]):
            envs = self._rows.envs_in(unreset).tolist()
            raise _EpisodeOver(f"envs {envs} have ended; reset them with options={{'reset_mask': ...}}")
        return self._rows.steps(actions, rows)

    def _results(self, call: Call, rows: Sequence[int] | None = None) -> Results:
        found: Results = self._rows.results(call, rows)
        if call.errors:
            self._rows.raise_first_error(call, found)
        return found

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result of calling `name`, or the attribute itself if it is not callable."""
        return tuple(self._rows.call(name, args, kwargs, range(self.num_envs)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets `name` in every env: to one value each if `values` is a list or tuple, else all to it."""
        values = values if isinstance(values, (list, tuple)) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"{len(values)} values were given for {self.num_envs} envs")
        self._rows.write(name, values, range(self.num_envs))

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: Any) -> None:
        self._simd_session.close()

    def __enter__(self: _View) -> _View:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _simd_saved_view(self) -> dict[str, Any]:
        if self._first_ready.awaited:
            raise AlreadyPendingCallError("recv() the results that are on their way before saving", "send")
        return {"kind": "vector", "autoreset_mode": self.autoreset_mode.value}

    @classmethod
    def _simd_from_view(cls, session: Session, description: Description, view: dict[str, Any]) -> RemoteVectorEnv:
        envs = cls.__new__(cls)  # A subclass's own constructor would start instances.
        RemoteVectorEnv.__init__(envs, session, description, parse_mode(view["autoreset_mode"]))
        return envs

    def _simd_kind(self) -> Any:
        """The nearest class that pickle can find by its name."""
        kinds = type(self).__mro__
        return next(kind for kind in kinds if getattr(sys.modules[kind.__module__], kind.__name__, None) is kind)

    def __reduce__(self) -> Any:
        """The recipe, never the connection: a copy gets instances of its own at its first reset."""
        session = self._simd_session
        journals = [list(map(tuple, env.journal.lasting())) for env in session.envs]
        made_of = session.recipe, len(journals), self._description, self.autoreset_mode
        return _copy, (*made_of, journals, self._simd_kind())


def _copy(
    recipe: Recipe,
    count: int,
    description: Description,
    mode: AutoresetMode,
    journals: list[Any] | None = None,
    kind: type[RemoteVectorEnv] = RemoteVectorEnv,
) -> RemoteVectorEnv:
    entries = [[Entry(*entry) for entry in journal] for journal in journals or [[]] * count]
    return kind._simd_from_view(Session(recipe, count, entries), description, {"autoreset_mode": mode})


class _EpisodeOver(SimdError, ResetNeeded, AssertionError):
    """An AssertionError too, because that is what SyncVectorEnv raises."""
