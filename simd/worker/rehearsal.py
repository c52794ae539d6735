"""A seeded run, reduced to fingerprints. `simd check` plays it through simd and inside a worker, and compares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from simd.worker.building.compat import Wrapper
from simd.worker.skipping.blanks import switch
from simd_client.wire import digests
from simd_client.wire.digests import STEP_PARTS as STEP_PARTS
from simd_client.wire.digests import Fingerprint as Fingerprint
from simd_client.wire.encoding import encode

Watcher = Callable[[str, Any], None]
"""Is shown each value of a result, with its path."""


def play(
    env: Any, seed: int | None, actions: Sequence[Any], watch: Watcher | None = None
) -> list[tuple[str, Fingerprint]]:
    """Each call's name, and the fingerprint of its result."""
    record = [("reset", fingerprint(dict(zip(digests.RESET_PARTS, env.reset(seed=seed))), watch))]
    for number, action in enumerate(actions, 1):
        result = dict(zip(STEP_PARTS, env.step(action)))
        record.append((f"step {number}", fingerprint(result, watch)))
        if np.any(result["terminated"]) or np.any(result["truncated"]):
            result = dict(zip(digests.RESET_PARTS, env.reset()))
            record.append((f"the reset after step {number}", fingerprint(result, watch)))
    return record


def fingerprint(result: dict[str, Any], watch: Watcher | None = None) -> Fingerprint:
    layout, data = encode(tuple(result.values()), lenient=True)
    for path, node in digests.leaves(tuple(result), layout) if watch else ():
        watch(path, node.read(data))  # type: ignore[misc]
    return digests.fingerprint(tuple(result), layout, digests.digest(layout, data))


class Rehearsal(Wrapper):
    def rehearse(self, seed: int, actions: Sequence[Any], render: bool) -> list[tuple[str, Fingerprint]]:
        record = play(self.env, seed, actions)
        return [*record, ("render", fingerprint({"frame": self.env.render()}))] if render else record


class SkipWitness(Wrapper):
    """Tells `simd check` whether any frame was left out."""

    has_skipped_a_frame = False

    def step(self, action: Any) -> Any:
        switch.until_cleared.callback(self._look)  # A repeated action is over before this wrapper's step is.
        return self.env.step(action)

    def _look(self) -> None:
        if switch.blank_sizes and not switch.is_pretending:  # The copies that are compared must hold the same.
            self.has_skipped_a_frame = True
