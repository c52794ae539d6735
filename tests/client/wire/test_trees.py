import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

from simd_client.batched import infos
from simd_client.wire import trees
from tests.support.equality import assert_same

SPACE = spaces.Dict(pair=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]), text=spaces.Text(4))


def test_a_batch_is_split_as_gymnasium_does_and_joined_again():
    batch = (space := batch_space(SPACE, 3)).sample()
    assert_same(trees.split(SPACE, batch), list(iterate(space, batch)))
    assert_same(trees.join(SPACE, [trees.take(SPACE, batch, span) for span in (slice(1), slice(1, 3))]), batch)
    assert_same(trees.stack(trees.split(SPACE, batch)), {**batch, "text": list(batch["text"])})
    with pytest.raises(ValueError, match="differ in length"):
        trees.split(SPACE, {**batch, "text": ("a",)})


def test_joined_last_observations_keep_their_form_and_mark_only_what_ended():
    space, ended = spaces.Dict(a=spaces.Box(0, 1, ())), [np.array([False, True]), np.array([False])]
    stacked = {"final_obs": {"a": np.ones(2)}, "final_info": {"won": np.ones(2, bool)}}
    mask = np.array([False, True, False])
    assert_same(
        infos.join(space, [stacked, {}], ended),
        {
            "final_obs": {"a": np.array([1.0, 1.0, 0.0])},
            "_final_obs": mask,
            "final_info": {"won": np.array([True, True, False]), "_won": mask},
            "_final_info": mask,
        },
    )
    listed = infos.join(space, [stacked, {"final_obs": trees.objects([{"a": 0.5}])}], ended)["final_obs"]
    assert listed.tolist() == [{"a": 1.0}, {"a": 1.0}, {"a": 0.5}]
