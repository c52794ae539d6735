"""The state in saved envs of formats 1 and 2: generators, and what the layers' hooks gave."""

from __future__ import annotations

from typing import Any

from simd.worker import randomness
from simd.worker.attributes import layers, outermost
from simd_client.wire.space_state import parts_of, set_generator_states


def restore(env: Any, saved: dict[str, Any]) -> None:
    cores = (vars(layer).get("legacy_core", layer) for layer in layers(env))
    for layer, state in zip((core for core in cores if hasattr(type(core), "simd_get_state")), saved["layers"]):
        layer.simd_set_state(state)
    for name, states in saved.get("spaces", {}).items():
        set_generator_states(dict(parts_of(getattr(outermost(env), name))), states)
    randomness.restore(env, saved["generators"])
