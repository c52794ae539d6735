"""Random changes to an input: to its bytes, or to its layout, which changed bytes seldom leave whole."""

from google.protobuf.message import DecodeError

from simd_client.wire.records import BUILDERS
from simd_client.wire.simd_pb2 import Layout
from tests.fuzz import seeds

_SIZES = (0, 1, 2, 255, 2**17, 2**24, 2**31, 2**40, 2**63, 2**64 - 1)
_DTYPES = ("<f8", "|u1", "|b1", ">i8", "<U1", "|S3", "<c8", "<M8[s]", "<m8", "<U99999999")


def _nodes(layout):
    return [layout, *(node for item in layout.items for node in _nodes(item))]


_DONORS = [node for raw in (*seeds.VALUES, *seeds.SPACES) for node in _nodes(Layout.FromString(seeds.split(raw)[0]))]


def change_bytes(raw, random):
    for _ in range(random.randint(1, 3)):
        start, other = random.randint(0, len(raw)), random.randint(0, len(raw))
        size = random.choice(_SIZES).to_bytes(8, "little")
        new = random.choice([random.randbytes(1), size[:4], size, raw[other : other + 16]])
        raw = raw[:start] + new + raw[start + random.choice([len(new)] * 4 + [0, len(raw)]) :]
    return raw


def change_layout(raw, random):
    serialized, data = seeds.split(raw)
    try:
        layout = Layout.FromString(serialized)
    except DecodeError:
        return raw
    node, how = random.choice(_nodes(layout)), random.randrange(5)
    if how == 0:
        node.CopyFrom(random.choice(_DONORS))
    elif how == 1:
        shape = random.choices(_SIZES, k=random.randrange(3))
        kind = random.choice([Layout.ARRAY, Layout.SCALAR, Layout.FILLED])
        node.CopyFrom(Layout(kind=kind, dtype=random.choice(_DTYPES), shape=shape))
    elif how == 2:
        node.kind, node.name = Layout.RECORD, random.choice(sorted(BUILDERS))
    elif how == 3:
        node.keys[:] = random.choice(_DONORS).keys
    else:
        node.CopyFrom(Layout(kind=random.choice([Layout.LIST, Layout.TUPLE]), items=[node] * random.randrange(3)))
    return seeds.joined(layout.SerializeToString(), data)
