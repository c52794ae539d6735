"""Text for people: sizes and durations as they type and read them, and what is safe to show of an env's."""

from __future__ import annotations

import math
import re
import reprlib

# Escape sequences and other controls, which could rewrite or reorder what a terminal shows.
_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_QUANTITY = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)", re.IGNORECASE | re.ASCII)
_MOST_CHARACTERS = 100

# A bare letter is binary, as it is for Docker and systemd.
_BYTES: dict[str, int] = {
    letter + suffix: base**power
    for power, letter in enumerate(("", *"kmgt"))
    for suffix, base in (("b", 1000), ("", 1024), ("i", 1024), ("ib", 1024))
    if letter or "i" not in suffix
}
_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms"),
        (1, ",s,sec,secs,second,seconds"),
        (60, "m,min,mins,minute,minutes"),
        (3600, "h,hr,hour,hours"),
        (86400, "d,day,days"),
    )
    for name in names.split(",")
}
_LONGEST_SECONDS = 365 * 86400


def _split(value: object) -> tuple[float, str]:
    """The number and unit of `value`; NaN if it has no such form."""
    if isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < 1e30:
        return value, ""
    text = value if isinstance(value, str) and len(value) <= _MOST_CHARACTERS else ""
    match = _QUANTITY.fullmatch(text.replace("\xa0", " ").strip())
    return (float(match[1]), match[2].lower()) if match else (math.nan, "")


def parse_size(value: object) -> int:
    number, unit = _split(value)
    size = number * _BYTES.get(unit, math.nan)
    if not size < 2**62:
        raise ValueError(f'{reprlib.repr(value)} is not a size; write one such as "600MB", "2 GiB" or "2g"')
    if not unit and 0 < size < 100_000:
        raise ValueError(f'{value!r} would mean {number:g} bytes; add a unit, as in "{number:g}MB"')
    return round(size)


def parse_duration(value: object) -> float:
    number, unit = _split(value)
    seconds = number * _SECONDS.get(unit, math.nan)
    if not seconds <= _LONGEST_SECONDS:
        advice = 'write one such as 30, "30s" or "5m"'
        raise ValueError(f"{reprlib.repr(value)} is not a duration of up to a year; {advice}")
    return float(seconds)


def format_size(size: float | None) -> str:
    if size is None:
        return "unknown"
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor * 0.9995:
            return f"{size / factor:.3g} {unit}"
    return f"{size:.0f} B"


def printable(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    return _CONTROLS.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())
