"""simd's RLBench adapter. Each reset builds its scene from the task, the variation and the global generators."""

from __future__ import annotations

SKIPPED = {
    "simd.simulators.rlbench.env.RLBenchEnv": lambda _: {"_simulator", "_actions", "_recording", "_observed"},
}
