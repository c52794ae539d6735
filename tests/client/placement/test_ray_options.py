"""What is asked of Ray, and what its daemons are told. No cluster is needed."""

import pytest

import simd_client
from simd_client.making.recipe import Recipe

GB = 10**9


def test_a_bundle_has_the_larger_of_the_declared_and_the_asked_memory():
    bundle_for = pytest.importorskip("simd_client.placement.ray.placer").bundle_for
    config = {"defaults": {"memory": "2GB"}, "envs": {"big": {"memory": "3GB"}}}
    assert bundle_for("any", {}, {}, 0) == {"CPU": 1, "memory": GB}
    assert bundle_for("any", config, {"CPU": 0, "GPU": 0.1}, 0) == {"GPU": 0.1, "memory": 2 * GB}
    assert [bundle_for("big", config, {}, asked)["memory"] for asked in (GB, 4 * GB)] == [3 * GB, 4 * GB]


def test_a_daemons_vram_budget_is_its_share_of_its_card(monkeypatch):
    node = pytest.importorskip("simd_client.placement.ray.node")
    monkeypatch.setattr(node, "_card_bytes", lambda gpu: 24 * GB)
    config = {"resources": {"memory": "1TB", "max_starting": 2}}
    shared = node.budgeted(node.DaemonSettings(config, "", "", 2 * GB, "1", 0.25))
    assert shared["resources"] == {"memory": 2 * GB, "max_starting": 2, "gpus": ["1"], "vram": 6 * GB}
    without = node.budgeted(node.DaemonSettings(config, "", "", 2 * GB, None, 0))
    assert (without["resources"]["gpus"], without["defaults"]) == ([], {"gpu": "none"})


def test_a_config_file_may_have_a_bom_and_its_errors_name_it(tmp_path):
    read_config = pytest.importorskip("simd_client.placement.ray.placer").read_config
    path = tmp_path / "simd.toml"
    with pytest.raises(simd_client.SpawnFailed, match=f"cannot read ray_config {path}"):
        read_config(str(path))
    path.write_bytes(b"\xef\xbb\xbfrestrict = true\r\n")
    assert read_config(str(path)) == ({"restrict": True}, str(tmp_path))
    path.write_text("memory = 2GB")
    with pytest.raises(simd_client.SpawnFailed, match=f"{path}: .*line 1"):
        read_config(str(path))


def test_rays_keywords_reach_a_spec_and_never_the_env():
    keywords = {"address": "ray", "ray_strategy": "SPREAD", "config": 1, "kwargs": {"ray_config": 2}}
    recipe = Recipe.from_keywords("x", keywords)
    assert recipe.kwargs == {"config": 1, "ray_config": 2}
    assert Recipe.from_keywords("x", recipe.keywords()) == recipe


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ray_strategy": "pack"}, "must be one of PACK"),
        ({"ray_resources": {"num_gpus": 1}}, "write 'GPU'"),
        ({"ray_resources": {"GPU": 2}}, "at most 1"),
        ({"ray_resources": {"CPU": -1}}, "amounts by name"),
        ({"ray_resources": {"memory": GB}}, "pass memory="),
        ({"ray_config": 3}, "path, or the same content"),
        ({"ray_config": {"envs": []}}, "envs must be a table"),
        ({}, r"call ray.init\(\) first"),
    ],
)
def test_bad_requests_are_refused_before_ray_is_asked(keywords, message):
    pytest.importorskip("ray")
    with pytest.raises((ValueError, TypeError, simd_client.SimdError), match=message):
        simd_client.make("x", address="ray", **keywords)
