"""simd's envs for Stable-Baselines3: a VecEnv, and stand-ins for SB3's own classes and its `make_vec_env`."""

from __future__ import annotations

import contextlib
import copy
import functools
import multiprocessing
import os
import time
import warnings
from collections.abc import Sequence
from typing import Any, Callable, TypeVar

import numpy as np
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import VectorEnv
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from simd_client.batched.rows import BatchRows, lease
from simd_client.core import attributes, results
from simd_client.core.calls import Call
from simd_client.core.description import Description
from simd_client.core.old_gymnasium import AutoresetMode
from simd_client.core.rows import Rows
from simd_client.core.session import Session, delivers, start_callables
from simd_client.env import make
from simd_client.errors import SimdError, reporting_env_errors
from simd_client.making.recipe import Recipe
from simd_client.vector import parse_mode
from simd_client.wire import decoding
from simd_client.wire.decoding import from_base64
from simd_client.wire.encoding import to_base64
from simd_client.wire.records import Placeholder

_View = TypeVar("_View", bound="RemoteVecEnv")


class RemoteVecEnv(vec_env.VecEnv):
    """Its output is that of a DummyVecEnv over Monitors."""

    _simd_kind = "sb3"
    _rows: Rows
    _rows_class = Rows
    _sequence: Any = list
    _under_way: Call | None = None
    _log: EpisodeLog | None = None

    def __init__(self, session: Session, description: Description) -> None:
        self._simd_session, self._description = session, description
        spaces = description.observation_space, description.action_space
        if session.recipe.batch:
            self._rows = rows = BatchRows(session, description)
            if not (rows.mode is AutoresetMode.SAME_STEP or rows.has_masks):
                session.close()
                raise ValueError(
                    f"SB3 needs an env to be reset in the step that ends its episode. {session.recipe.env} is batched, "
                    f'and cannot do that: its autoreset mode is "{rows.mode.name.lower()}", and it has no reset_mask.'
                )
        else:
            self._rows = self._rows_class(session, len(session.rows), AutoresetMode.SAME_STEP, spaces)
        vec_env.VecEnv.__init__(self, self._rows.count, *spaces)
        if not isinstance(self, vec_env.SubprocVecEnv):
            self.metadata = description.metadata

    @classmethod
    def _of(cls: type[_View], session: Session, description: Description) -> _View:
        venv = cls.__new__(cls)  # A subclass's own constructor would start instances.
        RemoteVecEnv.__init__(venv, session, description)
        return venv

    def _keep_log(self) -> EpisodeLog:
        self._log = EpisodeLog(self.env_is_wrapped(Monitor))
        return self._log

    @property
    def instance_ids(self) -> list[str | None]:
        return self._rows.instance_ids

    @delivers
    def reset(self) -> Any:
        session, rows, self._under_way = self._simd_session, self._rows, None
        seeds = self._seeds[0] if rows.is_batched else self._seeds  # They count up, and few simulators take a list.
        call = session.run(rows.resets(seeds, [options or None for options in self._options], session.rows))
        rows.raise_first_error(call)
        self._reset_seeds()
        self._reset_options()
        if self._log:
            self._log.begin()
        observations, infos = rows.listed_reset(call)
        self.reset_infos = self._sequence(infos)
        return observations

    @delivers
    def step(self, actions: Any) -> Any:
        self.step_async(actions)
        return self.step_wait()

    @delivers
    def step_async(self, actions: Any) -> None:
        # Whoever started the last step never got its result.
        self._simd_session.interrupted |= self._under_way is not None
        self._under_way = None
        self._under_way = self._simd_session.send(self._rows.listed_steps(actions))

    @delivers
    def step_wait(self) -> Any:
        if self._under_way is None:
            raise NoAsyncCallError("step_wait() was called without step_async()", "step")
        self._simd_session.wait(call := self._under_way)
        self._under_way = found = None
        if step := self._rows.listed_results(call):
            infos, dones = step.infos, np.logical_or(step.terminated, step.truncated)
            if log := self._log:
                log.returns += step.rewards.reshape(-1)
                log.lengths += step.stepped
                if call.invented:
                    log.lengths[self._rows.envs_in(call.invented)] -= 1
                for index in np.flatnonzero(dones).tolist():
                    log.end(index, infos[index])
            for info, terminated, truncated in zip(infos, step.terminated, step.truncated):
                info["TimeLimit.truncated"] = truncated and not terminated
            for index, observation in step.last_observations.items():
                infos[index]["terminal_observation"] = observation
            if firsts := step.first_infos:
                self.reset_infos = self._sequence([firsts.get(*pair) for pair in enumerate(self.reset_infos)])
            rewards = step.rewards if isinstance(self, vec_env.SubprocVecEnv) else step.rewards.astype(np.float32)
            found = step.observations, rewards, dones, self._sequence(infos)
        if call.errors:
            self._rows.raise_first_error(call, found)
        return found

    def _ids(self, indices: VecEnvIndices) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        # It is asked for while the VecEnv is being built, and a batch need not have one.
        if attr_name == "render_mode" and (self._rows.is_batched or not self._simd_session.uses):
            return [self._description.render_mode for _ in self._ids(indices)]
        return self._rows.read(attr_name, self._ids(indices))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        ids = self._ids(indices)
        self._rows.write(attr_name, [value] * len(ids), ids)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._rows.call(method_name, method_args, method_kwargs, self._ids(indices))

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        rows = [index // self._rows.size for index in self._ids(indices)]
        if wrapper_class is Monitor and self._log:
            return [True] * len(rows)
        session, name = self._simd_session, f"{wrapper_class.__module__}.{wrapper_class.__qualname__}"
        alike = {session.envs[row].description: row for row in rows}
        found = {text: session.description_of(row) or self._description for text, row in alike.items()}
        # By its bare name too: an env with its own interpreter may have another release of a library.
        is_in = {
            text: name in (own.wrapper_types or ())
            or (not session.recipe.is_callable and wrapper_class.__name__ in own.wrappers)
            for text, own in found.items()
        }
        return [is_in[session.envs[row].description] for row in rows]

    def has_attr(self, attr_name: str) -> bool:
        with contextlib.suppress(AttributeError):
            RemoteVecEnv.get_attr(self, attr_name)
            return True
        return False

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array" and not self._rows.is_batched:
            warnings.warn(f'images need the render mode "rgb_array", not {self.render_mode!r}', stacklevel=2)
            return [None] * self.num_envs
        return self._rows.call("render", (), {}, range(self.num_envs))

    def _simd_saved_view(self) -> dict[str, Any]:
        if self._under_way:
            raise AlreadyPendingCallError("call step_wait() before saving", "step")
        # In base64, if it may hold pickles: the rest is read before the user's consent is known.
        permission = self._simd_session.permission
        infos = to_base64(self.reset_infos, True, permission) if permission.dump else self.reset_infos
        log = self._log.saved() if self._log else {}
        next_reset = to_base64((list(self._seeds), list(self._options)), False, permission)
        return {"kind": self._simd_kind, **log, "reset_infos": infos, "next_reset": next_reset}

    @classmethod
    def _simd_from_view(cls, session: Session, description: Description, view: dict[str, Any]) -> RemoteVecEnv:
        venv, infos = cls._of(session, description), view["reset_infos"]
        venv.reset_infos = from_base64(infos, session.permission) if isinstance(infos, str) else infos
        if "next_reset" in view:
            venv._seeds, venv._options = from_base64(view["next_reset"], session.permission)
        if "returns" in view:
            venv._keep_log().resume(view)
        return venv

    def close(self) -> None:
        if self._log:  # First, since an env's own close() may raise.
            self._log.close()
        self._simd_session.close()


class EpisodeLog:
    def __init__(self, monitored: Sequence[bool]) -> None:
        """`monitored` says which envs have a Monitor of their own, whose word then stands."""
        self._monitored = monitored
        self.returns, self.lengths = np.zeros(len(monitored)), np.zeros(len(monitored), int)
        self._started = time.time()
        self._writers: list[ResultsWriter] = []
        self._files: dict[str, Any] = {}

    def write_to(
        self, folder: str | os.PathLike[str], env_id: str, first_rank: int, monitor_kwargs: dict[str, Any]
    ) -> None:
        keys = (*monitor_kwargs.get("reset_keywords", ()), *monitor_kwargs.get("info_keywords", ()))
        self._files = {"folder": os.path.abspath(folder), "env_id": env_id, "first_rank": first_rank, "keys": keys}
        self._open(lambda _: monitor_kwargs.get("override_existing", True), **self._files)

    def _open(
        self, starts_anew: Callable[[str], bool], folder: str, env_id: str, first_rank: int, keys: tuple[str, ...]
    ) -> None:
        header: dict[str, float | str] = {"t_start": self._started, "env_id": env_id}
        self._columns = ("r", "l", "t", *keys)
        for rank in range(first_rank, first_rank + len(self._monitored)):
            path = os.path.join(folder, f"{rank}.{Monitor.EXT}")
            self._writers.append(ResultsWriter(path, header, keys, starts_anew(path)))

    def saved(self) -> dict[str, Any]:
        return {"returns": self.returns, "lengths": self.lengths, "started": self._started, "files": self._files}

    def resume(self, saved: dict[str, Any]) -> None:
        """Its files go on from their last line."""
        self.returns, self.lengths = saved["returns"], saved["lengths"]
        self._started, self._files = saved.get("started", self._started), saved.get("files", {})
        try:
            if self._files:
                self._open(lambda path: not os.path.exists(path), **self._files)
        except OSError as error:  # It may have been saved on another host.
            self.close()
            folder = self._files["folder"]
            raise SimdError(f"the loaded env cannot log to its monitor_dir: {error}. Make {folder} writable.") from None

    def begin(self) -> None:
        self.returns[:], self.lengths[:] = 0, 0

    def end(self, index: int, info: dict[str, Any]) -> None:
        if not self._monitored[index]:
            info["episode"] = {
                "r": round(float(self.returns[index]), 6),
                "l": int(self.lengths[index]),
                "t": round(time.time() - self._started, 6),
            }
        self.returns[index] = self.lengths[index] = 0
        if self._writers and "episode" in info:  # A wrapper may end an episode that its Monitor goes on with.
            self._writers[index].write_row({key: info["episode"].get(key, info.get(key)) for key in self._columns})

    def close(self) -> None:
        while self._writers:
            self._writers.pop().close()


def _check_start_method(start_method: str | None) -> None:
    """The trainer starts no process, whichever it is."""
    if start_method is not None:
        multiprocessing.get_context(start_method)


class DummyVecEnv(RemoteVecEnv, vec_env.DummyVecEnv):
    """What `simd run --sync` puts in the place of SB3's class."""

    def __init__(self, env_fns: Sequence[Callable[[], Any]], **keywords: Any) -> None:
        RemoteVecEnv.__init__(self, *start_callables(env_fns, keywords, observation_mode=None))
        self.envs = attributes.handles(self._simd_session)


class _UncastRows(Rows):
    def _observations(self, batch: results.Results) -> Any:
        groups, space = batch.steps + batch.resets, self.observation_space
        is_complete = sum([group.count for group in groups]) == self.count
        if not is_complete or all(_has_dtypes(space, group.members[results.OBSERVATION]) for group in groups):
            return batch.observations(space)
        return vec_env.subproc_vec_env._stack_obs(batch.each(groups, results.OBSERVATION), space)

    def _rewards(self, batch: results.Results) -> Any:
        return np.array(batch.each(batch.steps + batch.finals, results.REWARD, 0.0))


class SubprocVecEnv(RemoteVecEnv, vec_env.SubprocVecEnv):
    """Takes the arguments of SB3's class, and the keywords of `simd_client.make`. Like that, it casts nothing."""

    _simd_kind, _rows_class, _sequence = "subproc", _UncastRows, tuple

    def __init__(self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **keywords: Any) -> None:
        _check_start_method(start_method)
        RemoteVecEnv.__init__(self, *start_callables(env_fns, keywords, observation_mode=None))

    @property
    def waiting(self) -> bool:  # type: ignore[override]
        return self._under_way is not None

    @property
    def closed(self) -> bool:  # type: ignore[override]
        return self._simd_session.closed

    def close(self) -> None:
        with reporting_env_errors():
            super().close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Copies, where the env is a callable. A method, or what cannot be pickled, comes as a handle."""
        values = super().get_attr(attr_name, indices)
        return [self._copy(row, attr_name, value) for row, value in zip(self._ids(indices), values)]

    def _copy(self, row: int, name: str, value: Any) -> Any:
        if not isinstance(value, attributes.RemoteObject):
            return copy.deepcopy(value)  # Which can be written to.
        if callable(value) or not self._simd_session.recipe.is_callable:
            return value
        (whole,) = attributes.call(self._simd_session, [row], name, (), {})
        return value if isinstance(whole, Placeholder) else whole


def _has_dtypes(space: Any, node: decoding.Node) -> bool:
    """Whether a batch of the space's own dtypes would be the same as one that was stacked."""
    if isinstance(space, spaces.Dict) and isinstance(node, decoding.Dict):
        return all(key in node.items and _has_dtypes(part, node.items[key]) for key, part in space.spaces.items())
    return (getattr(node, "dtype", "O"), getattr(node, "shape", ())) == (space.dtype, space.shape)


_KINDS: dict[Any, type[RemoteVecEnv]] = {
    **dict.fromkeys((None, DummyVecEnv, vec_env.DummyVecEnv), RemoteVecEnv),
    **dict.fromkeys((SubprocVecEnv, vec_env.SubprocVecEnv), SubprocVecEnv),
}


def make_vec_env(
    env_id: Any,
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: Any = None,
    wrapper_class: Callable[..., Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
    **keywords: Any,
) -> Any:
    """Stands in for SB3's function of this name. Other keywords are as for `simd_client.make`."""
    if callable(env_id) and env_kwargs:
        env_id, env_kwargs = functools.partial(env_id, **env_kwargs), None
    if vec_env_cls not in _KINDS:  # It drives single envs in its own way.
        single = functools.partial(make, env_id, **{**keywords, **(env_kwargs or {})})
        others = (vec_env_cls, vec_env_kwargs, monitor_kwargs, wrapper_kwargs)
        return env_util.make_vec_env(single, n_envs, seed, start_index, monitor_dir, wrapper_class, None, *others)
    keywords.update(vec_env_kwargs or {})
    if _KINDS[vec_env_cls] is SubprocVecEnv:
        _check_start_method(keywords.pop("start_method", None))
    if wrapper_class or monitor_kwargs:
        wrapper = _monitor_and_wrap(monitor_kwargs or {}, wrapper_class, wrapper_kwargs or {})
        keywords["wrappers"] = [*(keywords.get("wrappers") or ()), wrapper]
    mode = keywords.pop("autoreset_mode", None)  # It declares a batched simulator's.
    recipe = Recipe.from_keywords(env_id, keywords, n_envs)
    recipe.add_kwargs(env_kwargs or {})
    recipe.prefer_rgb_array = not recipe.is_callable  # As SB3 does, so that videos work.
    session, description = lease(recipe, n_envs, mode and parse_mode(mode), preferred_mode="SameStep")
    venv = _KINDS[vec_env_cls]._of(session, description)
    log = venv._keep_log()
    has_code = bool(recipe.code) and not session.recipe.batch
    if monitor_dir is not None:
        name = getattr(venv.get_attr("spec", 0)[0], "id", None) if recipe.is_callable and has_code else recipe.env
        log.write_to(monitor_dir, str(name), start_index, monitor_kwargs or {})
    venv.seed(seed)
    if seed is not None:
        venv.action_space.seed(seed + start_index)
        for row in session.rows if has_code else ():  # A wrapper may sample from it.
            venv.env_method("unwrapped.action_space.seed", seed + start_index + row, indices=row)
    return venv


def _monitor_and_wrap(monitor_kwargs: dict[str, Any], wrapper_class: Any, wrapper_kwargs: dict[str, Any]) -> Any:
    """Monitor must see the env's own rewards and ends, so under a wrapper it runs in the worker."""

    def wrap(env: Any) -> Any:
        if isinstance(env, VectorEnv):
            raise TypeError(
                "wrapper_class and monitor_kwargs are for single envs, and this is a batch. Pass vector wrappers as "
                "wrappers=[...], or wrap the VecEnv."
            )
        env = env if env_util.is_wrapped(env, Monitor) else Monitor(env, None, **monitor_kwargs)
        return wrapper_class(env, **wrapper_kwargs) if wrapper_class else env

    return wrap
