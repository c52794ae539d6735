"""SAC with hindsight replay on FetchPush, with a separate evaluation env.

Fetch needs an older MuJoCo, so it gets a virtualenv of its own:

    python -m venv fetch && fetch/bin/pip install gymnasium-robotics mujoco==3.11.0 protobuf
    python examples/sb3_sac_her_fetch.py --python fetch/bin/python
"""

import argparse

from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback

import simd
import simd_client

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--python", required=True, help="an interpreter that has gymnasium-robotics")
parser.add_argument("--steps", type=int, default=500_000)
parser.add_argument("--envs", type=int, default=4)
args = parser.parse_args()

fetch = {"simulator": "mujoco", "python": args.python, "id": "gymnasium_robotics:FetchPush-v4"}
with simd.local({"envs": {"fetch-push": fetch}}) as daemon:
    training = simd_client.sb3.make_vec_env("fetch-push", n_envs=args.envs, seed=0, address=daemon.address)
    evaluation = simd_client.sb3.make_vec_env("fetch-push", n_envs=1, seed=1000, address=daemon.address)
    model = SAC(
        "MultiInputPolicy",
        training,
        replay_buffer_class=HerReplayBuffer,
        learning_starts=100 * args.envs,  # Hindsight needs a finished episode from each env.
        verbose=1,
    )
    model.learn(args.steps, EvalCallback(evaluation, eval_freq=min(10_000, args.steps) // args.envs))
    training.close()
    evaluation.close()
