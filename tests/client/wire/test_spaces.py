import numpy as np
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode
from tests.client.wire.test_values import seeded
from tests.support.equality import assert_same

small = st.integers(1, 4)
boxes = st.one_of(
    st.builds(
        spaces.Box,
        st.sampled_from([-np.inf, -1.0]),
        st.sampled_from([np.inf, 2.0]),
        st.sampled_from([(), (2,), (9, 9)]),
        st.sampled_from([np.float16, np.float32, np.float64]),
    ),
    st.builds(spaces.Box, st.just(0), st.just(np.arange(1, 71)), dtype=st.sampled_from([np.uint8, np.int64])),
)
discretes = st.builds(spaces.Discrete, small, start=st.integers(-3, 3), dtype=st.sampled_from([np.int64, np.int32]))
plain = st.one_of(
    boxes,
    discretes,
    st.builds(spaces.MultiDiscrete, st.just([[2, 3]]), st.sampled_from([np.int64, np.int8]), start=st.just([[-1, 0]])),
    st.builds(spaces.MultiBinary, small | st.tuples(small, small)),
    st.builds(spaces.Text, st.integers(2, 5), min_length=st.integers(0, 2), charset=st.sampled_from(["ba", "é1z"])),
    st.builds(spaces.Graph, boxes | discretes, st.none() | discretes),
    st.builds(spaces.Sequence, boxes, stack=st.booleans()),
)
all_spaces = st.recursive(
    plain,
    lambda inner: st.one_of(
        st.lists(st.tuples(st.text(max_size=2), inner), min_size=1, max_size=3).map(spaces.Dict),
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
        st.lists(inner, min_size=1, max_size=3).map(spaces.OneOf),
        inner.map(spaces.Sequence),
    ),
    max_leaves=5,
)


@seeded
@given(all_spaces)
def test_a_space_comes_back_equal_and_samples_alike(space):
    back = decode(*encode(space))
    assert back == space and repr(back) == repr(space)
    back.seed(1)
    space.seed(1)
    sample = space.sample()
    assert_same(back.sample(), sample)
    assert_same(decode(*encode(sample)), sample)


def test_a_cameras_space_is_small_on_the_wire():
    assert len(encode(spaces.Box(0, 255, (1080, 1920, 3), np.uint8))[1]) == 2
