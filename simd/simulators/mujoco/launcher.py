from simd.simulators.gym.launcher import GymLauncher

LAUNCHER = GymLauncher(needs_mujoco=True)
