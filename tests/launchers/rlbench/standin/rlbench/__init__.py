"""A stand-in for RLBench, with three toy tasks under real names. It has the original's interface and traps."""

import cv2  # noqa: F401  Any of a user's imports may bring this in.
import pyrep  # noqa: F401

TASKS = ["reach_target.py", "push_button.py", "stack_blocks.py"]
