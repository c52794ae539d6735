"""One line of a diagnosis."""

from dataclasses import dataclass
from typing import Literal

from simd.launchers.base import Health

Verdict = Literal["ok", "absent", "warning", "failed"]
"""What is `absent` stands in the way of nothing that the config asks for."""


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Verdict
    detail: str
    remedy: str = ""

    @classmethod
    def of(cls, subject: str, health: Health) -> "Finding":
        verdicts: dict[str, Verdict] = {
            "healthy": "warning" if health.remedy else "ok",
            "undetected": "absent",
            "unhealthy": "failed",
        }
        return cls(subject, verdicts[health.state], health.detail, health.remedy)
