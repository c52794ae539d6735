from typing import NamedTuple


class InvalidTaskName(Exception):
    pass


class Task(NamedTuple):
    name: str
    variations: int
    state_size: int
    has_shaped_reward: bool = False


_TASKS = [Task("reach_target", 20, 3, True), Task("push_button", 18, 43), Task("stack_blocks", 60, 140)]


def name_to_task_class(task_file):
    for task in _TASKS:
        if task.name == task_file:
            return task
    raise InvalidTaskName(f"no task file {task_file}")
