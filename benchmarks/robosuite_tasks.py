"""Two robosuite tasks with two cameras, and scripted policies for them. It needs robosuite."""

import gymnasium
import numpy as np
import robosuite
from robosuite.wrappers import GymWrapper

CHUNK, UP = 8, np.array([0, 0, 1])
CAMERAS = ["agentview", "robot0_eye_in_hand"]
# The cube to pick up, and the steps allowed.
TASKS = {"Lift": ("cube", 100), "Stack": ("cubeA", 160)}


class Task(gymnasium.Wrapper):
    """An episode follows from its seed alone, and ends at its success or its horizon."""

    def __init__(self, name, size=256):
        held, horizon = TASKS[name]
        cameras = {"camera_names": CAMERAS, "camera_heights": size, "camera_widths": size}
        self.core = robosuite.make(
            name, robots="Panda", horizon=horizon, hard_reset=False, reward_shaping=True, seed=0, **cameras
        )
        self.keys = {
            "hand": "robot0_eef_pos",
            "held": f"{held}_pos",
            "base": "cubeB_pos" if name == "Stack" else "cube_pos",
        }
        self.keys.update((camera, f"{camera}_image") for camera in CAMERAS)
        super().__init__(GymWrapper(self.core, keys=list(dict.fromkeys(self.keys.values())), flatten_obs=False))
        places = {key: gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64) for key in ("hand", "held", "base")}
        frames = {camera: gymnasium.spaces.Box(0, 255, (size, size, 3), np.uint8) for camera in CAMERAS}
        self.observation_space, self.metadata = gymnasium.spaces.Dict({**places, **frames}), {"render_fps": 20}

    def _observe(self, observation):
        return {
            key: observation[name][::-1] if key in CAMERAS else observation[name] for key, name in self.keys.items()
        }

    def reset(self, *, seed=None, options=None):
        self.core.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state  # Its samplers share it.
        observation, info = self.env.reset()
        return self._observe(observation), info

    def step(self, action):
        observation, reward, at_horizon, _, _ = self.env.step(action)
        success = bool(self.core._check_success())
        return self._observe(observation), reward, success, at_horizon, {"success": success}


def plan(hand, held, base):
    """A chunk that goes on with the job from wherever it is: over the cube, down, grip, up, across, and let go."""
    is_held, is_up = np.linalg.norm(hand - held) < 0.02, held[2] > 0.85
    if is_held and is_up:
        is_over = np.linalg.norm((held - base)[:2]) < 0.012
        target = hand + (base - held) + UP * (0.045 if is_over else 0.08)
        moves, grips = [target - hand] * CHUNK, [-1 if is_over and held[2] - base[2] < 0.056 else 1] * CHUNK
    elif is_held:
        moves, grips = [np.zeros(3)] * 4 + [UP * 0.35] * 4, [1] * CHUNK
    else:
        is_over = np.linalg.norm((hand - held)[:2]) < 0.02
        moves, grips = [held - hand + UP * (0 if is_over else 0.05)] * CHUNK, [-1] * CHUNK
    return np.column_stack([np.clip(np.array(moves) * 9, -1, 1), np.zeros((CHUNK, 3)), grips])


def plan_batch(observations):
    return np.array(list(map(plan, observations["hand"], observations["held"], observations["base"])))
