import collections
import contextlib
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from simd_client.wire.columns import action_blocks
from simd_client.wire.decoding import Malformed, decode
from simd_client.wire.encoding import encode
from simd_client.wire.limits import MAX_DEPTH
from simd_client.wire.records import BUILDERS, Placeholder
from simd_client.wire.reply_writer import compile_packer
from simd_client.wire.simd_pb2 import Layout
from tests.support.equality import assert_same

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300, suppress_health_check=["too_slow"])

shapes = npst.array_shapes(min_dims=0, min_side=0, max_side=3)
dtypes = npst.scalar_dtypes() | npst.byte_string_dtypes() | npst.unicode_string_dtypes()
arrays = npst.arrays(dtypes, shapes)
keys = st.text() | st.integers() | st.booleans() | st.none() | st.tuples(st.integers())
leaves = st.one_of(
    keys,
    st.floats(),
    st.binary(),
    st.complex_numbers(allow_nan=False),
    st.frozensets(st.integers()),
    arrays,
    arrays.map(lambda array: array.T[::-1] if array.ndim else array),
    npst.arrays(dtypes, ()).map(lambda array: array[()]),
    npst.arrays(npst.array_dtypes(npst.integer_dtypes()), shapes),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.lists(inner, max_size=4).map(collections.deque),
        st.dictionaries(st.text(), inner, max_size=4),
        st.dictionaries(keys, inner, max_size=4, dict_class=collections.OrderedDict),
        st.dictionaries(keys, inner, max_size=4),
    ),
    max_leaves=12,
)


@seeded
@given(values)
def test_a_value_comes_back_bit_for_bit(value):
    assert_same(decode(*encode(value)), value)


@pytest.mark.parametrize("array", [np.arange(20_000.0).reshape(100, 200)[::-1, ::2], np.array(1.0), np.empty((0, 3))])
def test_arrays_come_back_fresh_writable_and_contiguous(array):
    back = decode(*encode(array))
    assert_same(back, array)
    assert back.flags.writeable and back.flags.c_contiguous and back.flags.owndata


def test_an_object_array_of_infos_comes_back():
    infos = np.array([{"a": 1}, {"b": [np.ones(2)]}], dtype=object)
    assert_same(decode(*encode(infos)), infos)


def test_a_generator_comes_back_in_the_middle_of_its_stream():
    generator = np.random.default_rng(1)
    generator.random()
    assert decode(*encode(generator)).random() == generator.random()


@seeded
@given(npst.arrays(npst.floating_dtypes() | npst.integer_dtypes() | npst.boolean_dtypes(), npst.array_shapes()))
def test_a_batch_is_encoded_as_its_rows_would_be(batch):
    blocks = action_blocks(2, tuple(range(len(batch))), batch)
    assert [(block.layout, block.data_of(row)) for block in blocks for row in block.rows] == list(map(encode, batch))
    assert_same([value for block in blocks for value in block.values()], list(batch))


flat = st.one_of(st.floats(), st.integers(), st.booleans(), arrays, npst.arrays(dtypes, ()).map(lambda a: a[()]))
flat_dicts = st.dictionaries(st.sampled_from(["a", "b", "'\n"]), flat)
results = st.tuples(flat | flat_dicts | st.lists(flat, max_size=2), st.floats() | st.integers(), flat_dicts)


@seeded
@given(results, results)
def test_a_compiled_packer_gives_the_encoders_bytes_or_declines_another_layout(example, other):
    layout = encode(example)[0]
    packer = compile_packer(layout)
    for result in (example, other, (example[0], other[1], example[2])) if packer else ():
        expected = encode(result)[1] if encode(result)[0] == layout else None
        assert packer(result) == expected or (packer(result) is None and "nan" in repr(result))


def test_what_cannot_travel_is_refused_or_becomes_a_placeholder():
    value = {"lock": threading.Lock(), "fine": 1}
    with pytest.raises(TypeError, match="lock cannot be sent"):
        encode(value)
    assert decode(*encode(value, lenient=True)) == {"lock": Placeholder("_thread.lock"), "fine": 1}


def test_a_value_that_holds_itself_is_refused_or_cut():
    value = {"fine": 1}
    value["a"] = value["b"] = value
    with pytest.raises(ValueError, match=f"{MAX_DEPTH} levels"):
        encode(value)
    assert decode(*encode(value, lenient=True)) == {"fine": 1, "a": Placeholder("dict"), "b": Placeholder("dict")}


def test_the_deepest_value_allowed_comes_back():
    value = 1
    for _ in range(MAX_DEPTH - 1):
        value = [value]
    assert decode(*encode(value)) == value


def decodes_or_is_malformed(layout, data):
    tracemalloc.start()
    try:
        with contextlib.suppress(Malformed):
            decode(layout, data)
        assert tracemalloc.get_traced_memory()[1] < 20 * 10**6
    finally:
        tracemalloc.stop()


@seeded
@given(values, st.data())
def test_a_damaged_value_never_crashes_the_decoder(value, draws):
    layout, data = map(bytearray, encode(value))
    for part in (layout, data):
        for _ in range(draws.draw(st.integers(0, 3)) if part else 0):
            part[draws.draw(st.integers(0, len(part) - 1))] = draws.draw(st.integers(0, 255))
    decodes_or_is_malformed(bytes(layout), bytes(data))


sizes = st.sampled_from([0, 1, 2, 8, 2**31, 2**40, 2**64 - 1])
layouts = st.recursive(
    st.builds(
        Layout,
        kind=st.integers(0, 15),
        dtype=st.sampled_from(["<f8", "|u1", "|O", "O8", "<U0", "<U1", "|V8", "<f3", "f8,f8", "<U999999999", ""]),
        shape=st.lists(sizes, max_size=3),
        size=sizes,
    ),
    lambda inner: st.builds(
        Layout,
        kind=st.sampled_from([Layout.LIST, Layout.DICT, Layout.RECORD]),
        name=st.sampled_from(sorted(BUILDERS)),
        items=st.lists(inner, max_size=3),
    ),
)


@seeded
@given(layouts, st.sampled_from([0, 1, 8, 16]).map(lambda size: b"\x7f" * size))
def test_an_invented_layout_never_crashes_the_decoder_or_makes_it_allocate(layout, data):
    decodes_or_is_malformed(layout.SerializeToString(), data)


@pytest.mark.parametrize("name", sorted(BUILDERS))
@pytest.mark.parametrize("bait", [2**33, range(2**33), [range(2**33)], (2**33,)])
def test_no_record_expands_a_small_message(name, bait):
    for count in (1, 2, 3):
        items, data = encode((bait,) * count)
        record = Layout(kind=Layout.RECORD, name=name, items=Layout.FromString(items).items)
        decodes_or_is_malformed(record.SerializeToString(), data)
