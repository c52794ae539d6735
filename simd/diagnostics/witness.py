"""Tells `simd check` whether a frame was skipped. It runs in the worker, and so on Python 3.8."""

from typing import Any

from simd.worker.building.compat import Wrapper
from simd.worker.skipping.blanks import switch


class SkipWitness(Wrapper):
    has_skipped_a_frame = False

    def step(self, action: Any) -> Any:
        switch.until_cleared.callback(self._look)  # A repeated action is over before this wrapper's step is.
        return self.env.step(action)

    def _look(self) -> None:
        if switch.blank_sizes and not switch.is_pretending:  # The copies that are compared must hold the same.
            self.has_skipped_a_frame = True
