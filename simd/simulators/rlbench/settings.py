"""What an RLBench env can be told. The daemon checks a config entry with this, and the worker its kwargs."""

from __future__ import annotations

import difflib
import math
import numbers
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Callable

CAMERAS = ("left_shoulder", "right_shoulder", "overhead", "wrist", "front")
CHANNELS = ("rgb", "depth", "point_cloud", "mask")
DATASET_CHANNELS = ("rgb", "depth", "mask")
# These two, in this order, are what RLBench's own Gymnasium wrapper observes.
VISION_CAMERAS = ("left_shoulder", "right_shoulder", "wrist", "front")
STATE = (
    "joint_velocities",
    "joint_positions",
    "joint_forces",
    "gripper_open",
    "gripper_pose",
    "gripper_joint_positions",
    "gripper_touch_forces",
    "task_low_dim_state",
)
ROBOTS = ("panda", "sawyer", "ur5", "jaco", "mico")
TASK_NAME = r"[A-Za-z0-9]+(?:_[A-Za-z0-9]+)*"
_TASK_CLASS = r"\w+(?:\.\w+)*:\w+"

Parser = Callable[[Any], Any]


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is not true or false")
    return value


def _integer(least: int) -> Parser:
    def parse(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise ValueError(f"{value!r} is not a whole number from {least} up")
        return int(value)

    return parse


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or math.isnan(value):
        raise ValueError(f"{value!r} is not a number")
    return float(value)


def _positive(value: Any) -> float:
    if not 0 < _number(value) < math.inf:
        raise ValueError(f"{value!r} is not a finite number above 0")
    return float(value)


def _offer(word: object, known: Collection[str]) -> str:
    near = difflib.get_close_matches(str(word).lower(), known, n=1)
    return f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(known)}"


def _one_of(*choices: str) -> Parser:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise ValueError(f"{value!r} is unknown; {_offer(value, choices)}")
        return value.lower()

    return parse


def _list_of(item: Parser) -> Parser:
    def parse(value: Any) -> list[Any]:
        value = value.tolist() if hasattr(value, "tolist") else value
        return [item(each) for each in (value if isinstance(value, (list, tuple)) else [value])]

    return parse


def _size(value: Any) -> list[int]:
    sides: list[int] = _list_of(_integer(1))(value)
    if len(sides) not in (1, 2):
        raise ValueError(f"{value!r} is not a side, or [width, height]")
    return [sides[0], sides[-1]]


