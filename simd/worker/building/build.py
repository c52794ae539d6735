"""From the daemon's spec to a wrapped env, and from that env to its description."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Callable, cast

import numpy as np

from simd.worker.building import graphics, trainer, wrappers
from simd.worker.building.compat import parameters_of, supply_spaces
from simd.worker.building.import_hooks import after_import
from simd.worker.building.other_apis import FromDmEnv, FromDreamer, FromPettingZoo, LegacyEnv, is_modern
from simd.worker.faults import Unbuildable
from simd.worker.layers import layers, outermost, unadapted
from simd.worker.spec import WorkerSpec
from simd_client.wire.decoding import from_base64
from simd_client.wire.objects import permission_in
from simd_client.wire.space_watch import NAMES

if TYPE_CHECKING:
    from simd.config.models import Wrapping


def load(name: str | Callable[..., Any]) -> Any:
    """The object that "module:attribute" names. A trainer's callable stands for itself."""
    if callable(name):
        return name
    module, _, path = name.partition(":")
    found: Any = importlib.import_module(module)
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            raise Unbuildable(f"{name} does not exist: {found!r} has no {attribute!r}")
        found = getattr(found, attribute)
    return found


def construct(factory: Callable[..., Any], kwargs: dict[str, Any], spaces: dict[str, Any] | None = None) -> Any:
    """Calls a factory as `gymnasium.make` would, and adapts what it returns if that has an older or another API.

    `spaces` has those that the env's table declares.
    """
    kwargs = dict(kwargs)
    limit, render_mode = kwargs.pop("max_episode_steps", None), kwargs.get("render_mode")
    if limit is not None and not (isinstance(limit, (int, np.integer)) and (limit == -1 or limit > 0)):
        raise Unbuildable(f"max_episode_steps must be a whole number above 0, or -1 for no limit, not {limit!r}")
    try:
        env = factory(**kwargs)
    except TypeError as error:
        # Before gym 0.26 the mode was an argument of render(), not of the constructor.
        if "render_mode" not in kwargs or not rejects_render_mode(error):
            raise
        del kwargs["render_mode"]
        env = factory(**kwargs)
        if is_modern(env) and env.render_mode not in (None, render_mode):
            raise
    for form in (FromDmEnv, FromDreamer, FromPettingZoo):
        if form.fits(env):
            env = form(env, render_mode)
            break
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise Unbuildable(f"the factory returned a {type(env).__name__}, which lacks reset or step")
    supply_spaces(env, spaces or {})
    if not is_modern(env):
        env = LegacyEnv(env, render_mode)
    elif env.metadata is None:  # As robosuite leaves it.
        env.metadata = {}
    elif env.render_mode is None and render_mode in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = render_mode
    return env if limit is None or limit == -1 else wrappers.TimeLimit(env, int(limit))


def rejects_render_mode(error: TypeError) -> bool:
    # The others are what a class with no constructor says, in 3.8 if it is Generic. Gymnasium adds the kwargs after it.
    signs = ("keyword argument 'render_mode'", "() takes no arguments", "__new__() takes exactly one argument")
    return any(sign in str(error) for sign in signs)


def build(spec: WorkerSpec, place: int = 0) -> Any:
    """An adapter is a module with `make(options, kwargs)`, which returns an env in Gymnasium's style.

    Its `prepare(options)`, if it has one, makes its simulator's library importable.
    """
    sys.path[1:1] = [folder for folder in spec["path"] if folder not in sys.path[1 : 1 + len(spec["path"])]]
    code, own = trainer.TrainersCode(spec) if spec["code"] else None, spec["each"][place]
    trainer.seed_generators(spec["seeds"], spec["rows"][place])
    if place == 0:
        after_import("multiprocessing.shared_memory", trainer.track_only_own_shared_memory)
        if spec["settings"]:
            trainer.apply_settings(from_base64(spec["settings"]))
    adapter = importlib.import_module(spec["adapter"])
    options = {**spec["options"], "spaces": spec["spaces"], "batch": spec["batch"]}
    if hasattr(adapter, "prepare"):
        adapter.prepare(options)
    kwargs = {**_arguments(spec, spec), **_arguments(own, spec)}
    if code and spec["factories"]:
        factory, given = code.load(spec["factories"][own["factory"]])
        code.register_specs()
        options, kwargs = {**options, "factory": factory}, {**given, **kwargs}
    wrapping: Wrapping = cast(Any, SimpleNamespace(**spec["wrapping"]))
    make = functools.partial(adapter.make, options)
    if wrapping.pixels:
        kwargs.setdefault("render_mode", "rgb_array")
    env: Any = None
    if spec["prefer_rgb_array"] and "render_mode" not in kwargs:
        try:
            env = make({**kwargs, "render_mode": "rgb_array"})
        except TypeError as error:
            if not rejects_render_mode(error):
                raise
    if env is None:
        env = make(kwargs)
    _refuse_shared_names(env, options.get("factory"), set(spec["taken"]) - kwargs.keys())
    if wrapping.render_quality == "fast":
        graphics.drop_shadows_and_reflections(env)
    draw_last = wrapping.draw_last if wrapping.skip_unseen_frames else None
    if wrapping.action_repeat > 1:
        env = wrappers.ActionRepeat(env, wrapping.action_repeat, draw_last)
    if wrapping.pixels:
        env = wrappers.Pixels(env, keep_state=wrapping.pixels == "with_state")
    if spec["batch"]:
        env.hold(_wrap(env.simulator, spec, code))
    else:
        env = _wrap(env, spec, code)
    if spec["is_rebuilt"]:  # It is built as the first was, but must not repeat that one's episodes.
        trainer.seed_generators([f"{seed} {spec['builds']}" for seed in spec["seeds"]], spec["rows"][place])
    return wrappers.ActionChunk(env, wrapping.action_chunk, draw_last) if wrapping.action_chunk else env


