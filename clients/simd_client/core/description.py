"""What a worker says of its env once it is built. It comes over REST, so reading it starts no gRPC."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from gymnasium.envs.registration import EnvSpec

from simd_client.errors import SpawnFailed, from_exception
from simd_client.making.recipe import Recipe
from simd_client.wire.decoding import Malformed, from_base64
from simd_client.wire.objects import PLAIN, Permission
from simd_client.wire.records import Placeholder

SPEC_FIELDS = ("max_episode_steps", "reward_threshold", "nondeterministic")
_HINT = '. If that is intended, pass observation_mode="different".'


@dataclasses.dataclass
class Description:
    observation_space: Any
    action_space: Any
    metadata: dict[str, Any]
    render_mode: str | None
    spec: dict[str, Any]
    wrappers: list[str]
    attributes: list[str] | None
    """The env's attribute names, or None if it makes them up as they are asked for."""
    code: dict[str, Any] | None = None
    """The versions and files that it runs."""
    has_one_space: bool | None = None
    """Its two spaces are one object."""
    wrapper_types: list[str] | None = None
    """The full names of its wrappers' classes, and of their bases."""
    own_spec: list[Any] | None = None
    """Holds its `spec`, if objects cross whole."""
    batch: dict[str, Any] | None = None
    """A batched simulator's `autoreset_mode`, and whether it `has_masks` and `has_threads`."""
    observation_spaces: list[Any] | None = None
    """Each env's, for a vector env in which they may differ."""

    @classmethod
    def shared_by(
        cls, descriptions: Sequence[str], env: str, observation_mode: Any = "same", permission: Permission = PLAIN
    ) -> Description:
        """The description of instances that are to act as one vector env.

        Where `observation_mode` is None, as for SB3's classes, action spaces may differ in their bounds too.
        """
        names = [field.name for field in dataclasses.fields(cls)]
        try:
            first, *others = [
                cls(*map(from_base64(text, permission).get, names)) for text in dict.fromkeys(descriptions)
            ]
        except Malformed as error:
            raise SpawnFailed(f"this program cannot represent the spaces of {env}: {error}") from None
        for other in others:
            for name in ("observation_space", "action_space"):
                one, another = getattr(first, name), getattr(other, name)
                is_strict = observation_mode == "same" or (name == "action_space" and observation_mode is not None)
                if not (_are_equal(one, another) or (not is_strict and _batch_alike(one, another))):
                    hint = _HINT if name == "observation_space" and _batch_alike(one, another) else ""
                    message = f"instances of {env} differ in their {name}: {one} and {another}{hint}"
                    raise from_exception(SpawnFailed, ["builtins.RuntimeError"], message, "")  # As Gymnasium's is.
        if first.has_one_space:
            first.action_space = first.observation_space
        return first


def space_text(space: Any) -> str:
    """The same in any process."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(space))


def _are_equal(one: Any, another: Any) -> bool:
    text = space_text(one)  # Equality overlooks a Dict's key order, and a custom space may not define it.
    return text == space_text(another) and (text != repr(one) or bool(one == another))


def _batch_alike(one: Any, another: Any) -> bool:
    from gymnasium.spaces import utils

    try:
        return bool(utils.is_space_dtype_shape_equiv(one, another))
    except (AttributeError, NotImplementedError, TypeError):  # An older Gymnasium, or a custom space.
        return type(one) is type(another) and (one.shape, one.dtype) == (another.shape, another.dtype)


def entry_point(fields: dict[str, Any]) -> str:
    return "simd_client.registry:make_unlimited" if fields.get("max_episode_steps") else "simd_client.env:make"


def spec_for(recipe: Recipe, description: Description | None) -> Any:
    """An env's own holds code, so only a callable's can cross. Any other's `make()` goes through simd."""
    assert description
    if description.own_spec and not isinstance(description.own_spec[0], Placeholder):
        return description.own_spec[0]
    remote = description.spec
    fields = {name: remote[name] for name in SPEC_FIELDS if name in remote}
    name = re.sub(r"[^\w.-]", ".", recipe.env.rpartition(":")[2].strip("<>"))
    return EnvSpec(
        f"simd/{name}",
        entry_point=entry_point(fields if remote.get("limit_is_outermost") else {}),
        kwargs={**recipe.keywords(), "env": recipe.source},
        disable_env_checker=True,
        order_enforce=False,
        **fields,
    )
