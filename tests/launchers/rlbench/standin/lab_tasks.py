"""A user's own task, outside RLBench."""

from rlbench.backend.task import Task


class WipeBench(Task):
    variations = 2
