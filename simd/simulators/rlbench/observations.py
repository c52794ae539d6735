"""What RLBench is asked to sense, and its Observation as a dict of arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from pyrep.const import RenderMode
from rlbench.observation_config import CameraConfig, ObservationConfig

from simd.simulators.rlbench.settings import CAMERAS, CHANNELS, STATE, Settings
from simd.worker.building.compat import gym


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


def space_of(arrays: dict[str, Any]) -> Any:
    boxes: dict[str, Any] = {}
    for name, value in arrays.items():
        low, high = (0, 255) if name.endswith("_rgb") else (-np.inf, np.inf)
        boxes[name] = gym.spaces.Box(low, high, value.shape, value.dtype)
    return gym.spaces.Dict(boxes)
