"""Writes the successful episodes of one task of an evaluation as a Minari dataset. It needs minari[create,hdf5]."""

import argparse

import minari
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from minari.data_collector import EpisodeBuffer

import simd_client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="an evaluation's, which you trust")
parser.add_argument("task")
parser.add_argument("dataset", help="an id such as push/successes-v0")
args = parser.parse_args()


def stacked(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


dataset = None
for played in simd_client.load_report(args.folder).rollouts(task=args.task, success=True, allow_pickle=True):
    spaces = {"observation_space": played.observation_space, "action_space": played.action_space}
    episode = EpisodeBuffer(
        seed=played.seed,
        observations=stacked(played.observation_space, played.observations),
        actions=stacked(played.action_space, played.actions),
        rewards=np.array(played.rewards),
        terminations=played.terminations,
        truncations=played.truncations,
    )
    if dataset is None:
        dataset = minari.create_dataset_from_buffers(args.dataset, [episode], **spaces)
    else:
        dataset.update_dataset_from_buffer([episode])
print(f"{dataset.total_episodes if dataset else 0} episodes are in {args.dataset}")
