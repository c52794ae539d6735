from dataclasses import dataclass, field

from pyrep.const import RenderMode


@dataclass
class CameraConfig:
    rgb: bool = True
    depth: bool = True
    point_cloud: bool = True
    mask: bool = True
    image_size: tuple = (128, 128)
    render_mode: RenderMode = RenderMode.OPENGL3
    depth_in_meters: bool = False


@dataclass
class ObservationConfig:
    left_shoulder_camera: CameraConfig = field(default_factory=CameraConfig)
    right_shoulder_camera: CameraConfig = field(default_factory=CameraConfig)
    overhead_camera: CameraConfig = field(default_factory=CameraConfig)
    wrist_camera: CameraConfig = field(default_factory=CameraConfig)
    front_camera: CameraConfig = field(default_factory=CameraConfig)
    joint_velocities: bool = True
    joint_positions: bool = True
    joint_forces: bool = True
    gripper_open: bool = True
    gripper_pose: bool = True
    gripper_matrix: bool = False
    gripper_joint_positions: bool = False
    gripper_touch_forces: bool = False
    task_low_dim_state: bool = False
