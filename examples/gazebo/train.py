"""PPO on four Gazebos at once: python examples/gazebo/train.py CONDA_ENV [STEPS]

micromamba create -p CONDA_ENV -c conda-forge gz-sim=10.1.0 gz-tools gz-transport-python gz-msgs-python gymnasium
"""

import os
import sys
from pathlib import Path

HERE = Path(__file__).absolute().parent


def pointer(conda_env):
    conda_env = Path(conda_env).absolute()
    gazebo = {
        "command": ["gz", "sim", "-s", "-v", "3", "--headless-rendering", HERE / "pointer.sdf"],
        "environment": {  # What activating the conda environment would set.
            "PATH": f"{conda_env}/bin:{os.defpath}",
            "OGRE2_RESOURCE_PATH": f"{conda_env}/lib/OGRE-Next",
            "LP_NUM_THREADS": 1,
        },
        "ready": {"output": "Serving world controls"},
    }
    return {
        "factory": "pointer:Pointer",
        "kwargs": {"max_episode_steps": 30},
        "path": HERE,
        "python": conda_env / "bin/python",
        "gl": "none",
        "processes": [gazebo],
        "private_network": True,  # Else every copy would hear every other's topics.
        "environment": {"GZ_IP": "127.0.0.1"},
    }


def train(table, steps, **keywords):
    """The mean return before and after."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    import simd_client.sb3

    envs = simd_client.sb3.make_vec_env(table, n_envs=4, seed=0, on_crash="truncate", **keywords)
    model = PPO("MlpPolicy", envs, n_steps=120, batch_size=120, learning_rate=2e-3, gamma=0.9, seed=0)
    before = evaluate_policy(model, envs, 8)[0]
    after = evaluate_policy(model.learn(steps), envs, 8)[0]
    envs.close()
    return before, after


if __name__ == "__main__":
    returns = train(pointer(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 4800)
    print("The mean return went from {:.1f} to {:.1f}".format(*returns))
