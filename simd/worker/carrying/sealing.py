"""On a restricted daemon, a state that a client hands back must be one that this daemon's workers made.

Any other could set any attribute, past `allowed_attributes`. Of such a state only the generators are taken.
"""

from __future__ import annotations

import hmac
from typing import Any

from simd.worker.carrying import kinds
from simd.worker.carrying.baseline import Baseline
from simd.worker.carrying.generators import NATIVES
from simd.worker.carrying.parts import Fields, NativePart


def seal(key: str, found: bytes) -> bytes:
    return hmac.digest(key.encode(), found, "sha256")


def is_sealed(key: str, saved: dict[str, Any]) -> bool:
    return hmac.compare_digest(seal(key, saved["found"]), saved.get("seal", b""))


def only_generators(changes: dict[str, Any], baseline: Baseline) -> dict[str, Any]:
    kept = {}
    for part in (part for part in baseline.parts if part.path in changes):
        if isinstance(part, NativePart) and part.native in NATIVES.values():
            kept[part.path] = changes[part.path]
        elif isinstance(part, Fields) and not part.is_dict:
            own = changes[part.path][0].get("_np_random")
            if type(own) is tuple and own[0] == kinds.NATIVE and own[2] in NATIVES:
                kept[part.path] = ({"_np_random": own}, (), None)
    return kept
