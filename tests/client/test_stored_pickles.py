"""Programs and stored pickles hold the import paths of releases."""

import importlib
import pickle

import pytest

from simd_client import _moved
from simd_client.making.recipe import Member, Recipe


@pytest.mark.parametrize(("released", "present"), _moved._NOW_AT.items())
def test_a_released_path_leads_to_the_module_itself(released, present):
    assert importlib.import_module(released) is importlib.import_module(present)


def test_a_pickle_finds_the_recipe_under_its_released_name():
    assert pickle.loads(b"csimd_client.recipe\nRecipe\n.") is Recipe


def test_a_released_recipe_becomes_one_of_members():
    recipe = Recipe.__new__(Recipe)
    each = (Member("a", {"g": 1}, None), Member("b", {}, None))
    rest = {name: value for name, value in vars(Recipe("a, b", ("",))).items() if name != "members"}
    recipe.__setstate__({**rest, "kwargs": {"g": 2, "m": 3}, "factory": None, "each": each})
    assert [recipe.of(row).kwargs for row in range(2)] == [{"g": 1, "m": 3}, {"g": 2, "m": 3}]
    assert recipe.kwargs == {"m": 3}
