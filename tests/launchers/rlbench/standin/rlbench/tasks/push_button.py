from rlbench.backend.task import Task


class PushButton(Task):
    variations, state_size = 18, 43
