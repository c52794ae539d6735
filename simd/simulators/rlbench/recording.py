"""A Demo as plain arrays, handed out in pieces: with every camera on, a short one is over 100 MB."""

from __future__ import annotations

from typing import Any

import numpy as np

from simd.simulators.rlbench.simulator import DemoFailed


class Recording:
    def __init__(self, demo: Any, fields: list[str]) -> None:
        self._rows: dict[str, list[Any]] = {}
        for index in range(len(demo)):
            frame = demo[index]
            # joint_position_action is missing from frame 0, so its row t leads from frame t to the next.
            for name, value in {**{name: getattr(frame, name, None) for name in fields}, **frame.misc}.items():
                if value is not None:
                    self._rows.setdefault(name, []).append(np.asarray(value))
        for name, rows in self._rows.items():
            if any(row.dtype == object or row.shape != rows[0].shape for row in rows):
                raise DemoFailed(f"its {name} is not an array of one shape throughout")

    def contents(self) -> dict[str, Any]:
        fields = {
            name: {"dtype": rows[0].dtype.str, "shape": [len(rows), *rows[0].shape]}
            for name, rows in self._rows.items()
        }
        return {"fields": fields}

    def read(self, name: str, start: int, stop: int) -> Any:
        rows = self._rows[name]
        return np.array(rows[start:stop], rows[0].dtype)


def describe_start(demo: Any, task: str, variation: int) -> dict[str, Any]:
    """All that it takes to place the task as it was for this demo, as JSON could hold it."""
    algorithm, key, position, has_gauss, gauss = demo.random_seed
    return {
        "task": task,
        "variation": variation,
        "random_seed": [algorithm, key.tolist(), int(position), int(has_gauss), float(gauss)],
        "num_reset_attempts": getattr(demo, "num_reset_attempts", None),
    }


def random_state(start: dict[str, Any]) -> tuple[Any, ...]:
    algorithm, key, *rest = start["random_seed"]
    return (algorithm, np.array(key, np.uint32), *rest)
