"""Gymnasium spaces as records. Old gym's spaces go in too, and come out as Gymnasium's.

A record's items are the constructor's arguments. Its details are the rest of the space's state, such as its generators
and which of its parts are one object.
"""

from __future__ import annotations

import functools
import importlib
import json
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, Callable, NamedTuple

import numpy as np

from simd_client.wire.internals import SPACE_GENERATOR
from simd_client.wire.limits import MAX_NODES

_PARTS = ("feature_space", "stacked_feature_space", "node_space", "edge_space", "batch_node_space", "batch_edge_space")
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_to_json = json.JSONEncoder(separators=(",", ":"), default=np.ndarray.tolist).encode


def _children(space: Any) -> list[tuple[Any, Any]]:
    held = getattr(space, "__dict__", {})
    members = held.get("spaces")
    listed = members.values() if isinstance(members, Mapping) else members if isinstance(members, tuple) else ()
    return [*enumerate(listed), *((name, held[name]) for name in _PARTS if held.get(name) is not None)]


def parts_of(space: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The space and all within it, each with a path that means the same in any release of Gymnasium."""
    yield path, space
    for name, child in _children(space):
        yield from parts_of(child, f"{path}/{name}")


def generator_states(parts: Mapping[str, Any]) -> str:
    """As JSON, by path: a state, or the path of a part whose generator it shares. Empty if there is no generator."""
    states: dict[str, Any] = {}
    first_user: dict[int, str] = {}
    for path, part in parts.items():
        generator = getattr(part, SPACE_GENERATOR, None)
        if isinstance(generator, np.random.Generator):
            first = first_user.setdefault(id(generator), path)
            states[path] = generator.bit_generator.state if first == path else first
    return _to_json(states) if states else ""


def set_generator_states(parts: Mapping[str, Any], text: str) -> None:
    """In place where it can be, since others may hold the same generator."""
    taken: set[int] = set()
    for path, state in json.loads(text or "{}").items():
        part = parts.get(path)
        if part is None:
            continue
        if isinstance(state, str):
            setattr(part, SPACE_GENERATOR, getattr(parts[state], SPACE_GENERATOR))
            continue
        present = getattr(part, SPACE_GENERATOR, None)
        fits = type(getattr(present, "bit_generator", None)).__name__ == state["bit_generator"]
        if fits and id(present) not in taken:
            present.bit_generator.state = state  # type: ignore[union-attr]
        else:
            setattr(part, SPACE_GENERATOR, new_generator(state))
        taken.add(id(getattr(part, SPACE_GENERATOR)))


def new_generator(state: dict[str, Any]) -> Any:
    name = state["bit_generator"]
    if name not in _BIT_GENERATORS:
        raise ValueError(f"unknown bit generator {name!r}")
    bits = getattr(np.random, name)(0)
    bits.state = state
    return np.random.Generator(bits)


def twins(parts: Mapping[str, Any]) -> dict[str, str]:
    """For each part that is the same object as an earlier one, that one's path."""
    first: dict[int, str] = {}
    return {path: first[id(part)] for path, part in parts.items() if first.setdefault(id(part), path) != path}


def join_twins(space: Any, found: Mapping[str, str]) -> None:
    parts = dict(parts_of(space))
    sizes = dict.fromkeys(parts, 1) if found else {}
    for path in reversed(list(sizes)[1:]):
        sizes[path.rpartition("/")[0]] += sizes[path]
    for path, first in found.items():
        above, _, name = path.rpartition("/")
        # Only parts of one size are joined, so that the space can neither grow nor hold itself.
        if not path or path not in parts or sizes[path] != sizes.get(first):
            continue
        owner, twin = parts[above], parts[first]
        if not name.isdigit():
            setattr(owner, name, twin)
        elif isinstance(owner.spaces, tuple):
            owner.spaces = (*owner.spaces[: int(name)], twin, *owner.spaces[int(name) + 1 :])
        else:
            owner.spaces[list(owner.spaces)[int(name)]] = twin


class Filled(NamedTuple):
    """An array whose elements are all the same, which travels as one element."""

    array: Any


def _spaces() -> Any:
    try:
        return importlib.import_module("gymnasium.spaces")
    except ImportError:
        return importlib.import_module("gym.spaces")


def _bound(array: Any) -> Any:
    # The bounds of a camera's space are as large as its frames.
    return Filled(array) if array.size > 64 and (array == array.flat[0]).all() else np.asarray(array)


def _dtype(space: Any) -> str | None:
    dtype = getattr(space, "dtype", None)  # A subclass may have skipped the base constructor.
    return None if dtype is None else np.dtype(dtype).str


_SPLIT: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "Box": lambda s: (_bound(s.low), _bound(s.high)),
    "Discrete": lambda s: (int(s.n), int(getattr(s, "start", 0)), _dtype(s)),
    "MultiDiscrete": lambda s: (s.nvec, getattr(s, "start", np.zeros_like(s.nvec))),
    "MultiBinary": lambda s: (s.n,),
    "Text": lambda s: (s.min_length, s.max_length, "".join(s.character_list)),
    "Dict": lambda s: (list(s.spaces), list(s.spaces.values())),
    "Tuple": lambda s: (list(s.spaces),),
    "OneOf": lambda s: (list(s.spaces),),
    "Sequence": lambda s: (s.feature_space, getattr(s, "stack", False)),
    "Graph": lambda s: (s.node_space, s.edge_space),
    "Space": lambda s: (getattr(s, "shape", None), _dtype(s)),
    "GraphInstance": tuple,
}


