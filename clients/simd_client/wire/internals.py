"""The private names of Gymnasium and cloudpickle that simd needs, for want of public ones.

Each is looked up when it is used, so a rename costs only the feature that needs it.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

from simd_client.errors import SimdError

PLACES = {
    "add_info": "gymnasium.vector:VectorEnv._add_info",
    "check_version_exists": "gymnasium.envs.registration:_check_version_exists",
    "classes_by_id": "cloudpickle.cloudpickle:_DYNAMIC_CLASS_TRACKER_BY_ID",
    "ids_by_class": "cloudpickle.cloudpickle:_DYNAMIC_CLASS_TRACKER_BY_CLASS",
    "goes_by_reference": "cloudpickle.cloudpickle:_should_pickle_by_reference",
}
ONLY_IN_029 = {"init_info_arrays": "gymnasium.vector:VectorEnv._init_info_arrays"}
SPACE_GENERATOR = "_np_random"
"""A space's public `np_random` would make a generator where there is none yet."""


class Renamed(SimdError):
    pass


def _owner(name: str) -> tuple[Any, str]:
    module, _, path = {**PLACES, **ONLY_IN_029}[name].partition(":")
    *within, last = path.split(".")
    try:
        owner = functools.reduce(getattr, within, importlib.import_module(module))
        getattr(owner, last)
    except (AttributeError, ImportError):
        package = module.partition(".")[0]
        raise Renamed(f"this {package} has no {path}, which simd needs here; upgrade simd, or pin {package}") from None
    return owner, last


@functools.lru_cache(maxsize=None)
def find(name: str) -> Any:
    return getattr(*_owner(name))


def wrap(name: str, wrapper: Any) -> None:
    """Puts `wrapper(what is there)` in its place."""
    owner, last = _owner(name)
    setattr(owner, last, wrapper(getattr(owner, last)))
