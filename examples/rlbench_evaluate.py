"""Evaluates a policy on RLBench tasks from stored episodes, with the settings of PerAct and RVT.

ENV is an entry of a running daemon that has a `dataset_root`. docs/rlbench.md shows one.
"""

import argparse
import pkgutil

import numpy as np

import simd_client

SETTINGS = {
    "arm_action_mode": {"name": "ee_pose_planning", "clip_to_workspace": True},  # RVT clips.
    "on_invalid_action": "terminate",
    "renderer": "opengl",  # Both fix it. RLBench's default, opengl3, has shadows and looks different.
    "cameras": {name: {"point_cloud": True} for name in ("front", "left_shoulder", "right_shoulder", "wrist")},
    "camera_matrices": True,
    "state": ["gripper_open", "gripper_pose", "gripper_joint_positions"],  # The same shapes in every task.
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("env")
parser.add_argument("tasks", nargs="+", help="names such as close_jar, or module:Class")
parser.add_argument("--policy", help="module:function, with the arguments of hold_still")
parser.add_argument("--episodes", type=int, default=25, help="of each task")
parser.add_argument("--variation", default="all", help="all, for the fork's all_variations, or a number")
parser.add_argument("--steps", type=int, default=25)
parser.add_argument("--parallel", type=int)
parser.add_argument("--out", help="a folder, from which the same command goes on")
args = parser.parse_args()
variation = args.variation if args.variation == "all" else int(args.variation)


def hold_still(observations, episodes):
    """The instructions are in episode.info["text_descriptions"]. The fork's ninth number is ignore_collisions."""
    flags = np.zeros((len(episodes), episodes[0].action_space.shape[0] - 8))
    return np.hstack([observations["gripper_pose"], observations["gripper_open"], flags])


def stored_episodes(task):
    """RLBench's own tasks have one env, so an instance changes among them without a new launch."""
    env = {"id": args.env, "kwargs": {"task": task if ":" in task else args.tasks[0]}}
    options = {"task": task, "variation": variation}
    return simd_client.Task(env, lambda index: {**options, "reset_to_demo": index}, seed_decides=True)


policy = pkgutil.resolve_name(args.policy) if args.policy else hold_still
tasks = {task: stored_episodes(task) for task in args.tasks}
job = {"max_steps": args.steps, "parallel": args.parallel, "out": args.out}
simd_client.evaluate(policy, tasks, args.episodes, **job, **SETTINGS)