def split_space(value: object) -> tuple[str, tuple[Any, ...]] | None:
    """The record of a space. It goes by class name, so that encoding imports neither library."""
    for base in type(value).__mro__:
        if base.__name__ in _SPLIT and base.__module__.startswith(("gymnasium.spaces", "gym.spaces")):
            return base.__name__, _SPLIT[base.__name__](value)
    return None


def is_custom_space(value: object) -> bool:
    kind = type(value)
    libraries = [base.__module__.startswith(("gymnasium.spaces", "gym.spaces")) for base in kind.__mro__]
    return any(libraries) and not libraries[0]


def outline(value: Any) -> Any:
    """Plain data that is equal for spaces that are, whatever their generators."""
    record = split_space(value)
    if record:
        return record[0], outline(list(record[1])), _traits(value, record[0], with_class=False)
    return list(map(outline, value)) if isinstance(value, list) else value


def _traits(space: Any, name: str, with_class: bool = True) -> dict[str, Any]:
    """What the record's items leave out."""
    traits: dict[str, Any] = {}
    if name == "Dict" and hasattr(space, "sort_keys"):
        traits["sort_keys"] = bool(space.sort_keys)
    if name == "Box" and space.dtype != space.low.dtype:
        traits["dtype"] = _dtype(space)
    for side in ("bounded_below", "bounded_above") if name == "Box" and space.low.dtype.kind != "f" else ():
        if not np.all(flags := getattr(space, side)):  # Integers have no infinity to show it.
            traits[side] = np.packbits(flags).tobytes().hex() if np.any(flags) else ""
    kind, library = type(space), ("gymnasium.", "gym.")
    own = [method for method in ("sample", "contains") if not getattr(kind, method).__module__.startswith(library)]
    if with_class and name == "Space":
        traits["class"] = getattr(space, "class_name", None) or f"{kind.__module__}.{kind.__qualname__}"
    elif with_class and own:
        traits.update({"class": f"{kind.__module__}.{kind.__qualname__}", "own": own})
    return traits


def space_details(space: Any, name: str) -> str:
    """As JSON, or empty: all of a space's state that its record's items leave out."""
    if name not in _SPLIT or name == "GraphInstance":
        return ""
    parts = dict(parts_of(space))
    details = {"generators": generator_states(parts), "twins": twins(parts)}
    details = {**{key: value for key, value in details.items() if value}, **_traits(space, name)}
    return json.dumps(details) if details else ""


def add_details(space: Any, name: str, text: str) -> Any:
    details = json.loads(text)
    if "class" in details and name == "Space":
        space = _stand_in(details["class"], space.shape, space.dtype)
    for method in {"sample", "contains"}.intersection(details.get("own", ())):  # The base type's would differ.
        setattr(space, method, functools.partial(_refuse, str(details["class"])))
    if "sort_keys" in details and hasattr(space, "sort_keys"):
        space.sort_keys = bool(details["sort_keys"])
    if "dtype" in details:
        space.dtype = np.dtype(str(details["dtype"]))
    for side in {"bounded_below", "bounded_above"} & details.keys() if name == "Box" else ():
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(details[side]) or b"\0", np.uint8)).astype(bool)
        setattr(space, side, np.resize(bits, space.shape))
    join_twins(space, details.get("twins", {}))
    set_generator_states(dict(parts_of(space)), details.get("generators", ""))
    return space


