"""Evaluates a policy on a LIBERO suite, from its stored initial states. LIBERO runs in its own Python 3.8."""

import argparse
import os
import pkgutil

import numpy as np

IDLE = [0.0] * 6 + [-1.0]
MAX_STEPS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520}  # As openpi's are.


class Libero:
    """One task. Only the workers build it, so only their interpreter needs LIBERO."""

    def __init__(self, suite, number):
        from libero.libero import benchmark
        from libero.libero.envs import OffScreenRenderEnv

        tasks = benchmark.get_benchmark_dict()[suite]()
        self.prompt, self.states = tasks.get_task(number).language, tasks.get_task_init_states(number)
        scene = tasks.get_task_bddl_file_path(number)
        self.env = OffScreenRenderEnv(bddl_file_name=scene, camera_heights=256, camera_widths=256)

    def reset(self, seed=None, options=None):
        self.env.seed(seed)
        self.env.reset()
        self.env.set_init_state(self.states[options["state"] if options else 0])
        for _ in range(10):  # The objects settle.
            observation = self.env.step(IDLE)[0]
        return observation, {"prompt": self.prompt}

    def step(self, action):
        observation, reward, done, _ = self.env.step(action)
        return observation, reward, done, False, {"success": done}

    def close(self):
        self.env.close()


def hold_still(observations, episodes):
    """A real policy reads observations["agentview_image"], which is upside down, and episode.info["prompt"]."""
    return np.tile(IDLE, (len(episodes), 8, 1))


if __name__ == "__main__":
    import simd_client

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter that has LIBERO")
    parser.add_argument("--suite", choices=MAX_STEPS, default="libero_spatial")
    parser.add_argument("--tasks", type=int, nargs="+", default=range(10))
    parser.add_argument("--policy", help="module:function, with the arguments of hold_still")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--out")
    args = parser.parse_args()
    table = {
        "factory": "libero_evaluate:Libero",
        "python": args.python,
        "path": [os.path.dirname(os.path.abspath(__file__))],
    }
    tasks = {
        f"{args.suite}-{number}": simd_client.Task(
            {**table, "kwargs": {"suite": args.suite, "number": number}}, options=lambda index: {"state": index}
        )
        for number in args.tasks
    }
    policy = pkgutil.resolve_name(args.policy) if args.policy else hold_still
    chunks = {"action_chunk": 8, "skip_unseen_frames": True}
    simd_client.evaluate(policy, tasks, args.episodes, max_steps=MAX_STEPS[args.suite], out=args.out, **chunks)
