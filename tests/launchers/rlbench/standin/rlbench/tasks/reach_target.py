from rlbench.backend.task import Task


class ReachTarget(Task):
    variations, has_shaped_reward = 20, True
