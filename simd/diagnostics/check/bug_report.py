"""What a maintainer needs to know of a check, as Markdown."""

import importlib.metadata
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from simd.config.models import EnvConfig
from simd.diagnostics.findings import Finding
from simd.simulators.launchers import LAUNCHERS
from simd_client import __version__
from simd_client.text import printable

_PACKAGES = ("gymnasium", "mujoco", "numpy")


def write(name: str, env: EnvConfig, arguments: Iterable[str], findings: Sequence[Finding]) -> str:
    """Of arguments and variables it gives only the names, since their values may be secrets."""
    packages = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in _PACKAGES)
    lines = [
        f"simd {__version__}, Python {platform.python_version()}, {packages}",
        platform.platform(),
        f"env: {name}{', in its own interpreter' if env.python else ''}",
        f"simulator: {env.simulator} {LAUNCHERS[env.simulator].detect(env).detail}".strip(),
        f"arguments: {', '.join(sorted({*env.kwargs, *arguments})) or 'none'}",
        f"variables: {', '.join(env.environment) or 'none'}",
        "",
        *(f"{finding.verdict:8}{finding.subject}: {finding.detail}" for finding in findings),
    ]
    text = printable("\n".join(lines))
    if Path.home().name:
        text = re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}\b", "~", text)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
