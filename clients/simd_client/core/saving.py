"""Journals as bytes, for checkpoints and crash reports. docs/replay.md describes the format."""

from __future__ import annotations

import dataclasses
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

from simd_client.core.env_state import EnvState
from simd_client.core.journal import Entry
from simd_client.errors import ReplayFailed
from simd_client.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block
from simd_client.wire.decoding import Malformed, decode, plan_for
from simd_client.wire.encoding import encode

FORMAT_VERSION = 1
_MAGIC = b"simd journal\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sHIQI")  # The version, the layout's size, the body's size and its CRC-32.
_ENTRY = struct.Struct("<BBIIII")
_VIEW_FIELDS = {"env": {"kind"}, "vector": {"autoreset_mode"}, "sb3": {"returns", "lengths", "reset_infos"}}


@dataclasses.dataclass
class Saved:
    env: str
    keywords: dict[str, Any]
    """Less those that say where the daemon is, and how to be let in."""
    prefer_rgb_array: bool
    journals: list[bytes]
    states: list[tuple[bool, int | None, int]]
    """Of each env: whether its episode is over, the user's last seed, and how many were derived from it."""
    view: dict[str, Any]
    """Which kind of env it was, and that kind's own state."""

    @classmethod
    def of(cls, recipe: Recipe, envs: Sequence[EnvState], view: dict[str, Any], last: Iterable[Entry] = ()) -> Saved:
        kwargs = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in recipe.kwargs.items()
        }
        keywords = {**recipe.limits, "on_crash": recipe.on_crash, "kwargs": kwargs}
        journals = [_pack_entries([*env.journal.entries, *last]) for env in envs]
        states = [(env.over, env.seed, env.reseeds) for env in envs]
        return cls(recipe.env, keywords, recipe.prefer_rgb_array, journals, states, view)

    def only(self, index: int) -> Saved:
        """One env of a vector env, as if it had been saved alone."""
        view = self.view if self.view["kind"] == "env" else {"kind": "env"}
        return dataclasses.replace(self, journals=[self.journals[index]], states=[self.states[index]], view=view)

    def entries(self, index: int) -> list[Entry]:
        try:
            return list(_unpack_entries(self.journals[index]))
        except struct.error:
            raise ReplayFailed("the saved data is damaged: a journal is cut short") from None
        except Malformed as error:
            raise ReplayFailed(f"the saved data is damaged: {error}") from None

    def to_bytes(self) -> bytes:
        layout, data = encode(vars(self))
        body = zlib.compress(layout + data, 1)
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, len(layout), len(body), zlib.crc32(body)) + body

    @classmethod
    def from_bytes(cls, raw: bytes) -> Saved:
        if not isinstance(raw, (bytes, bytearray, memoryview)):
            raise TypeError(f"saved data is bytes, not a {type(raw).__name__}; for a file, pass its read_bytes()")
        if not raw or not _MAGIC.startswith(bytes(raw[: len(_MAGIC)])):
            raise ReplayFailed("this is not data from simd_client.save, nor an error's journal")
        if len(raw) < _HEADER.size:
            raise ReplayFailed(f"the saved data is truncated: it has only {len(raw)} bytes")
        _, version, layout_size, size, checksum = _HEADER.unpack_from(raw)
        if version != FORMAT_VERSION:
            raise ReplayFailed(f"the saved data has format {version}, and this simd reads {FORMAT_VERSION}; upgrade it")
        body = raw[_HEADER.size :]
        if len(body) < size:
            raise ReplayFailed(f"the saved data is truncated: it has {len(raw)} of {_HEADER.size + size} bytes")
        try:
            if len(body) > size or zlib.crc32(body) != checksum:
                raise Malformed("its checksum does not match")
            plain = zlib.decompress(body)
            saved = cls(**decode(plain[:layout_size], plain[layout_size:]))
            if not saved._is_well_formed():
                raise Malformed("its fields are not those of a saved env")
            return saved
        except (zlib.error, ValueError, TypeError) as error:
            raise ReplayFailed(f"the saved data is damaged: {error}") from None

    def _is_well_formed(self) -> bool:
        if list(map(type, vars(self).values())) != [str, dict, bool, list, list, dict]:
            return False
        kind = self.view.get("kind")
        return (
            type(self.keywords.get("kwargs")) is dict
            and type(kind) is str
            and kind in _VIEW_FIELDS
            and self.view.keys() >= _VIEW_FIELDS[kind]
            and len(self.journals) == len(self.states) > 0
            and all(type(journal) is bytes for journal in self.journals)
            and all(
                isinstance(seed, (Integral, type(None))) and isinstance(reseeds, Integral)
                for _, seed, reseeds in self.states
            )
        )


def crash_report(recipe: Recipe, env: EnvState, fatal: Sequence[Block]) -> bytes:
    """One env's journal, and after it the call that it could not get past."""
    last = [
        Entry(ops.RESET, b"", b"")
        if block.code in ops.AUTORESETTING and env.over
        else Entry(ops.STEP if block.code in ops.STEPPING else block.code, block.layout, bytes(block.data))
        for block in fatal
    ]
    return Saved.of(recipe, [env], {"kind": "env", "ends_in_fatal_call": bool(last)}, last).to_bytes()


def _pack_entries(entries: Iterable[Entry]) -> bytes:
    parts = []
    for op, layout, data, status, result_layout, digest in entries:
        fields = (layout, data, result_layout, digest)
        parts += [_ENTRY.pack(op, status, *map(len, fields)), *fields]
    return b"".join(parts)


def _unpack_entries(raw: bytes) -> Iterator[Entry]:
    position = 0
    while position < len(raw):
        op, status, *sizes = _ENTRY.unpack_from(raw, position)
        layout, data, result_layout, digest = struct.unpack_from(
            "{}s{}s{}s{}s".format(*sizes), raw, position + _ENTRY.size
        )
        position += _ENTRY.size + sum(sizes)
        plan_for(layout).check(data)
        plan_for(result_layout)
        yield Entry(op, layout, data, status, result_layout, digest)
