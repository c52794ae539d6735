"""Valid inputs for each parser, from which fuzzing starts."""

import struct
from collections import OrderedDict, deque

import numpy as np
from gymnasium import spaces

from simd_client.core.saving import Saved
from simd_client.wire import columns, ops
from simd_client.wire import simd_pb2 as pb
from simd_client.wire.columns import pack_parcels
from simd_client.wire.encoding import encode
from simd_client.wire.records import Placeholder
from tests.support.daemon import ROOT
from tests.support.requests import pack_request


def joined(layout, data=b""):
    """A value as one string of bytes: its layout's size, its layout and its data."""
    return len(layout).to_bytes(2, "little") + layout + data


def split(raw):
    end = 2 + int.from_bytes(raw[:2], "little")
    return raw[2:end], raw[end:]


_STEP = (np.ones((2, 3), "f4"), np.float64(1), False, True, {"lives": 3, "name": "é", "raw": b"x", "none": None})
_VALUES = [
    _STEP,
    [np.array(["ab"]), np.array([b"ab"]), np.zeros((2, 0)), np.datetime64("2020-01-01"), np.array(1.5)],
    {1: range(5), 2: slice(1, 2), 3: 2**70, 4: 1j, 5: Placeholder("Model")},
    [OrderedDict(a=1), {1, 2}, frozenset([3]), deque([1], 2), bytearray(b"a"), np.str_("a"), np.bytes_(b"a")],
    [np.array([None, {}], object), np.zeros(2, [("a", "<f4", (2,)), ("b", "u1")]), np.random.default_rng(0)],
]
_SHARED = spaces.Discrete(3, seed=0)
_SPACES = [
    spaces.Box(0, 255, (8, 8, 3), np.uint8),
    spaces.Box(0, np.inf, (2,), np.int64, seed=0),
    spaces.Dict(b=spaces.MultiBinary((2, 3)), a=spaces.Text(4, charset="ab")),
    spaces.Tuple([_SHARED, _SHARED, spaces.MultiDiscrete([2, 3], start=[1, 1])]),
    spaces.OneOf([spaces.Space((2,), np.float32), spaces.Sequence(spaces.MultiBinary(2), stack=True)]),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
]
VALUES = [joined(*encode(value)) for value in _VALUES]
SPACES = [joined(*encode(space)) for space in _SPACES]

REQUESTS = [
    pack_request(1, 0, 0, columns.action_blocks(ops.STEP, (0, 1), actions))
    for actions in (np.ones((2, 3)), np.arange(2), [1, "a"], *([value] * 2 for value in (*_VALUES, _SPACES[0])))
]
_FRAME_LAYOUT, _FRAME = encode(np.zeros((16, 16), np.uint8))
_SHRUNK = columns.lz4().compress(_FRAME, store_size=False)
BULK = _SHRUNK + _FRAME
REPLIES = [
    columns.pack_bulk_row(ops.VALUE, 0, _FRAME_LAYOUT, len(_SHRUNK), 0, compressed=True),
    columns.pack_bulk_row(ops.VALUE, 0, _FRAME_LAYOUT, len(_FRAME), len(_SHRUNK), compressed=False),
    *(request[columns.REQUEST.size :] for request in REQUESTS),
]
_ENVELOPE = struct.Struct("<8xIII")
PACKETS = [_ENVELOPE.pack(0, 0, 0) + REPLIES[2], _ENVELOPE.pack(1, 300, 0) + REPLIES[1], _ENVELOPE.pack(2, 64, 0)]
PARCELS = [pack_parcels([("0123abcd", 1, bytes(4), REQUESTS[0], b""), ("4567abcd", 2, b"", REPLIES[0], BULK)], True)]
GARBAGE_IN_A_GROUP = b"\x4b\x1a\x01\xff\x4c"
"""An unknown group, with a field that has the number of `steps` but holds no message."""
CALLS = [
    pb.Calls(calls=[pb.Call()] * 12, eager=True).SerializeToString(),
    pb.Calls(calls=[pb.Call(instance="a", number=300, op=pb.STEP, timeout=1.5)]).SerializeToString(),
    pb.Calls(steps=pb.Steps(instances=["a"] * 5, actions=pb.Table(rows=[b"1"] * 5))).SerializeToString(),
    GARBAGE_IN_A_GROUP + b"\x0a\x00" * 12,
]

JOURNAL_FILES = [(ROOT / "tests/client/saved/taxi-format-1.journal").read_bytes()]
_SAVED = vars(Saved.from_bytes(JOURNAL_FILES[0]))
_EXTRAS = {"each": [("CartPole-v1", {"g": 1}, None)] * len(_SAVED["journals"]), "optional_kwargs": ("wrappers",)}
JOURNALS = [joined(*encode({**_SAVED, "extras": extras})) for extras in ({}, _EXTRAS)]
QUANTITIES = [text.encode() for text in ("600MB", "2 GiB", ".5g", "1.5 hours", "30", "1e400", "NaN", "true", "[1]")]
