"""The random generators that an env may draw from: its own, NumPy's global one and Python's."""

from __future__ import annotations

import random
from typing import Any

import numpy as np


def save(env: Any) -> dict[str, Any]:
    own = {name: vars(_core(env)).get(name) for name in ("_np_random", "np_random")}
    version, words, gaussian = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), gaussian),
        "numpy": np.random.get_state(),
        "seed": vars(_core(env)).get("_np_random_seed"),
        "env": {name: (generator, state_of(generator)) for name, generator in own.items() if state_of(generator)},
    }


def restore(env: Any, saved: dict[str, Any]) -> None:
    version, words, gaussian = saved["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(saved["numpy"])
    if saved["seed"] is not None:
        _core(env)._np_random_seed = saved["seed"]
    for name, (generator, state) in saved["env"].items():
        # In place if it can be, since the env may have handed its generator to parts of itself.
        present = vars(_core(env)).get(name)
        try:
            set_state(present, state)
        except (AttributeError, TypeError, ValueError):
            set_state(generator, state)
            vars(_core(env))[name] = generator


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if isinstance(generator, np.random.RandomState) else None


def set_state(generator: Any, state: Any) -> None:
    if isinstance(state, dict):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _core(env: Any) -> Any:
    return vars(env.unwrapped).get("legacy_core", env.unwrapped)
