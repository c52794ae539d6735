import pytest
from prometheus_client.parser import text_string_to_metric_families

import simd_client
from simd.serving.rest import metrics, models

CONFIG = {
    "resources": {"memory": "2GB", "max_instances": 4},
    "envs": {
        "slow": {"id": "probes:Counter-v0", "kwargs": {"step_seconds": 0.011, "length": 2}},
        "fragile": {"id": "exhibits:Talker-v0"},
        "bounded": {"id": "probes:Counter-v0", "memory": "300MB", "memory_limit": "1GB"},
    },
}


def lookup(families):
    samples = {(s.name, frozenset(s.labels.items())): s.value for family in families for s in family.samples}
    return lambda name, /, **labels: samples.get((name, frozenset(labels.items())))


def scrape(daemon):
    response = daemon.http("GET", "/metrics")
    assert response.headers["Content-Type"].startswith("text/plain")
    return lookup(text_string_to_metric_families(response.text))


def test_instances_and_their_memory_are_reported_while_they_live(daemon):
    instance = daemon.admin.spawn("bounded", 2)[0]
    labels, value = {"id": instance["id"], "env": "bounded"}, scrape(daemon)
    assert (value("simd_instances", state="ready"), value("simd_instances", state="attached")) == (2, 0)
    assert (value("simd_ram_budget_bytes"), value("simd_ram_reserved_bytes")) == (2e9, 600e6)
    assert 0 < value("simd_instance_ram_bytes", **labels) < value("simd_ram_used_bytes")
    assert value("simd_instance_memory_limit_bytes", **labels) == 1e9
    assert (value("simd_instance_vram_bytes", **labels) is None) == (instance["vram_bytes"] is None)
    assert value("process_resident_memory_bytes") > 0
    daemon.admin.kill(instance["id"])
    assert scrape(daemon)("simd_instance_ram_bytes", **labels) is None


def test_steps_and_their_latency_add_up_across_instances_that_have_ended(daemon):
    for total in (4, 8):
        with daemon.make("slow") as env:
            for _ in range(2):
                env.reset()
                env.step(0)
                env.step(0)
            assert scrape(daemon)("simd_steps_total", env="slow") == total
    value = scrape(daemon)
    assert [value(f"simd_{name}_total", env="slow") for name in ("steps", "resets", "episodes")] == [8, 4, 4]
    assert [value("simd_step_seconds_bucket", env="slow", le=le) for le in ("0.01", "10.0", "+Inf")] == [0, 8, 8]
    assert value("simd_step_seconds_count", env="slow") == 8
    assert 8 * 0.011 <= value("simd_step_seconds_sum", env="slow") < 80


def test_restarts_are_counted_by_reason(daemon):
    with daemon.make("fragile") as env:
        with pytest.raises(simd_client.SimulatorCrashed):
            env.crash()
        env.reset()
        daemon.admin.restart(env.instance_id)
        daemon.admin.restart(env.instance_id)
    value = scrape(daemon)
    assert [value("simd_restarts_total", env="fragile", reason=why) for why in ("crashed", "restarted")] == [1, 2]


def test_refusals_are_counted_and_a_mistyped_name_gets_no_series(daemon):
    reasons = ("no_capacity", "spawn_failed", "unauthorized")
    assert [scrape(daemon)("simd_refusals_total", reason=reason) for reason in reasons] == [0, 0, 0]
    daemon.http("POST", "/v1/instances", json={"env": "slow", "count": 5})
    daemon.http("POST", "/v1/instances", json={"env": "Mistyped-v0"})
    daemon.http("GET", "/metrics", headers={})
    assert [scrape(daemon)("simd_refusals_total", reason=reason) for reason in reasons] == [1, 1, 1]
    assert "Mistyped" not in daemon.http("GET", "/metrics").text


def test_each_card_has_series_for_what_is_known_of_it(daemon):
    card = {"index": 1, "name": "Stand-in", "uuid": "GPU-1", "reserved_bytes": 5, "instances": 1}
    figures = {"total_bytes": 24, "free_bytes": None, "budget_bytes": 20, "room_bytes": 15}
    value = lookup(metrics.host_metrics(models.Status(**{**daemon.admin.status(), "gpus": [{**card, **figures}]})))
    for field, figure in figures.items():
        assert value(f"simd_vram_{field}", gpu="1", uuid="GPU-1", name="Stand-in") == figure
