import contextlib

import pytest

import simd_client

CONFIG = {
    "restrict": True,
    "envs": {
        "counter": {
            "id": "probes:Counter-v0",
            "kwargs": {"length": 7},
            "allowed_kwargs": ["length"],
            "allowed_attributes": ["gain", "length", "action_space.n"],
            "allowed_methods": ["echo"],
            "step_timeout": 20,
        },
        "closed": {"id": "probes:Counter-v0"},
    },
}


@pytest.mark.parametrize("name", ["CartPole-v1", "probes:Counter-v0", "exhibits:Talker-v0", "counter ", "countre"])
def test_only_envs_in_the_config_spawn_and_no_process_starts_for_others(daemon, name):
    before = daemon.admin.instances(all=True)
    with pytest.raises(simd_client.SpawnFailed, match=r"restricted.*counter"):
        daemon.make(name)
    assert daemon.admin.instances(all=True) == before


def test_only_they_are_offered(daemon):
    offered = daemon.http("GET", "/v1/envs").json()
    assert ([env["name"] for env in offered["envs"]], offered["gymnasium"]) == (["counter", "closed"], {})


@pytest.mark.parametrize("kwargs", [{"step_seconds": 0}, {"step_seconds": (1,)}, {"render_mode": "rgb_array"}])
def test_unlisted_kwargs_are_refused_whether_json_or_packed(daemon, kwargs):
    with pytest.raises(simd_client.SpawnFailed, match=f"{next(iter(kwargs))} in allowed_kwargs"):
        daemon.make("counter", **kwargs)


def test_what_is_listed_works(daemon, transport):
    with daemon.make("counter", length=2, transport=transport) as env:
        env.gain = 3.0
        env.reset()
        assert (env.step(1)[1], env.length, env.echo(1), getattr(env, "action_space.n")) == (3.0, 2, ((1,), {}), 2)


def test_nothing_else_can_be_read_written_or_called(daemon, transport):
    with contextlib.closing(daemon.make_vec("counter", 1, transport=transport)) as envs:
        envs.reset()
        attempts = [
            lambda: envs.get_attr("steps"),
            lambda: envs.get_attr("gain.real"),
            lambda: envs.get_attr("unwrapped.gain"),
            lambda: envs.get_attr("echo.__globals__"),
            lambda: envs.set_attr("steps", [100]),
            lambda: envs.set_attr("echo", [None]),
            lambda: envs.call("environ"),
            lambda: envs.call("gain.hex"),
            lambda: envs.call("get_wrapper_attr", "steps"),
            lambda: envs.call("set_wrapper_attr", "steps", 100),
            lambda: envs.call("set_wrapper_attr", "steps", 100, force=False),
        ]
        for attempt in attempts:
            with pytest.raises(AttributeError, match=r"restricted|dunder"):
                attempt()
        assert envs.step([1])[0][0][0] == 1


def test_an_env_that_allows_nothing_can_still_be_attached_and_stepped(daemon):
    (instance,) = daemon.admin.spawn("closed")
    with simd_client.attach(instance["id"], **daemon.keywords) as env:
        env.reset(seed=0)
        assert env.step(1)[1] == 1.0
        assert not hasattr(env, "gain")


def test_a_client_cannot_loosen_a_limit(daemon):
    with pytest.warns(simd_client.SimdWarning, match="step_timeout"):
        daemon.make("counter", step_timeout=1000).close()


def test_a_restricted_env_is_replayed_with_what_it_carries(daemon):
    with daemon.make("closed", on_crash="replay") as env:
        env.reset(), env.reset()
        daemon.signal_worker(env.instance_id)
        with pytest.warns(simd_client.SimdWarning, match="exactly"):
            env.step(0)
    assert (daemon.state_dir / "seal").stat().st_mode & 0o777 == 0o600
