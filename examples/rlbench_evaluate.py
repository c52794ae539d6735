"""Evaluates a policy on RLBench tasks from stored episodes, as PerAct and RVT do, on several instances at once.

ENV is an entry of a running daemon that has a `dataset_root`. docs/rlbench.md shows one.
"""

import argparse
import pkgutil
import statistics
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import simd_client

SETTINGS = {
    "arm_action_mode": "ee_pose_planning",
    "on_invalid_action": "terminate",
    "cameras": {name: {"point_cloud": True} for name in ("front", "left_shoulder", "right_shoulder", "wrist")},
    "camera_matrices": True,
    "state": ["gripper_open", "gripper_pose", "gripper_joint_positions"],  # The same shapes in every task.
}
TRIES = 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("env")
parser.add_argument("tasks", nargs="+", help="names such as close_jar, or module:Class")
parser.add_argument("--policy", help="module:function, with the arguments of hold_still; threads call it at once")
parser.add_argument("--episodes", type=int, default=25, help="of each task")
parser.add_argument("--variation", default="all", help="all, for the fork's all_variations, or a number")
parser.add_argument("--steps", type=int, default=25)
parser.add_argument("--parallel", type=int, default=4)
args = parser.parse_args()
variation = args.variation if args.variation == "all" else int(args.variation)


def hold_still(observation, info, step):
    """`info` is the reset's, with the instruction in `text_descriptions`. A ninth number is ignore_collisions."""
    return [*observation["gripper_pose"], *observation["gripper_open"], 0]


def play(env, task, episode):
    env.task = task
    observation, start = env.reset(options={"variation": variation, "reset_to_demo": episode})
    for step in range(args.steps):
        action = policy(observation, start, step)[: env.action_space.shape[0]]  # Only the fork takes a ninth.
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            return info["is_success"]
    return False


def evaluate(task, episode):
    if not hasattr(thread, "env"):
        thread.env = instances.enter_context(simd_client.make(args.env, task=task, **SETTINGS))
    for _ in range(TRIES - 1):
        try:
            return play(thread.env, task, episode)
        except simd_client.InstanceLost as error:  # Not the policy's failure, so it must not count as one.
            print(f"{task}, episode {episode}, is played again: {error}", file=sys.stderr)
    return play(thread.env, task, episode)


policy = pkgutil.resolve_name(args.policy) if args.policy else hold_still
thread, pool, rates = threading.local(), ThreadPoolExecutor(args.parallel), []
with ExitStack() as instances:
    try:
        runs = {task: [pool.submit(evaluate, task, episode) for episode in range(args.episodes)] for task in args.tasks}
        for task, outcomes in runs.items():
            solved = sum(outcome.result() for outcome in outcomes)
            rates.append(solved / args.episodes)
            print(f"{task:40}{solved:4}/{args.episodes:<4}{rates[-1]:8.1%}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
print(f"{'mean':49}{statistics.mean(rates):8.1%}")
