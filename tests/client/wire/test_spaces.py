import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from hypothesis import given
from hypothesis import strategies as st

from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode
from tests.client.wire.test_values import seeded
from tests.support.equality import assert_same

small = st.integers(1, 4)
seeds = st.none() | small | small.map(lambda seed: np.random.Generator(np.random.MT19937(seed)))
boxes = st.one_of(
    st.builds(
        spaces.Box,
        st.sampled_from([-np.inf, -1.0]),
        st.sampled_from([np.inf, 2.0]),
        st.sampled_from([(), (2,), (9, 9)]),
        st.sampled_from([np.float16, np.float32, np.float64]),
    ),
    st.builds(spaces.Box, st.just(0), st.just(np.arange(1, 71)), dtype=st.sampled_from([np.uint8, np.int64])),
    st.builds(
        spaces.Box, st.sampled_from([-np.inf, 0]), st.sampled_from([np.inf, 9]), st.just((3,)), st.just(np.int32)
    ),
    st.builds(spaces.Box, st.just(np.array([-np.inf, 0])), st.just(5), dtype=st.just(np.int64)),
    st.builds(spaces.Box, st.just(0), st.just(1), st.just((2,)), st.just(bool), seed=seeds),
)
discretes = st.builds(
    spaces.Discrete, small, start=st.integers(-3, 3), dtype=st.sampled_from([np.int64, np.int32]), seed=seeds
)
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
        st.builds(spaces.Dict, st.dictionaries(st.sampled_from("zam"), inner, min_size=1), sort_keys=st.booleans()),
        st.builds(spaces.Dict, z=inner, a=inner),
        st.builds(spaces.Tuple, inner.map(lambda one: [one, one]), seed=st.none() | small),
    ),
    max_leaves=5,
)


def uses_of(space, seed):
    """All that a program can see of it."""
    if seed is not None:
        space.seed(seed)
    samples, batch = [space.sample() for _ in range(3)], batch_space(space, 2)
    flat = space.is_np_flattenable and spaces.flatten(space, samples[0])
    traits = ("bounded_below", "bounded_above", "sort_keys", "shape", "dtype")
    bounds = [np.asarray(getattr(space, name, None)) for name in traits]
    return repr(space), samples, samples[0] in space, flat, bounds, repr(batch), batch.sample()


@seeded
@given(all_spaces, st.booleans())
def test_a_space_comes_back_as_it_was_whatever_is_done_with_it(space, seeded_before):
    space = copy.deepcopy(space)
    if seeded_before:
        space.seed(5)
        space.sample()
    back, seed = decode(*encode(space)), None if seeded_before else 1
    assert back == space
    uses = uses_of(space, seed)
    assert_same(uses_of(back, seed), uses)
    assert_same(decode(*encode(uses[1])), uses[1])


def test_a_space_that_was_seeded_by_its_constructor_goes_on_from_there():
    back = decode(*encode(spaces.Discrete(1000, seed=7)))
    assert [back.sample() for _ in range(3)] == [944, 625, 684]


def test_a_custom_space_names_its_class_and_the_way_out():
    class Bare(spaces.Space):
        def __init__(self):
            pass

    class Lopsided(spaces.Discrete):
        def sample(self):
            return 0

    back = pickle.loads(pickle.dumps(decode(*encode(Bare()))))
    assert back == decode(*encode(back)) and len(batch_space(back, 2)) == 2
    with pytest.raises(NotImplementedError, match=r"Bare is a class that only the worker has.*callable"):
        back.sample()
    plain = copy.deepcopy(decode(*encode(Lopsided(3))))
    assert plain == spaces.Discrete(3) and 2 in plain
    with pytest.raises(NotImplementedError, match="Lopsided is a class that only the worker has"):
        plain.sample()


def test_a_cameras_space_is_small_on_the_wire():
    assert len(encode(spaces.Box(0, 255, (1080, 1920, 3), np.uint8))[1]) == 2
