"""Inputs that once got past a parser's guards, each in its smallest form."""

import json
import struct

import numpy as np
import pytest
from gymnasium import spaces

from simd_client.core.saving import Saved
from simd_client.wire import ops
from simd_client.wire.columns import Block
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode
from simd_client.wire.simd_pb2 import Layout
from simd_client.wire.spaces import parts_of
from tests.fuzz import seeds
from tests.fuzz.targets import TARGETS, is_read, watching
from tests.support.requests import pack_request


def part(value):
    layout, data = encode(value)
    return Layout.FromString(layout), data


def record(name, *parts, **details):
    keys = [json.dumps(details)] if details else []
    layout = Layout(kind=Layout.RECORD, name=name, items=[layout for layout, _ in parts], keys=keys)
    return layout, b"".join(data for _, data in parts)


def value(parts):
    return seeds.joined(parts[0].SerializeToString(), parts[1])


def stacked(space, times):
    return stacked(record("Sequence", space, part(True)), times - 1) if times else space


def journal(**changes):
    return seeds.joined(*encode({**vars(Saved.from_bytes(seeds.JOURNAL_FILES[0])), **changes}))


def one_entry(layout, data):
    packed = struct.pack("<BBIIII", ops.SET, 0, len(layout), len(data), 0, 0) + layout + data
    return journal(journals=[packed], states=[(False, 0, 0)])


HOLLOW = Layout(kind=Layout.ARRAY, dtype="|u1", shape=[2**20, 0])
FILLED = Layout(kind=Layout.FILLED, dtype="|u1", shape=[2**18, 1])
REFUSED = {
    "values/an empty array as a shape": value(record("objects", (HOLLOW, b""), part([]))),
    "spaces/the rows of an empty array as members": value(record("Tuple", (HOLLOW, b""))),
    "spaces/the rows of a filled array as members": value(record("Tuple", (FILLED, b"\0"))),
    "spaces/batches of batches": value(stacked(part(spaces.Discrete(2)), 14)),
    "spaces/batches of filled bounds": value(stacked(part(spaces.Box(0, 1, (2**17,), np.uint8)), 6)),
    "spaces/a batch of a vast MultiBinary": value(stacked(part(spaces.MultiBinary(2**26)), 1)),
    "requests/bad text in two rows": pack_request(1, 0, 0, [Block(ops.STEP, (0, 1), encode("a")[0], b"\xff\xff")]),
    "packets/no such region": struct.pack("<III", 3, 0, 0),
    "journals/no kind": journal(view={}),
    "journals/a vector env with no mode": journal(view={"kind": "vector"}),
    "journals/no kwargs": journal(keywords={}),
    "journals/an address": journal(keywords={"kwargs": {}, "address": "127.0.0.1:1"}),
    "journals/a number for a name": journal(env=1),
    "journals/no envs": journal(journals=[], states=[]),
    "journals/a short state": journal(journals=[b""], states=[(False,)]),
    "journals/an entry with a bad layout": one_entry(b"\xff", b""),
    "journals/an entry with too little data": one_entry(encode(1)[0], b"1"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_clearly(name):
    with watching():
        assert not is_read(TARGETS[name.partition("/")[0]], REFUSED[name])


def test_flags_for_bounds_are_not_spread_over_a_space_that_has_none():
    with watching():
        assert is_read(TARGETS["spaces"], value(record("MultiBinary", part((2**13, 2**13)), bounded_below="ff")))


def test_twins_cannot_make_a_space_larger_than_its_layout():
    leaf = space = part(spaces.Discrete(2))
    for _ in range(8):
        members = Layout(kind=Layout.LIST, items=[space[0], *[leaf[0]] * 3]), space[1] + leaf[1] * 3
        space = record("Tuple", members, twins={"/1": "/0", "/2": "/0", "/3": "/0"})
    assert len(list(parts_of(decode(space[0].SerializeToString(), space[1])))) == 1 + 8 * 4


def test_garbage_that_protobuf_skips_does_not_hide_the_calls_behind_it():
    with watching():
        assert is_read(TARGETS["calls"], seeds.GARBAGE_IN_A_GROUP + b"\x0a\x00" * 100)
