"""Who may unpickle, and who may see a callable and its variables."""

import contextlib
import fractions
import gc
import os
import types

import gymnasium as gym
import pytest

from simd_client import SimulatorCrashed, SpawnFailed
from simd_client.daemons import challenge
from simd_client.wire import objects
from simd_client.wire.decoding import Malformed, decode
from simd_client.wire.encoding import encode, to_base64
from tests.client.callables.unimportable import CONFIG as CONFIG
from tests.client.callables.unimportable import Trap, own
from tests.support.proxy import Proxy

PICKLED = fractions.Fraction(1, 3)  # It crosses in no other way.
SECRET = "hunter2-of-the-trainer"

pytestmark = pytest.mark.own_daemon


def test_a_restricted_daemon_takes_no_code(reconfigure):
    daemon = reconfigure({**CONFIG, "restrict": True})
    for env, keywords in ((own.Arm, {}), ("swing", {"wrappers": [gym.Wrapper]})):
        with pytest.raises(SpawnFailed, match="restrict = true"):
            daemon.make(env, **keywords)
    with pytest.raises(SpawnFailed, match="no g in allowed_kwargs"):
        daemon.make_vec("swing", 2, kwargs=[{}, {"g": 2.0}])
    for again in ({"each": [{"kwargs": {"g": 2.0}}]}, {"packed_kwargs": {"g": to_base64(2.0)}}):
        assert daemon.http("POST", "/v1/instances", json={"env": "swing", **again}).status_code == 403


def test_nothing_of_a_callable_shows_to_operators(daemon, monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    with pytest.raises(ValueError, match=SECRET):
        daemon.make(lambda: int("hunter2-of-the-trainer"))

    class Leaky(own.Arm):
        def close(self):
            raise PermissionError(os.environ["API_KEY"])

        def step(self, action):
            raise KeyboardInterrupt(os.environ["API_KEY"])

    with pytest.raises(PermissionError, match=SECRET):
        daemon.make(Leaky).close()
    with daemon.make(Leaky) as env, pytest.raises(SimulatorCrashed, match="KeyboardInterrupt"):
        env.step(0)
    with daemon.make(lambda key: own.Arm(), key=SECRET) as env:
        env.reset()
        paths = ["/v1/instances?all=true", "/v1/events", "/v1/status", "/metrics"]
        for instance in daemon.admin.instances(all=True):
            paths += [f"/v1/instances/{instance['id']}{tail}" for tail in ("", "/logs", "/description")]
        shown = [daemon.http("GET", path).text for path in paths]
        assert daemon.http("GET", f"/v1/instances/{env.instance_id}/description").status_code == 409
    stored = [path.read_text(errors="replace") for path in daemon.folder.rglob("*.json*") if path.is_file()]
    assert not [text for text in [*shown, *stored, daemon.log()] if SECRET in text or "<lambda>" in text]


def test_only_the_worker_unpickles_a_callable(daemon, transport, tmp_path):
    with daemon.make(lambda trap: own.Arm(), trap=Trap(tmp_path), transport=transport) as env:
        env.reset(options={"trap": Trap(tmp_path)})
        assert os.listdir(tmp_path) == [str(daemon.admin.instance(env.instance_id)["pid"])]


def pickles_regardless(folder):
    """Makes its worker send a pickle, whatever the client asked for."""
    reduced = Trap(folder).__reduce__()

    class Insistent(gym.Wrapper):
        def reset(self, **arguments):
            for writer in filter(lambda one: type(one).__name__ == "ReplyWriter", gc.get_objects()):
                writer._permission = objects.Permission(dump=True)
            return self.env.reset()[0], {"trap": type("Trap", (), {"__reduce__": lambda _: reduced})()}

    return Insistent


def test_a_client_never_unpickles_for_a_named_env(daemon, tmp_path):
    with (
        daemon.make(own.Arm) as whole,
        daemon.make("swing", wrappers=[pickles_regardless(tmp_path)], trust_daemon=True) as env,
    ):
        whole.reset()
        with pytest.raises(Malformed, match="only an env that was given as a callable"):
            env.reset()
    assert os.listdir(tmp_path) == []


@pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")
def test_another_users_daemon_gets_only_named_variables_and_is_not_unpickled_from(daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(challenge, "os", types.SimpleNamespace(geteuid=lambda: os.geteuid() + 1))
    monkeypatch.setenv("API_KEY", SECRET)
    monkeypatch.setenv("NAMED", "yes")
    with daemon.make(own.Arm, send_variables=["NAMED"]) as env:
        assert env.see(lambda: [os.environ.get(name) for name in ("API_KEY", "NAMED")]) == [None, "yes"]
        assert env.see(lambda: PICKLED) != PICKLED
    env = daemon.make(lambda: gym.make("CartPole-v1"), wrappers=[pickles_regardless(tmp_path)])
    with env, pytest.raises(Malformed, match="trusted daemon"):
        env.reset()
    assert os.listdir(tmp_path) == []
    with daemon.make(own.Arm, trust_daemon=True) as env:
        assert env.see(lambda: (PICKLED, os.environ.get("API_KEY"))) == (PICKLED, None)


@pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")
def test_a_server_that_relays_to_the_users_own_daemon_is_not_that_daemon(daemon, monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    rest, gateway = Proxy(daemon.port), Proxy(daemon.grpc_port)
    with contextlib.closing(rest), contextlib.closing(gateway):
        for keywords, expected in [
            ({}, (True, SECRET)),
            ({"grpc_address": f"127.0.0.1:{daemon.grpc_port}"}, (True, SECRET)),
            ({"grpc_address": gateway.address}, (False, SECRET)),
            ({"address": rest.address}, (False, None)),
        ]:
            with daemon.make(own.Arm, **keywords) as env:
                found, key = env.see(lambda: (PICKLED, os.environ.get("API_KEY")))
                assert (isinstance(found, fractions.Fraction), key) == expected


def test_a_pickle_is_refused_by_default(tmp_path):
    encoded = encode(Trap(tmp_path), permission=objects.Permission(dump=True))
    with pytest.raises(Malformed):
        decode(*encoded)
    assert os.listdir(tmp_path) == []
