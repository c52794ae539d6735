"""`{port.NAME}` and `{instance.…}`, which stand for what each instance has of its own."""

import re
from collections.abc import Callable, Iterator
from typing import Any

OF_THE_INSTANCE = ("instance.id", "instance.folder", "instance.gpu")

# Doubled braces give plain ones. A shell's ${NAME}, JSON and a pattern's {3} are no placeholders.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w.-]*\})\}|(?<!\$)\{([A-Za-z_][\w.-]*)\}")


def is_known(name: str) -> bool:
    return name in OF_THE_INSTANCE or bool(re.fullmatch(r"port\.[\w-]+", name))


def names_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (match[2] for match in _PLACEHOLDER.finditer(value) if match[2])
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from names_in(part)


def check(value: Any, allow_bare: bool = False) -> Any:
    """A validator. With `allow_bare`, a name with no dot is the env's own business, as in "{episode}.mp4"."""
    for name in names_in(value):
        if not is_known(name) and not (allow_bare and "." not in name and name != "port"):
            known = ", ".join(f"{{{known}}}" for known in ("port.NAME", *OF_THE_INSTANCE))
            raise ValueError(f"{{{name}}} is no placeholder; there are {known}. For plain braces write {{{{{name}}}}}")
    return value


def fill_text(text: str, find: Callable[[str], object], quote: Callable[[str], str] = str) -> str:
    def replacement(match: re.Match[str]) -> str:
        if not (match[2] and is_known(match[2])):
            return match[1] or match[0]
        value = find(match[2])
        return "" if value is None else quote(str(value))

    return _PLACEHOLDER.sub(replacement, text)


def fill(value: Any, find: Callable[[str], object]) -> Any:
    """A placeholder that stands alone gives its value itself, so a port is a number."""
    if isinstance(value, dict):
        return {key: fill(part, find) for key, part in value.items()}
    if isinstance(value, list):
        return [fill(part, find) for part in value]
    if not isinstance(value, str):
        return value
    alone = _PLACEHOLDER.fullmatch(value)
    return find(alone[2]) if alone and alone[2] and is_known(alone[2]) else fill_text(value, find)
