"""MuJoCo: changes to a model, the data as a whole, and Gymnasium's camera, which its first frame aims."""

from __future__ import annotations

import functools
import operator
import sys
import time
import zlib
from typing import Any, Callable

import numpy as np

from simd.worker.carrying.native import CannotRestore, Native, memory_at

_MESHES = ("mesh_", "bvh_", "oct_")  # Large, and nothing that a running env edits.
_LARGE_BYTES = 2**18
_SAMPLE_STRIDE, _WHOLE_LOOK_SECONDS = 4099, 0.25
_ALIGNMENT_BYTES, _STRUCT_TAIL_BYTES = 64, 256
_MODEL_STRUCTS = ("opt", "stat", *(f"vis.{name}" for name in ("global_", "headlight", "map", "rgba", "scale")))


def _fields(struct: Any, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: getattr(struct, name) for name in dir(struct) if not name.startswith("_")}


def _arrays(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: held for name, held in fields.items() if type(held) is np.ndarray and held.size}


def _numbers(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: held for name, held in fields.items() if type(held) in (int, float)}


def _state(fields: dict[str, Any]) -> dict[str, Any]:
    return {**_numbers(fields), **{name: array.tobytes() for name, array in _arrays(fields).items()}}


def _write(struct: Any, state: dict[str, Any]) -> None:
    for path, value in state.items():
        above, _, name = path.rpartition(".")
        owner = operator.attrgetter(above)(struct) if above else struct
        held = getattr(owner, name)
        if not isinstance(held, np.ndarray):
            setattr(owner, name, value)
        elif held.tobytes() != value:
            held[...] = np.frombuffer(value, held.dtype).reshape(held.shape)


def _model_fields(model: Any) -> dict[str, Any]:
    fields = {name: array for name, array in _arrays(_fields(model)).items() if not name.startswith(_MESHES)}
    for path in _MODEL_STRUCTS:
        fields.update(_fields(operator.attrgetter(path)(model), f"{path}."))
    return fields


def _read_model(model: Any) -> dict[str, Any]:
    """Less its large textures, which are carried only where they are seen to change."""
    return _state({name: held for name, held in _model_fields(model).items() if not _is_large(held)})


def _is_large(held: Any) -> bool:
    return getattr(held, "nbytes", 0) > _LARGE_BYTES


def _write_model(model: Any, state: dict[str, Any]) -> None:
    fields = _state(_model_fields(model))
    if any(type(raw) is bytes and len(raw) != len(fields.get(name, b"")) for name, raw in state.items()):
        raise CannotRestore
    _write(model, state)


class _Asset:
    """A texture, say. Reading it whole takes as long as a short episode's steps, so in between a sample must do."""

    def __init__(self, array: Any) -> None:
        self._whole, self._sample = array.data, array.reshape(-1).view(np.uint8)[::_SAMPLE_STRIDE]
        self._checksum, self._built_sample = zlib.crc32(self._whole), self._sample.tobytes()
        self._next_whole_look, self._differs = 0.0, False

    def has_changed(self) -> bool:
        if self._differs or time.monotonic() > self._next_whole_look or self._sample.tobytes() != self._built_sample:
            self._differs = zlib.crc32(self._whole) != self._checksum
            self._next_whole_look = time.monotonic() + _WHOLE_LOOK_SECONDS
        return self._differs


def _watch_model(model: Any) -> Callable[[], Any]:
    fields = _model_fields(model)
    large = {name: _Asset(held) for name, held in fields.items() if _is_large(held)}
    small = {name: held for name, held in _arrays(fields).items() if name not in large}
    built, numbers = _read_model(model), list(_numbers(fields))
    # Asking for each of some 300 fields costs more than a step. The numbers lie in the struct, among its own arrays.
    in_struct = max(_span(held)[1] for name, held in small.items() if "." in name) + _STRUCT_TAIL_BYTES
    if not 0 < in_struct - model._address < _LARGE_BYTES:
        raise ValueError("this MuJoCo lays its model out in another way")
    memory = _memory([(model._address, in_struct), *map(_span, small.values())])
    copies = list(map(bytearray, memory))

    def changes() -> dict[str, Any] | None:
        found = {name: fields[name].tobytes() for name, asset in large.items() if asset.has_changed()}
        if copies != memory:
            now = {name: array.tobytes() for name, array in small.items()}
            now.update(zip(numbers, operator.attrgetter(*numbers)(model)))
            found.update((name, value) for name, value in now.items() if value != built[name])
        return found or None

    return changes


def _span(array: Any) -> tuple[int, int]:
    return array.ctypes.data, array.ctypes.data + array.nbytes


def _memory(spans: list[tuple[int, int]]) -> list[memoryview]:
    """In few pieces: those that only alignment parts are joined."""
    joined: list[list[int]] = []
    for start, end in sorted(spans):
        if joined and start - joined[-1][1] <= _ALIGNMENT_BYTES:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    return [memory_at(start, end - start) for start, end in joined]


def _data_arrays(data: Any) -> dict[str, Any]:
    """Those in its buffer, which begins with `qpos`. The others belong to the contacts of the moment."""
    arrays = _arrays(_fields(data))
    first = data.qpos.ctypes.data
    return {name: array for name, array in arrays.items() if 0 <= array.ctypes.data - first < data.nbuffer}


def _read_data(data: Any, arrays: list[Any] | None = None) -> tuple[float, bytes]:
    """Derived quantities too: a step leaves them one substep behind, and `mj_forward` would not."""
    return data.time, b"".join(_data_arrays(data).values() if arrays is None else arrays)


def _write_data(data: Any, state: tuple[float, bytes]) -> None:
    arrays = _data_arrays(data)
    ends = np.cumsum([array.nbytes for array in arrays.values()]).tolist()
    if sum(ends[-1:]) != len(state[1]):
        raise CannotRestore
    values = {name: state[1][start:end] for name, start, end in zip(arrays, [0, *ends], ends)}
    _write(data, {"time": state[0], **values})
    if hasattr(data, "model"):
        sys.modules["mujoco"].mj_forward(data.model, data)  # For the contacts.
        _write(data, values)


def _watch_data(data: Any) -> Callable[[], Any]:
    return functools.partial(_read_data, data, [array.data for array in _data_arrays(data).values()])


def _read_renderer(renderer: Any) -> dict[str, Any]:
    viewers = {
        mode: _state({**_fields(viewer.cam, "cam."), **_fields(viewer.vopt, "vopt.")})
        for mode, viewer in renderer._viewers.items()
    }
    return {"viewers": viewers, "settings": _numbers(vars(renderer))}


def _write_renderer(renderer: Any, state: dict[str, Any]) -> None:
    vars(renderer).update(state["settings"])
    for mode, viewer in state["viewers"].items():
        _write(renderer._get_viewer(mode), viewer)


_STRUCT = Native(lambda struct: _state(_fields(struct)), _write)
NATIVES = {
    "mujoco._structs.MjModel": Native(
        _read_model, _write_model, watch=_watch_model, memory=lambda model: _arrays(_model_fields(model))
    ),
    "mujoco._structs.MjData": Native(_read_data, _write_data, always=True, watch=_watch_data, memory=_data_arrays),
    "mujoco._structs.MjvCamera": _STRUCT,
    "mujoco._structs.MjvOption": _STRUCT,
    "gymnasium.envs.mujoco.mujoco_rendering.MujocoRenderer": Native(_read_renderer, _write_renderer, always=True),
}
# The rest of its classes draw, or are views of a model or its data.
HANDLES = {"mujoco"}
