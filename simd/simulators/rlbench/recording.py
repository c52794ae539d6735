"""A Demo, handed out in pieces: with every camera on, a short one is over 100 MB."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np

from simd.simulators.rlbench.settings import CAMERAS, DATASET_CHANNELS
from simd.simulators.rlbench.simulator import DemoFailed


class Recording:
    """As plain arrays."""

    def __init__(self, demo: Any, fields: list[str]) -> None:
        self._rows: dict[str, list[Any]] = {}
        for index in range(len(demo)):
            frame = demo[index]
            # joint_position_action is missing from frame 0, so its row t leads from frame t to the next.
            for name, value in {**{name: getattr(frame, name, None) for name in fields}, **frame.misc}.items():
                if value is not None:
                    self._rows.setdefault(name, []).append(np.asarray(value))
        for name, rows in self._rows.items():
            if any(row.dtype == object or row.shape != rows[0].shape for row in rows):
                raise DemoFailed(f"its {name} is not an array of one shape throughout")

    def contents(self) -> dict[str, Any]:
        fields = {
            name: {"dtype": rows[0].dtype.str, "shape": [len(rows), *rows[0].shape]}
            for name, rows in self._rows.items()
        }
        return {"fields": fields}

    def read(self, name: str, start: int, stop: int) -> Any:
        rows = self._rows[name]
        return np.array(rows[start:stop], rows[0].dtype)


def describe_start(demo: Any, task: str, variation: int) -> dict[str, Any]:
    """All that it takes to place the task as it was for this demo, as JSON could hold it."""
    algorithm, key, position, has_gauss, gauss = demo.random_seed
    return {
        "task": task,
        "variation": variation,
        "random_seed": [algorithm, key.tolist(), int(position), int(has_gauss), float(gauss)],
        "num_reset_attempts": getattr(demo, "num_reset_attempts", None),
    }


def random_state(start: dict[str, Any]) -> tuple[Any, ...]:
    algorithm, key, *rest = start["random_seed"]
    return (algorithm, np.array(key, np.uint32), *rest)


_DEPTH_STEPS = 2**24 - 1


class EpisodeFiles:
    """As the files of RLBench's own layout. Only a worker has the classes that their pickles name.

    Takes the images out of `demo`. The files are handed out as one run of bytes, in the order of their names.
    """

    def __init__(self, demo: Any, variation: int, descriptions: list[str]) -> None:
        self._sizes: dict[str, int] = {}
        self._bytes = bytearray()
        for index in range(len(demo)):
            for field in (f"{camera}_{channel}" for camera in CAMERAS for channel in DATASET_CHANNELS):
                self._add(f"{field}/{index}.png", _png(_as_rgb(field, getattr(demo[index], field))))
                setattr(demo[index], field, None)
        demo.variation_number = variation
        pickles = {"low_dim_obs": demo, "variation_number": variation, "variation_descriptions": descriptions}
        for name, value in pickles.items():
            file = io.BytesIO()
            _PortablePickler(file, protocol=4).dump(value)
            self._add(f"{name}.pkl", file.getvalue())

    def _add(self, name: str, content: bytes) -> None:
        self._sizes[name] = len(content)
        self._bytes += content

    def contents(self) -> dict[str, Any]:
        return {"files": self._sizes}

    def read(self, name: str, start: int, stop: int) -> Any:
        return np.frombuffer(self._bytes[start:stop], np.uint8)


def _as_rgb(field: str, image: Any) -> Any:
    """Depth is 24 bits with red highest, and a mask's handle has red lowest."""
    if field.endswith("_rgb"):
        return image
    scale, shifts = (_DEPTH_STEPS, [16, 8, 0]) if field.endswith("_depth") else (1, [0, 8, 16])
    whole = np.rint(np.asarray(image, np.float64) * scale).clip(0, _DEPTH_STEPS).astype(np.int64)
    return (whole[..., None] >> shifts & 255).astype(np.uint8)


def _png(pixels: Any) -> bytes:
    from PIL import Image  # It comes with RLBench.

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


class _PortablePickler(pickle.Pickler):
    """NumPy 2 pickles arrays by a module that the NumPy of a trainer on Python 3.8 lacks."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.array, (value.tolist(), value.dtype.str)
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        return NotImplemented
