"""Gymnasium ids that lead to simd, for trainers that take only an id."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import warnings
from typing import Any, NamedTuple

import gymnasium

from simd_client.core.description import SPEC_FIELDS, entry_point
from simd_client.daemons import autostart
from simd_client.errors import DaemonUnavailable, SimdError
from simd_client.making.recipe import Recipe
from simd_client.placement import own_ids
from simd_client.wire import internals

_IMPORT_PATIENCE_SECONDS = 0.7
_IN_PLACE_OF = " in place of "


class _Offer(NamedTuple):
    fields: dict[str, Any] = {}
    """Of its spec."""
    keywords: dict[str, Any] = {}
    """What a worker needs beside the name."""


class _DaemonWasDown(DaemonUnavailable, gymnasium.error.NameNotFound):
    pass


def register(*envs: str, namespace: str | None = "simd", **keywords: Any) -> list[str]:
    """Registers `envs`, or else all that can start, and returns their ids.

    Keywords are as for `make`, and become the ids' defaults. With `namespace=None` an env takes over its
    original id, for trainers that look up hyperparameters by id.
    """
    recipe = Recipe.from_keywords("", keywords)
    try:
        # There is no daemon to ask until Ray has started one.
        offers = {} if recipe.uses_ray else _offers_in(_list_envs(recipe))
    except DaemonUnavailable:
        if not _may_autostart(recipe):
            raise
        offers = _own_offers(same_interpreter=True)
    # A given address is pinned, because trainers pickle specs into processes that may not share the environment.
    defaults = recipe.keywords()
    if not envs:
        return _register_all(offers, namespace, defaults)
    return [_register(name, offers.get(name, _Offer()), namespace, defaults) for name in envs]


def register_on_import() -> None:
    """Registers what the daemon can start, or this program's own ids if none answers at once."""
    answers: list[Any] = []
    failures = [f"no answer came within {_IMPORT_PATIENCE_SECONDS} s."]
    recipe = None

    def ask(recipe: Recipe) -> None:
        try:
            answers.append(_list_envs(recipe, _IMPORT_PATIENCE_SECONDS))
        except (SimdError, ValueError) as error:
            failures.append(str(error))

    try:
        recipe = Recipe.from_keywords("", {})
    except ValueError as error:
        failures.append(f"SIMD_ADDRESS: {error}")
    if recipe and not recipe.uses_ray:
        # A thread, because a name lookup has no timeout.
        asker = threading.Thread(target=ask, args=(recipe,), name="simd-registry", daemon=True)
        asker.start()
        asker.join(_IMPORT_PATIENCE_SECONDS)
    elif recipe:
        failures.append("Ray starts its daemons only for an env.")
    answer = answers[0] if answers else None
    _register_all(_offers_in(answer) if answer else _own_offers(bool(recipe and _may_autostart(recipe))), "simd", {})
    _explain_missing_ids(None if answer else failures[-1])


def _may_autostart(recipe: Recipe) -> bool:
    return recipe.unaddressed and autostart.is_possible()


def _list_envs(recipe: Recipe, timeout: float = 10.0) -> Any:
    """From the first daemon that can be reached."""
    for address in recipe.addresses:
        try:
            with recipe.host(address).connect(timeout) as connection:
                answer = connection.request("GET", "/v1/envs")
            if not (isinstance(answer, dict) and {"envs", "gymnasium"} <= answer.keys()):
                raise DaemonUnavailable(f"{address} is not a simd daemon")
            return answer
        except SimdError:
            if address == recipe.addresses[-1]:
                raise


def _offers_in(answer: dict[str, Any]) -> dict[str, _Offer]:
    return {
        **(_own_offers(same_interpreter=True) if answer.get("python_prefix") == sys.prefix else {}),
        **{name: _Offer(fields) for name, fields in answer["gymnasium"].items()},
        **{env["name"]: _Offer() for env in answer["envs"]},
    }


def _own_offers(same_interpreter: bool) -> dict[str, _Offer]:
    """This program's ids that a worker can build. In another interpreter, only Gymnasium's own are sure to be."""
    offers = {}
    for spec in filter(None, map(own_ids.original, list(gymnasium.registry))):
        keywords = own_ids.keywords_for(spec) if same_interpreter or own_ids.is_stock(spec) else None
        if keywords is not None:
            offers[spec.id] = _Offer({name: getattr(spec, name) for name in SPEC_FIELDS}, keywords)
    return offers


def _register_all(offers: dict[str, _Offer], namespace: str | None, defaults: dict[str, Any]) -> list[str]:
    ids = []
    for name, offer in offers.items():
        with contextlib.suppress(ValueError):
            ids.append(_register(name, offer, namespace, defaults))
    return ids


def _register(name: str, offer: _Offer, namespace: str | None, defaults: dict[str, Any]) -> str:
    bare = name.rpartition(":")[2]
    env_id = f"{namespace}/{bare.replace('/', '.')}" if namespace else bare
    creator = entry_point(offer.fields)
    if original := own_ids.original(env_id):
        own_ids.taken_over[env_id] = original
        if isinstance(original.entry_point, str):
            # rl-zoo3 tells Atari, MiniGrid and others by words in the entry point. See `__getattr__`.
            creator = f"{__name__}:{creator.partition(':')[2]}{_IN_PLACE_OF}{original.entry_point.replace(':', '.')}"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Registering again is how the defaults change.
            gymnasium.register(
                env_id,
                entry_point=creator,
                vector_entry_point="simd_client.vector:make_vec",
                kwargs={"env": name, **offer.keywords, **defaults},
                disable_env_checker=True,  # The worker has both already.
                order_enforce=False,
                **offer.fields,
            )
    except gymnasium.error.Error as error:
        raise ValueError(f"{name!r} cannot be registered as {env_id!r}: {error}") from None
    return env_id


def _explain_missing_ids(failure: str | None) -> None:
    """Gymnasium has no hook for a failed lookup, so this wraps the function that words its error."""

    def explaining(check: Any, ns: str | None, name: str, version: int | None) -> None:
        try:
            check(ns, name, version)
        except gymnasium.error.UnregisteredEnv as error:
            if ns != "simd":
                raise
            if own_ids.original(name if version is None else f"{name}-v{version}"):
                raise type(error)(
                    f"{error} This program has that id, but registered it after simd_client was imported (then call "
                    "simd_client.register()), or in a way that the daemon's workers cannot import."
                ) from None
            if failure:
                raise _DaemonWasDown(
                    f"{error} A daemon's configured names are missing, because none could be asked when simd_client "
                    f"was imported: {failure}"
                ) from None
            raise

    with contextlib.suppress(internals.Renamed):
        internals.wrap("check_version_exists", lambda check: functools.partial(explaining, check))


def make_unlimited(env: str, **keywords: Any) -> gymnasium.Env[Any, Any]:
    """For specs that hold the time limit. With one in the worker too, a longer limit would have no effect."""
    from simd_client.env import make

    return make(env, **{**keywords, "max_episode_steps": -1})


def __getattr__(name: str) -> Any:
    """The entry point of an id that was taken over, such as "make in place of ale_py.env.AtariEnv"."""
    from simd_client.env import make

    if _IN_PLACE_OF not in name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return make_unlimited if name.startswith("make_unlimited") else make