def _refuse(class_name: str, *_: Any, **__: Any) -> Any:
    raise NotImplementedError(
        f"the space {class_name} is a class that only the worker has. Give simd the env as a callable, as in "
        "make(lambda: MyEnv()); with a daemon that is not your own on this host, add trust_daemon=True."
    )


def _stand_in(class_name: str, shape: Any, dtype: Any) -> Any:
    space = _stand_in_class()(shape, dtype)
    space.class_name = str(class_name)
    return space


@functools.lru_cache(maxsize=None)
def _stand_in_class() -> Any:
    class CustomSpace(_spaces().Space):  # type: ignore[misc]
        class_name = ""

        def sample(self, *args: Any, **kwargs: Any) -> Any:
            _refuse(self.class_name)

        contains = sample

        def __repr__(self) -> str:
            return f"<simd stand-in for the space {self.class_name}>"

        def __eq__(self, other: object) -> bool:
            return type(other) is type(self) and (repr(other), other.shape) == (repr(self), self.shape)

        def __hash__(self) -> int:
            return hash(self.class_name)

        def __reduce__(self) -> Any:
            return _stand_in, (self.class_name, self.shape, self.dtype), vars(self)

    return CustomSpace


def _box(low: Any, high: Any) -> Any:
    if low.shape != high.shape:
        raise ValueError("a Box's bounds differ in shape")
    return _spaces().Box(low, high, low.shape, low.dtype)


def _discrete(n: int, start: int, dtype: str) -> Any:
    # Older releases lack these keywords, so they are passed only when they matter.
    keywords: dict[str, Any] = {"start": start} if start else {}
    if np.dtype(dtype) != np.int64:
        keywords["dtype"] = np.dtype(dtype).type
    return _spaces().Discrete(n, **keywords)


def _multi_discrete(nvec: Any, start: Any) -> Any:
    return _spaces().MultiDiscrete(nvec, dtype=nvec.dtype, **({"start": start} if start.any() else {}))


def _dict(keys: list[Any], spaces: list[Any]) -> Any:
    # A plain dict would be sorted, which permutes a flattened observation.
    space = _spaces().Dict(OrderedDict(zip(keys, spaces)))
    if hasattr(space, "sort_keys") and all(isinstance(key, str) for key in keys):
        space.sort_keys = keys == sorted(keys)
    return space


def _batchable(space: Any) -> Any:
    """A MultiBinary's size is only a number, until a batch of it gets dense bounds."""
    parts = (part for _, part in parts_of(space) if isinstance(part, _spaces().MultiBinary))
    if sum(math.prod(map(int, part.shape)) for part in parts) > MAX_NODES:
        raise ValueError(f"its MultiBinary spaces are over the limit of {MAX_NODES} elements")
    return space


def _sequence(space: Any, stack: bool) -> Any:
    return _spaces().Sequence(_batchable(space), stack=True) if stack else _spaces().Sequence(space)


SPACE_BUILDERS: dict[str, Callable[..., Any]] = {
    "Box": _box,
    "Discrete": _discrete,
    "MultiDiscrete": _multi_discrete,
    "MultiBinary": lambda n: _spaces().MultiBinary(n),
    "Text": lambda shortest, longest, chars: _spaces().Text(longest, min_length=shortest, charset=chars),
    "Dict": _dict,
    "Tuple": lambda spaces: _spaces().Tuple(spaces),
    "OneOf": lambda spaces: _spaces().OneOf(spaces),
    "Sequence": _sequence,
    "Graph": lambda nodes, edges: _spaces().Graph(_batchable(nodes), _batchable(edges)),
    "Space": lambda shape, dtype: _spaces().Space(shape, dtype),
    "GraphInstance": lambda nodes, edges, links: _spaces().GraphInstance(nodes, edges, links),
}
