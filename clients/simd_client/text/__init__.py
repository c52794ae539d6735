"""Text from an env, on its way to a terminal or a log."""

from __future__ import annotations

import re

# Escape sequences and other controls, which could rewrite or reorder what a terminal shows.
_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    return _CONTROLS.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
