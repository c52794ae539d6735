import importlib
import pickle
from pathlib import Path

import numpy as np

from rlbench._version import FORK

CAMERAS = ("left_shoulder", "right_shoulder", "overhead", "wrist", "front")


class InvalidTaskName(Exception):
    pass


def name_to_task_class(task_file):
    try:
        return getattr(importlib.import_module(f"rlbench.tasks.{task_file}"), task_file.title().replace("_", ""))
    except ModuleNotFoundError:
        raise InvalidTaskName(f"no task file {task_file}") from None


def get_stored_demos(
    amount, image_paths, dataset_root, variation_number, task_name, obs_config, random_selection, from_episode_number
):
    """Like the original, it takes every entry of episodes/ for an episode, and counts them by position."""
    mixed = FORK and variation_number == -1
    folder = Path(dataset_root, task_name, "all_variations" if mixed else f"variation{variation_number}", "episodes")
    episodes = sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name))
    if amount > len(episodes):
        raise RuntimeError("too few examples")
    amount = len(episodes) if amount == -1 else amount
    chosen = np.random.choice(episodes, amount) if random_selection else episodes[from_episode_number:][:amount]
    return [_read_episode(path, variation_number, image_paths, obs_config) for path in chosen]


def _read_episode(path, variation, image_paths, config):
    demo = _unpickle(path / "low_dim_obs.pkl")
    if FORK:
        demo.variation_number = _unpickle(path / "variation_number.pkl") if variation == -1 else variation
        told = path / "variation_descriptions.pkl"
        for frame in demo:
            frame.misc["descriptions"] = _unpickle(told) if told.exists() else ["unknown"]
    for name in CAMERAS:
        # Whichever cameras are asked for.
        if any(len(list((path / f"{name}_{kind}").iterdir())) != len(demo) for kind in ("rgb", "depth")):
            raise RuntimeError("broken dataset")
        for kind in ("rgb", "depth", "mask"):
            if getattr(getattr(config, f"{name}_camera"), kind):
                for index, frame in enumerate(demo):
                    file = path / f"{name}_{kind}/{index}.png"
                    setattr(frame, f"{name}_{kind}", str(file) if image_paths else _decode(file, kind))
    return demo


def _unpickle(path):
    return pickle.loads(path.read_bytes())


def _decode(file, kind):
    from PIL import Image

    pixels = np.array(Image.open(file))
    if kind == "depth":
        return pixels @ [2**16, 2**8, 1] / (2**24 - 1)
    return pixels @ [1, 2**8, 2**16] if kind == "mask" else pixels
