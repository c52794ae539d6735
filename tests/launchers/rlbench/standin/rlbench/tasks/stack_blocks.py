from rlbench.backend.task import Task


class StackBlocks(Task):
    variations, state_size = 60, 140