def _refuse_shared_names(env: Any, factory: Any, taken: set[str]) -> None:
    core = getattr(env, "unwrapped", env)
    maker = taken and load(factory or getattr(getattr(core, "spec", None), "entry_point", None) or type(core))
    for name in taken.intersection(_keywords_of(maker, type(core))):
        raise Unbuildable(
            f"both simd and the env take `{name}`. Give the env its own with kwargs={{{name!r}: ...}}; "
            "the keyword is then simd's."
        )


def _keywords_of(maker: Any, kind: type) -> Iterator[str]:
    """What it takes, and what its `**kwargs` may pass on to the env's class and that one's bases."""
    for function in (maker, *(vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base))):
        parameters = parameters_of(function)
        yield from parameters
        if all(one.kind is not inspect.Parameter.VAR_KEYWORD for one in parameters.values()):
            return


def _wrap(env: Any, spec: WorkerSpec, code: trainer.TrainersCode | None) -> Any:
    for wrapper in spec["wrappers"]:
        env = load(wrapper["name"])(env, **wrapper["kwargs"])
    return code.wrap(env) if code else env


def _arguments(part: Mapping[str, Any], spec: WorkerSpec) -> dict[str, Any]:
    def need(module: str) -> None:
        """An enum must be the very one that the env will compare it with."""
        if spec["allowed"] is not None and module not in sys.modules:
            raise Unbuildable(f"the daemon is restricted, so it does not import {module} for an argument")
        with contextlib.suppress(ImportError):  # Then the env does not have it either.
            importlib.import_module(module)

    packed = {name: from_base64(text, permission_in(spec), need) for name, text in part["packed_kwargs"].items()}
    return {**part["kwargs"], **packed}


def describe(env: Any, spec: WorkerSpec) -> dict[str, Any]:
    stack = list(layers(env))
    core = env.unwrapped
    registered = getattr(unadapted(core), "spec", None)
    limits = [vars(layer)["_max_episode_steps"] for layer in stack[:-1] if "_max_episode_steps" in vars(layer)]
    takes_several_steps = any(isinstance(layer, (wrappers.ActionRepeat, wrappers.ActionChunk)) for layer in stack)
    as_registered = not (takes_several_steps or spec["wrappers"] or spec["code"]) and spec["allowed"] is None
    wrapper_types = (f"{base.__module__}.{base.__qualname__}" for layer in stack[:-1] for base in type(layer).__mro__)
    objects = {"own_spec": [getattr(env, "spec", None)], **{name: getattr(outermost(env), name) for name in NAMES}}
    return {
        "observation_space": env.observation_space,
        "action_space": env.action_space,
        "metadata": dict(env.metadata),
        "render_mode": getattr(env, "render_mode", None),
        "spec": {
            "max_episode_steps": min(limits, default=None),
            "reward_threshold": getattr(registered, "reward_threshold", None),
            "nondeterministic": getattr(registered, "nondeterministic", False),
            "limit_is_outermost": as_registered and spec["options"].get("id") is not None and len(limits) == 1,
        },
        "wrappers": [type(layer).__name__ for layer in stack[:-1]],
        "attributes": None if hasattr(type(core), "__getattr__") else sorted({n for e in stack for n in dir(e)}),
        "has_one_space": outermost(env).observation_space is outermost(env).action_space,
        "wrapper_types": list(dict.fromkeys(wrapper_types)),
        "specs_used": trainer.specs_used,
        "batch": env.abilities() if spec["batch"] else None,
        **(objects if permission_in(spec).dump else {}),
    }
