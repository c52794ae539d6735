"""What the diagnostics share: a line of their results, and a daemon to try things on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from simd.config.models import Config, EnvConfig
from simd.launchers.base import Health
from simd.private import PrivateDaemon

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


def private_daemon(config: Config, envs: Mapping[str, EnvConfig]) -> PrivateDaemon:
    """With a config's envs and budgets, but not its ports or folders, which may be in use."""
    sections = {
        "server": {"max_message_size": config.server.max_message_size},
        **config.model_dump(mode="json", exclude_unset=True, include={"resources", "defaults"}),
        "envs": {
            name: {**env.model_dump(mode="json", exclude_unset=True), "simulator": env.simulator}
            for name, env in envs.items()
        },
    }
    return PrivateDaemon(sections)
