"""What operators call an env that a trainer's callable has made."""

from __future__ import annotations

import contextlib
from typing import Any

from simd.worker.attributes import layers


def name_of(env: Any) -> str:
    """Its spec's id, or else its class. Neither wrappers nor simd's own adapters count."""
    core = env
    with contextlib.suppress(Exception):  # Outside Gymnasium, any of these may be missing, or be anything.
        *_, core = layers(env)
        core = vars(core).get("legacy_core", vars(core).get("foreign_env", core))
        if isinstance(core.spec.id, str) and core.spec.id:
            return str(core.spec.id)
    return type(core).__name__
