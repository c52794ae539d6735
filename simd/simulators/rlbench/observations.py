"""What RLBench is asked to sense, and its Observation and its Demo as plain data."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import Any, Callable

import numpy as np
from pyrep.const import RenderMode
from rlbench.observation_config import CameraConfig, ObservationConfig

from simd.simulators.rlbench.settings import CAMERAS, CHANNELS, DATASET_CHANNELS, STATE, Settings

Reader = Callable[[str, int, int], Any]
"""Gives a piece of a demo, by a field's name, a start and a stop. With every camera on, a short one is over 100 MB."""


def observation_config(settings: Settings) -> Any:
    cameras = {f"{name}_camera": _camera_config(settings, name) for name in CAMERAS}
    return ObservationConfig(**cameras, **{key: key in settings.state for key in STATE}, gripper_matrix=True)


def _camera_config(settings: Settings, name: str) -> Any:
    camera = settings.cameras.get(name)
    if camera is None:
        return CameraConfig(**dict.fromkeys(CHANNELS, False))
    return CameraConfig(
        rgb=camera["rgb"],
        # RLBench makes no point cloud, and keeps no matrices, for a camera that has neither colour nor depth.
        depth=camera["depth"] or ((camera["point_cloud"] or settings.camera_matrices) and not camera["rgb"]),
        point_cloud=camera["point_cloud"],
        mask=camera["mask"],
        image_size=tuple(camera["image_size"]),
        render_mode=RenderMode[camera["renderer"].upper()],
        depth_in_meters=camera["depth_in_meters"],
    )


@contextlib.contextmanager
def cameras_off(config: Any, is_off: bool) -> Iterator[None]:
    """The scene reads its config anew for each observation, and draws a camera only when that asks for it."""
    cameras = [vars(getattr(config, f"{name}_camera")) for name in CAMERAS] if is_off else []
    before = list(map(dict, cameras))
    for camera in cameras:
        camera.update(dict.fromkeys(CHANNELS, False))
    try:
        yield
    finally:
        for camera, settings in zip(cameras, before):
            camera.update(settings)


def image_fields(settings: Settings) -> list[str]:
    return [f"{name}_{channel}" for name, own in settings.cameras.items() for channel in CHANNELS if own[channel]]


def observed_fields(settings: Settings) -> list[str]:
    return [*settings.state, *image_fields(settings)]


def as_arrays(observation: Any, settings: Settings) -> dict[str, Any]:
    arrays = {}
    for name in observed_fields(settings):
        value = getattr(observation, name)
        arrays[name] = value if name.endswith("_rgb") else np.atleast_1d(np.asarray(value, np.float32))
    if settings.camera_matrices:
        for name in (f"{camera}_camera_{kind}" for camera in settings.cameras for kind in ("intrinsics", "extrinsics")):
            arrays[name] = np.asarray(observation.misc[name], np.float32)
    size, task_state = settings.task_state_size, arrays.get("task_low_dim_state")
    if size and task_state is not None:
        if len(task_state) > size:
            raise ValueError(f"this task's state has {len(task_state)} numbers; raise task_state_size from {size}")
        arrays["task_low_dim_state"] = np.pad(task_state, (0, size - len(task_state)))
    return arrays


class DemoFailed(RuntimeError):
    """This try gave no demo. Another, from another placement, may."""


def as_fields(demo: Any, names: list[str]) -> tuple[dict[str, Any], Reader]:
    """A Demo as plain arrays, and the dtype and shape of each."""
    fields: dict[str, list[Any]] = {}
    for index in range(len(demo)):
        frame = demo[index]
        # joint_position_action is missing from frame 0, so its row t leads from frame t to the next.
        for name, value in {**{name: getattr(frame, name, None) for name in names}, **frame.misc}.items():
            if value is not None:
                fields.setdefault(name, []).append(np.asarray(value))
    forms = {}
    for name, rows in fields.items():
        if any(row.dtype == object or row.shape != rows[0].shape for row in rows):
            raise DemoFailed(f"its {name} is not an array of one shape throughout")
        forms[name] = {"dtype": rows[0].dtype.str, "shape": [len(rows), *rows[0].shape]}
    return {"fields": forms}, lambda name, start, stop: np.array(fields[name][start:stop], fields[name][0].dtype)


def describe_start(demo: Any, task: str, variation: int) -> dict[str, Any]:
    """All that it takes to place the task as it was for this demo, as JSON could hold it."""
    algorithm, key, position, has_gauss, gauss = demo.random_seed
    return {
        "task": task,
        "variation": variation,
        "random_seed": [algorithm, key.tolist(), int(position), int(has_gauss), float(gauss)],
        "num_reset_attempts": getattr(demo, "num_reset_attempts", None),
    }


_DEPTH_STEPS = 2**24 - 1


def as_files(demo: Any, variation: int, descriptions: list[str]) -> tuple[dict[str, Any], Reader]:
    """A Demo as the files of RLBench's own layout. Only a worker has the classes that their pickles name.

    Takes the images out of `demo`. The files are handed out as one run of bytes, in the order of their names.
    """
    sizes, run = {}, io.BytesIO()
    for index in range(len(demo)):
        for field in (f"{camera}_{channel}" for camera in CAMERAS for channel in DATASET_CHANNELS):
            sizes[f"{field}/{index}.png"] = run.write(_png(_as_rgb(field, getattr(demo[index], field))))
            setattr(demo[index], field, None)
    demo.variation_number = variation
    pickles = {"low_dim_obs": demo, "variation_number": variation, "variation_descriptions": descriptions}
    for name, value in pickles.items():
        file = io.BytesIO()
        _PortablePickler(file, protocol=4).dump(value)
        sizes[f"{name}.pkl"] = run.write(file.getvalue())
    return {"files": sizes}, lambda _, start, stop: np.array(run.getbuffer()[start:stop], np.uint8)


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
