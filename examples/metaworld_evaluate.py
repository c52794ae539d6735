"""Evaluates Meta-World's scripted policies, which stand in for yours. With --noise, they sometimes fail."""

import argparse
import functools
import warnings

import gymnasium
import metaworld  # noqa: F401
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

import simd_client

warnings.filterwarnings("ignore", module="metaworld.policies")  # They expect the env to clip.


def make(name, render_mode=None):
    """It ignores a reset's seed, and takes its next goal at each. That needs no wrapper."""
    return gymnasium.make("Meta-World/MT1", env_name=name, seed=42, render_mode=render_mode, disable_env_checker=True)


def policy(observations, episodes, chunk=4, noise=0.0):
    """Repeats the script's action for the length of a chunk. Its noise follows from the episode alone."""
    chunks = []
    for observation, episode in zip(observations, episodes):
        generator = np.random.default_rng([episode.seed, episode.step])
        action = ENV_POLICY_MAP[episode.task]().get_action(observation).clip(-1, 1)
        chunks.append((action + generator.normal(0, noise, (chunk, 4))).clip(-1, 1))
    return chunks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", help="names such as push-v3")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--noise", type=float, default=0.0)
    parser.add_argument("--out")
    parser.add_argument("--video", action="store_true")
    args = parser.parse_args()
    simd_client.evaluate(
        functools.partial(policy, noise=args.noise),
        {name: functools.partial(make, name, "rgb_array" if args.video else None) for name in args.tasks},
        args.episodes,
        action_chunk=4,
        stop_on_success=True,
        out=args.out,
        video=args.video,
    )
