"""The parsers that simd wrote. Each must read any input or refuse it clearly, in memory that is in step with it."""

import contextlib
import functools
import json
import os
import tracemalloc
import warnings
import zlib
from typing import Any, NamedTuple
from unittest import mock

from google.protobuf.message import DecodeError

from simd.serving.gateway.calls import count_fields
from simd_client import checkpoints
from simd_client.core import saved_file, saving
from simd_client.errors import ReplayFailed
from simd_client.text import parse_duration, parse_size
from simd_client.wire import columns, decoding, link, memory
from simd_client.wire import simd_pb2 as pb
from simd_client.wire.decoding import Malformed
from tests.fuzz import seeds

MOST_BYTES = 16 * 2**20
"""That reading an input of a few kilobytes may take."""


def _value(raw):
    """The data is cut or padded to fit, or hardly any changed layout would be read."""
    layout, data = seeds.split(raw)
    size = min(decoding.plan_for(layout).size, 2**16)
    return layout, data[:size].ljust(size, b"\1")


def value(raw):
    decoding.decode(*_value(raw))


def request(raw):
    for block in columns.unpack_request(raw):
        assert len(block.values()) == len(block.rows)


def reply(raw, bulk=seeds.BULK):
    for block in columns.unpack_reply(raw, bulk):
        assert len(block.values()) == len(block.rows)


@functools.cache
def _memory():
    fd = memory.create_memory(1024, 1)
    with contextlib.closing(os.fdopen(fd)):
        return memory.Memory(fd)


def packet(raw):
    reply(*link._unwrap(_memory(), raw))


def calls(raw):
    """Whatever protobuf would build must have been counted."""
    refused = count_fields(memoryview(raw), 8, within=(3, 3)) > 8
    message = pb.Calls.FromString(raw)
    assert refused or len(message.calls) + len(message.steps.instances) + len(message.steps.actions.rows) <= 8


def journal_file(raw):
    """All that `load` and `simd replay` read before they reach a daemon."""
    saved = saving.Saved.from_bytes(raw)
    assert saved.view["kind"] in checkpoints._VIEWS and isinstance(saved.env, str)
    assert isinstance(saved.keywords["kwargs"], dict) and len(saved.states) == len(saved.journals) > 0
    for index, (_, seed, reseeds) in enumerate(saved.states):
        assert (seed is None or seed == int(seed)) and reseeds == int(reseeds)
        for entry in saved.only(index).entries(0):
            assert entry.result_size >= 0
            decoding.plan_for(entry.layout).check(entry.data)


def journal(raw):
    """With a checksum that matches, so that the content is reached."""
    with contextlib.suppress(Malformed):
        raw = seeds.joined(*_value(raw))
    layout, data = seeds.split(raw)
    body = zlib.compress(layout + data)
    journal_file(saved_file._HEADER.pack(saved_file._MAGIC, 1, len(layout), len(body), zlib.crc32(body)) + body)


def quantity(raw):
    given = raw.decode(errors="replace")
    with contextlib.suppress(ValueError, RecursionError):
        given = json.loads(given)
    for parse in (parse_size, parse_duration):
        try:
            assert 0 <= parse(given) < 2**62
        except ValueError as error:
            assert any(advice in str(error) for advice in ("write one such as", "add a unit"))


class Target(NamedTuple):
    seeds: list[bytes]
    read: Any
    refusals: tuple[type[Exception], ...] = (Malformed,)
    has_layout: bool = False


TARGETS = {
    "values": Target(seeds.VALUES, value, has_layout=True),
    "spaces": Target(seeds.SPACES, value, has_layout=True),
    "requests": Target(seeds.REQUESTS, request),
    "replies": Target(seeds.REPLIES, reply),
    "packets": Target(seeds.PACKETS, packet, (Malformed, ConnectionResetError)),
    "parcels": Target(seeds.PARCELS, columns.unpack_parcels),
    "calls": Target(seeds.CALLS, calls, (DecodeError,)),
    "journal-files": Target(seeds.JOURNAL_FILES, journal_file, (ReplayFailed,)),
    "journals": Target(seeds.JOURNALS, journal, (ReplayFailed,), has_layout=True),
    "quantities": Target(seeds.QUANTITIES, quantity, ()),
}


@contextlib.contextmanager
def watching():
    """Lowers the allowance for filled arrays, behind which any other greed would hide."""
    with mock.patch.object(decoding, "MAX_FILLED_BYTES", 2**18), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tracemalloc.start()
        try:
            yield
        finally:
            tracemalloc.stop()


def is_read(target, raw):
    """False if it is refused clearly. Anything else is a finding, and raises. Call it while `watching`."""
    tracemalloc.clear_traces()
    try:
        target.read(raw)
        return True
    except target.refusals as refusal:
        assert not isinstance(refusal.__cause__, (MemoryError, RecursionError)), "it was refused only by running out"
        return False
    finally:
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
