"""A traffic light in a SUMO that simd has started. Each episode loads the scene anew, with the episode's seed."""

import gymnasium
import numpy as np
import traci
from gymnasium import spaces

STEP_SECONDS = 5


class Junction(gymnasium.Env):
    def __init__(self, port, scene):
        self._sumo, self._scene = traci.connect(port, numRetries=0), scene
        (self._light,) = self._sumo.trafficlight.getIDList()
        self._lanes = list(dict.fromkeys(self._sumo.trafficlight.getControlledLanes(self._light)))
        self.action_space = spaces.Discrete(2)  # Which of the two roads has green.
        self.observation_space = spaces.Box(0, np.inf, (len(self._lanes),))  # The cars that wait in each lane.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._sumo.load(["-c", self._scene, "--seed", str(self.np_random.integers(2**31))])
        return self._observe(), {}

    def step(self, action):
        self._sumo.trafficlight.setPhase(self._light, 2 * int(action))
        self._sumo.simulationStep(self._sumo.simulation.getTime() + STEP_SECONDS)
        waiting = self._observe()
        return waiting, -float(waiting.sum()), False, False, {}

    def _observe(self):
        return np.array([self._sumo.lane.getLastStepHaltingNumber(lane) for lane in self._lanes], np.float32)

    def simd_get_state(self):
        """Tells simd that nothing else outlives a reset, which it cannot see of a connection."""
        return self.np_random.bit_generator.state

    def simd_set_state(self, state):
        self.np_random.bit_generator.state = state

    def close(self):
        self._sumo.close()
