"""Other people's simulators, with no hooks, and one run of each. `python -m third_party NAME` prints the local one."""

import copy
import hashlib
import json
import os
import sys

import gymnasium
import numpy as np

EPISODES, STEPS = 6, 25


def walker():
    return gymnasium.make("BipedalWalker-v3")


def panda():
    return gymnasium.make("panda_gym:PandaPush-v3")


def highway():
    return gymnasium.make("highway_env:highway-fast-v0")


def doom():
    return gymnasium.make("vizdoom.gymnasium_wrapper:VizdoomBasic-v1")


def traffic():
    import sumo

    os.environ["SUMO_HOME"] = sumo.SUMO_HOME
    import sumo_rl

    net = os.path.join(os.path.dirname(sumo_rl.__file__), "nets/single-intersection/single-intersection")
    files = {"net_file": f"{net}.net.xml", "route_file": f"{net}.rou.xml"}
    return sumo_rl.SumoEnvironment(**files, single_agent=True, num_seconds=500, sumo_seed=1, sumo_warnings=False)


def grid():
    return gymnasium.make("minigrid:MiniGrid-Dynamic-Obstacles-8x8-v0")


def push_t():
    """The last bit of its reward follows the order of a set of shapes, and so differs between two local runs."""
    env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos")
    return gymnasium.wrappers.TransformReward(env, lambda reward: round(reward, 9))


def cube():
    import torch
    from mani_skill.utils.wrappers import CPUGymWrapper, RecordEpisode

    torch.manual_seed(0)  # A reset with no seed draws from it.
    env = gymnasium.make("mani_skill.envs:PickCube-v1", obs_mode="state", render_backend="cpu")
    return CPUGymWrapper(RecordEpisode(env, "recorded", trajectory_name="run", save_video=False))


def play(env, name, harm=lambda env, episode, step: env):
    """A digest of each result, less its info. `harm` returns the env to go on with."""
    actions, record = copy.deepcopy(env.action_space), []
    actions.seed(0)
    for episode in range(EPISODES):
        # panda-gym takes new entropy at each reset that has no seed.
        record.append(digest(env.reset(seed=episode if name == "panda" or not episode else None)[0]))
        for step in range(STEPS):
            env = harm(env, episode, step)
            *result, _ = env.step(actions.sample())
            record.append(digest(result))
            if any(result[2:]):
                break
    env.close()
    return record


def digest(value):
    if isinstance(value, (dict, list)):
        value = "".join(map(digest, value.values() if isinstance(value, dict) else value))
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]


def recorded(folder):
    """For each of ManiSkill's files that opens, a digest of each episode's actions."""
    import h5py

    with h5py.File(os.path.join(folder, "recorded/run.h5")) as file:
        return {name: digest(episode["actions"][:]) for name, episode in file.items()}


if __name__ == "__main__":
    name = sys.argv[1]
    print("\n" + json.dumps(recorded(sys.argv[2]) if name == "recorded" else play(globals()[name](), name)))
