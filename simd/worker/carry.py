"""What an env carries from one episode into the next. With it, a new process can take over at a reset."""

from __future__ import annotations

from typing import Any

from simd.worker import randomness
from simd.worker.attributes import layers, outermost
from simd_client.wire.space_state import generator_states, parts_of, set_generator_states
from simd_client.wire.space_watch import NAMES


def save(env: Any) -> dict[str, Any]:
    """Its generators, and the state of each layer that offers `simd_get_state` and `simd_set_state`."""
    if getattr(type(env.unwrapped), "np_random", None):
        getattr(env.unwrapped, "np_random", None)  # Or an unseeded reset would make one that nothing could repeat.
    own = [layer.simd_get_state() for layer in _stateful_layers(env)]
    spaces = {name: generator_states(_parts(env, name)) for name in NAMES}
    return {"generators": randomness.save(env), "layers": own, "spaces": spaces}


def restore(env: Any, saved: dict[str, Any]) -> None:
    for layer, state in zip(_stateful_layers(env), saved["layers"]):
        layer.simd_set_state(state)
    for name, states in saved.get("spaces", {}).items():
        set_generator_states(_parts(env, name), states)
    randomness.restore(env, saved["generators"])


def _parts(env: Any, name: str) -> dict[str, Any]:
    return dict(parts_of(getattr(outermost(env), name)))


def _stateful_layers(env: Any) -> list[Any]:
    cores = (vars(layer).get("legacy_core", layer) for layer in layers(env))
    return [core for core in cores if hasattr(type(core), "simd_get_state")]
