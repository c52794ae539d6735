"""A request as a client's dispatcher sends it."""

from simd_client.wire.columns import OP_SHIFT, REQUEST, pack_blocks


def pack_request(number, flags, timeout, blocks):
    return REQUEST.pack(number, timeout, flags | blocks[-1].code << OP_SHIFT) + pack_blocks(blocks)
