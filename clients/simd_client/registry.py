"""Gymnasium ids under `simd/`, for trainers that take only an id."""

from __future__ import annotations

import contextlib
import threading
import warnings
from typing import TYPE_CHECKING, Any

import gymnasium

from simd_client.core.spec import SPEC_FIELDS, entry_point
from simd_client.errors import SimdError

if TYPE_CHECKING:
    from simd_client.recipe import Recipe

_IMPORT_PATIENCE_SECONDS = 0.7


def register(*envs: str, namespace: str | None = "simd", **keywords: Any) -> list[str]:
    """Registers `envs`, or else all that the daemon offers, and returns their ids.

    Keywords are as for `make`, and become the ids' defaults. With `namespace=None` an env takes over its
    original id, for trainers that look up hyperparameters by id.
    """
    from simd_client.recipe import Recipe

    recipe = Recipe.from_keywords("", keywords)
    offered = _offered(recipe)
    # The address is pinned, because trainers pickle specs into processes that may not share the environment.
    defaults = recipe.keywords()
    if not envs:
        return _register_all(offered, namespace, defaults)
    return [_register(name, offered.get(name, {}), namespace, defaults) for name in envs]


def register_on_import() -> None:
    """Registers this program's own Gymnasium ids, and the daemon's if it answers at once."""
    offered = {
        spec.id: {name: getattr(spec, name) for name in SPEC_FIELDS}
        for spec in gymnasium.registry.values()
        if spec.namespace != "simd"
    }
    answers: list[dict[str, dict[str, Any]]] = []

    # Imported here, because a thread would wait for the lock on this package until its import ends.
    from simd_client.recipe import Recipe

    def ask() -> None:
        with contextlib.suppress(SimdError, ValueError, KeyError, TypeError):
            answers.append(_offered(Recipe.from_keywords("", {}), _IMPORT_PATIENCE_SECONDS))

    # A thread, because a name lookup has no timeout.
    asker = threading.Thread(target=ask, name="simd-registry", daemon=True)
    asker.start()
    asker.join(_IMPORT_PATIENCE_SECONDS)
    _register_all({**offered, **(answers[0] if answers else {})}, "simd", {})


def _offered(recipe: Recipe, timeout: float = 10.0) -> dict[str, dict[str, Any]]:
    """The spec fields of each env that the first reachable daemon offers."""
    if recipe.uses_ray:  # There is no daemon to ask until Ray has started one.
        return {}
    for address in recipe.addresses:
        try:
            with recipe.host(address).connect(timeout) as connection:
                answer = connection.request("GET", "/v1/envs")
            break
        except SimdError:
            if address == recipe.addresses[-1]:
                raise
    return {**answer["gymnasium"], **{env["name"]: {} for env in answer["envs"]}}


def _register_all(offered: dict[str, dict[str, Any]], namespace: str | None, defaults: dict[str, Any]) -> list[str]:
    ids = []
    for name, fields in offered.items():
        with contextlib.suppress(ValueError):
            ids.append(_register(name, fields, namespace, defaults))
    return ids


def _register(name: str, fields: dict[str, Any], namespace: str | None, defaults: dict[str, Any]) -> str:
    bare = name.rpartition(":")[2]
    env_id = f"{namespace}/{bare.replace('/', '.')}" if namespace else bare
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Registering again is how the defaults change.
            gymnasium.register(
                env_id,
                entry_point=entry_point(fields),
                vector_entry_point="simd_client.vector:make_vec",
                kwargs={"env": name, **defaults},
                disable_env_checker=True,  # The worker has both already.
                order_enforce=False,
                **fields,
            )
    except gymnasium.error.Error as error:
        raise ValueError(f"{name!r} cannot be registered as {env_id!r}: {error}") from None
    return env_id


def make_unlimited(env: str, **keywords: Any) -> gymnasium.Env[Any, Any]:
    """For specs that hold the time limit. With one in the worker too, a longer limit would have no effect."""
    from simd_client.env import make

    return make(env, **{**keywords, "max_episode_steps": -1})
