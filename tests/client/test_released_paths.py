"""Programs and stored pickles hold the import paths of releases."""

import importlib
import pickle

import pytest

from simd_client import _moved
from simd_client.making.recipe import Recipe


@pytest.mark.parametrize(("released", "present"), _moved._NOW_AT.items())
def test_a_released_path_leads_to_the_module_itself(released, present):
    assert importlib.import_module(released) is importlib.import_module(present)


def test_a_pickle_finds_the_recipe_under_its_released_name():
    assert pickle.loads(b"csimd_client.recipe\nRecipe\n.") is Recipe
