"""What is remembered of a worker group's processes: its own latest exits, and its events in the host's history."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from simd.supervision.events import History
from simd.supervision.launch import Exit
from simd.supervision.spawn_request import InstanceSpec
from simd.supervision.usage import Peak

KEPT_EXITS = 10


def is_fault(ending: Exit) -> bool:
    return not ending.reason.consequences.orderly


class ExitHistory:
    def __init__(self, history: History, ids: Sequence[str], spec: InstanceSpec) -> None:
        self._history, self._ids, self._spec = history, ids, spec
        self._has_started = False
        self._exits: deque[Exit] = deque(maxlen=KEPT_EXITS)
        self.last_fault: Exit | None = None

    @property
    def exits(self) -> list[Exit]:
        """Newest first. The last fault is among them, however much has happened since."""
        fault = self.last_fault
        return [*reversed(self._exits), *([fault] if fault and fault not in self._exits else [])]

    def started(self, generation: int, pid: int | None) -> None:
        self._has_started = True
        self._record("started", f"is ready, with pid {pid}", generation)

    def replayed(self, generation: int) -> None:
        self._record("replayed", "was brought back to where its last process was", generation)

    def ended(self, generation: int, ending: Exit, peak: Peak) -> None:
        self._exits.append(ending)
        if is_fault(ending):
            self.last_fault = ending
        self._record(
            ending.reason.value,
            ending.summary,
            generation,
            ending.running,
            fault=is_fault(ending),
            failed_spawn=is_fault(ending) and not self._has_started,
            signal=ending.signal,
            code=ending.code,
            peak_ram_bytes=max(filter(None, (peak.ram, ending.ram_bytes)), default=None),
            peak_vram_bytes=peak.vram,
            log_tail=ending.log_tail if is_fault(ending) else "",
        )

    def _record(self, kind: str, summary: str, generation: int, running: str | None = None, **details: Any) -> None:
        name = self._spec.name_of(self._ids.index(running) if running else 0)
        self._history.record(
            kind=kind,
            env=name,
            message=f"{name} {summary}",
            instances=sorted(self._ids, key=lambda id_: id_ != running),
            generation=generation,
            trainer=self._spec.trainer,
            **details,
        )