def _table(value: Any, parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """None stands for a key that is left out."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{value!r} is not a table")
    parsed = {}
    for key, item in value.items():
        if key not in parsers:
            raise ValueError(f"{key}: unknown key; {_offer(key, parsers)}")
        try:
            if item is not None:
                parsed[key] = parsers[key](item)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return parsed


def parse_task(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(f"{TASK_NAME}|{_TASK_CLASS}", value):
        raise ValueError(f'{value!r} is not the name of a task, such as "reach_target" or "my_tasks:WipeBench"')
    return value


def parse_variation(value: Any) -> int | str:
    """RLBench would take a negative number. "all" is the datasets' word for "random"."""
    try:
        return "random" if isinstance(value, str) and value in ("random", "all") else int(_integer(0)(value))
    except ValueError:
        raise ValueError(f'{value!r} is not a variation; give a number from 0 up, or "random"') from None


_renderer = _one_of("opengl3", "opengl")
_CAMERA = {**dict.fromkeys((*CHANNELS, "depth_in_meters"), _flag), "image_size": _size, "renderer": _renderer}


def _cameras(value: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(value, Mapping):
        value = {name: {} for name in _list_of(_one_of(*CAMERAS))(value)}
    return _table(value, dict.fromkeys(CAMERAS, lambda camera: _table(camera, _CAMERA)))


def _mode(modes: dict[str, dict[str, Parser]]) -> Parser:
    def parse(value: Any) -> dict[str, Any]:
        table = value if isinstance(value, Mapping) else {"name": value}
        if "name" not in table:
            raise ValueError(f"give a `name`, one of {', '.join(modes)}")
        name = _one_of(*modes)
        return _table(table, {"name": name, **modes[name(table["name"])]})

    return parse


def _absolute_only(value: Any) -> bool:
    if not _flag(value):
        raise ValueError("RLBench ignores the gripper's action when this is false")
    return True


# RLBench never reads collision_checking in the IK modes, or the grasp arguments of the joint_position gripper.
# They are taken because configs may hold them.
_POSE = {
    **dict.fromkeys(("absolute_mode", "collision_checking", "normalize_quaternion", "clip_to_workspace"), _flag),
    "frame": _one_of("world", "ee"),
}
_GRASP: dict[str, Parser] = dict.fromkeys(("attach_grasped_objects", "detach_before_open"), _flag)
_ARM_MODES: dict[str, dict[str, Parser]] = {
    "joint_velocity": {},
    "joint_position": {"absolute_mode": _flag},
    "joint_torque": {},
    "ee_pose_planning": _POSE,
    "ee_pose_ik": _POSE,
    "er_joint_ik": {**_POSE, "commanded_joints": _list_of(_integer(0)), "eps": _positive, "delta_angle": _flag},
}
_SCENE: dict[str, Parser] = {
    "static_positions": _flag,
    "shaped_rewards": _flag,
    "arm_max_velocity": _positive,
    "arm_max_acceleration": _positive,
}
_GRIPPER_MODES = {"discrete": _GRASP, "joint_position": {**_GRASP, "absolute_mode": _absolute_only}}


def _key(parse: Parser, default: Any = None) -> Any:
    return field(default_factory=lambda: None if default is None else parse(default), metadata={"parse": parse})


@dataclass
class Settings:
    """Plain data. docs/rlbench.md describes each key."""

    task: str | None = _key(parse_task)
    variation: int | str = _key(parse_variation, 0)
    robot: str = _key(_one_of(*ROBOTS), "panda")
    observation_mode: str = _key(_one_of("state", "vision", "dataset"), "state")
    state: list[str] = _key(_list_of(_one_of(*STATE, "gripper_matrix", "ignore_collisions")))
    task_state_size: int | None = _key(_integer(1))
    cameras: dict[str, dict[str, Any]] = _key(_cameras, {})
    camera_matrices: bool = _key(_flag, False)
    renderer: str = _key(_renderer, "opengl3")
    render_mode: str | None = _key(_one_of("rgb_array"))
    render_size: list[int] = _key(_size, [640, 360])
    arm_action_mode: dict[str, Any] | None = _key(_mode(_ARM_MODES))
    gripper_action_mode: dict[str, Any] | None = _key(_mode(_GRIPPER_MODES))
    action_low: list[float] | None = _key(_list_of(_number))
    action_high: list[float] | None = _key(_list_of(_number))
    on_invalid_action: str = _key(_one_of("raise", "terminate"), "raise")
    max_episode_steps: int | None = _key(lambda value: max(_integer(-1)(value), 0) or None)
    scene: dict[str, Any] = field(default_factory=dict)
    """Further arguments of RLBench's Environment. Only those given, since its forks lack some."""


_PARSERS = {key.name: key.metadata["parse"] for key in fields(Settings) if key.metadata}
KEYS: dict[str, Parser] = {**_PARSERS, "image_size": _size, **_SCENE}


def takes_world_poses(arm: Mapping[str, Any]) -> bool:
    return bool(arm.get("absolute_mode", True) and arm.get("frame", "world") == "world")


def parse(values: Mapping[str, Any]) -> Settings:
    """With the defaults filled in. Raises a ValueError that names the key."""
    given = _table(values, KEYS)
    scene = {key: given.pop(key) for key in _SCENE if key in given}
    size = given.pop("image_size", [128, 128])
    settings = Settings(**given, scene=scene)
    mode, cameras = settings.observation_mode, settings.cameras
    if mode == "vision" and "cameras" not in given:
        cameras = {name: {} for name in VISION_CAMERAS}
    if mode == "dataset":  # RLBench's reader refuses an episode that lacks a camera, and takes depth from 0 to 1.
        stored = {**{channel: channel in DATASET_CHANNELS for channel in CHANNELS}, "depth_in_meters": False}
        cameras = {name: {**cameras.get(name, {}), **stored} for name in CAMERAS}
    plain = {**{channel: channel == "rgb" for channel in CHANNELS}, "depth_in_meters": False}
    looks = {"image_size": size, "renderer": settings.renderer}
    settings.cameras = {name: {**plain, **looks, **own} for name, own in cameras.items()}
    if mode == "dataset" or "state" not in given:
        # PyRep raises if it is asked for touch forces of a gripper without the sensors.
        settings.state = [key for key in STATE if settings.robot == "panda" or key != "gripper_touch_forces"]
    if not (settings.state or any(camera[channel] for camera in settings.cameras.values() for channel in CHANNELS)):
        raise ValueError("state: it is empty and no camera is on, so there is nothing to observe")
    if settings.camera_matrices and not settings.cameras:
        raise ValueError("camera_matrices: no camera is on; name some in `cameras`")
    arm = settings.arm_action_mode or {}
    if arm.get("clip_to_workspace") and not takes_world_poses(arm):
        raise ValueError("arm_action_mode: clip_to_workspace: it is only for absolute poses in the world's frame")
    if arm.get("commanded_joints") == []:
        raise ValueError('arm_action_mode: commanded_joints: name at least one joint, or use "ee_pose_ik"')
    return settings
