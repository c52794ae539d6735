"""A rover in each arena drives to its beacon. One supervisor moves them all, so one Webots serves four envs.

This is a plain Gymnasium vector env. It has been run only on the stand-in for Webots in simd's tests.
"""

import numpy as np
from controller import Supervisor
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

ARENAS, SPACING_METRES, HALF_SIDE_METRES = 4, 5.0, 1.9
STRIDE_METRES, GOAL_METRES, MOST_STEPS = 0.05, 0.3, 200


class Arenas(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs):
        if num_envs > ARENAS:
            raise ValueError(f"the world has {ARENAS} arenas, not {num_envs}")
        self.num_envs, self.supervisor = num_envs, Supervisor()
        self.single_observation_space = spaces.Box(-4, 4, (2,), np.float32)  # From the rover to its beacon.
        self.single_action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.rovers, self.beacons = (
            [self.supervisor.getFromDef(f"{kind}_{arena}").getField("translation") for arena in range(num_envs)]
            for kind in ("ROVER", "BEACON")
        )
        self.steps, self.ended = np.zeros(num_envs, int), np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # simulationReset() would reset every arena, so each is put back by hand.
        for arena in np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs, bool))):
            self._begin(arena)
        return self._advance(), {}

    def step(self, actions):
        before, began = np.linalg.norm(self.offsets, axis=1), self.ended.copy()
        for arena, action in enumerate(np.clip(actions, -1, 1)):
            if began[arena]:
                self._begin(arena)
            else:
                x, y, _ = self.rovers[arena].getSFVec3f()
                self._put(self.rovers, arena, (x, y - arena * SPACING_METRES) + STRIDE_METRES * action)
                self.steps[arena] += 1
        distances = np.linalg.norm(self._advance(), axis=1)
        terminated, truncated = distances < GOAL_METRES, self.steps >= MOST_STEPS
        self.ended = terminated | truncated
        return self.offsets, np.where(began, 0, before - distances), terminated, truncated, {}

    def _begin(self, arena):
        bearing = self.np_random.uniform(-np.pi, np.pi)
        self._put(self.rovers, arena, (0, 0))
        self._put(self.beacons, arena, (1.5 * np.cos(bearing), 1.5 * np.sin(bearing)))
        self.steps[arena], self.ended[arena] = 0, False

    def _put(self, fields, arena, place):
        x, y = np.clip(place, -HALF_SIDE_METRES, HALF_SIDE_METRES).tolist()
        fields[arena].setSFVec3f([float(x), float(y + arena * SPACING_METRES), 0.1])

    def _advance(self):
        self.supervisor.step(int(self.supervisor.getBasicTimeStep()))
        rovers, beacons = ([field.getSFVec3f()[:2] for field in fields] for fields in (self.rovers, self.beacons))
        self.offsets = np.subtract(beacons, rovers).astype(np.float32)
        return self.offsets
