import contextlib
import copy
import pickle
import socket
import subprocess
import sys
import traceback

import grpc
import pytest

import simd_client
from simd_client.daemons import tokens
from simd_client.daemons.host import Host
from simd_client.wire import control, link
from simd_client.wire import simd_pb2 as pb
from tests.support.daemon import Daemon

COUNTER = "probes:Counter-v0"
TOKEN = "the-token-that-must-not-show"
WRONG = ["", "wrong", TOKEN[:-1], TOKEN + "x", TOKEN.upper()]


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("d"), token=TOKEN, args=["--verbose"]) as daemon:
        yield daemon


def test_every_route_but_health_needs_the_token(daemon):
    (instance,) = daemon.admin.spawn(COUNTER)
    paths = daemon.http("GET", "/openapi.json").json()["paths"]
    routes = [(method, path.format(id=instance["id"])) for path in paths for method in paths[path]]
    assert len(routes) >= 14
    for method, path in [*routes, ("head", "/metrics"), ("get", "/unknown"), ("post", "/healthz")]:
        response = daemon.http(method, path, headers={}, json={"env": COUNTER})
        assert response.status_code == (200 if (method, path) == ("get", "/healthz") else 401), path
    assert [(one["id"], one["generation"]) for one in daemon.admin.instances()] == [(instance["id"], 1)]


@pytest.mark.parametrize(
    "header", [*(f"Bearer {one}".strip() for one in WRONG), TOKEN, f"Basic {TOKEN}", b"Bearer \xff"]
)
def test_rest_takes_nothing_but_the_token_as_a_bearer(daemon, header):
    response = daemon.http("GET", f"/v1/status?token={TOKEN}", headers={"Authorization": header})
    assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert "simd token" in response.json()["detail"]


@pytest.mark.parametrize("token", [None, *WRONG, TOKEN])
def test_a_stream_needs_the_token(daemon, token):
    (instance,) = daemon.admin.spawn(COUNTER)
    calls = pb.Calls(calls=[pb.Call(instance=instance["id"], op=pb.RESET)]).SerializeToString()
    metadata = [] if token is None else [("authorization", f"Bearer {token}")]
    with grpc.insecure_channel(instance["endpoint"], [("grpc.enable_http_proxy", 0)]) as channel:
        replies = channel.stream_stream("/simd.v1.Gateway/Drive")(iter([calls]), metadata=metadata, timeout=60)
        with contextlib.suppress(grpc.RpcError):
            assert pb.Replies.FromString(b"".join(replies)).replies[0].HasField("result")
        assert replies.code() == (grpc.StatusCode.OK if token == TOKEN else grpc.StatusCode.UNAUTHENTICATED)


@pytest.mark.parametrize(
    "greeting", [{}, *({"token": token, "owner": "", "link": link.VERSION} for token in [*WRONG, None, [TOKEN], TOKEN])]
)
def test_the_unix_socket_hands_out_descriptors_only_for_the_token(daemon, greeting):
    (instance,) = daemon.admin.spawn(COUNTER)
    fds = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.settimeout(60)
        with control.short_path(daemon.admin.status()["daemon"]["socket"]) as path:
            sock.connect(path)
        with contextlib.suppress(ConnectionError):
            for message in filter(None, (greeting, {"op": "attach", "instance": instance["id"]})):
                control.send(sock, message)
            fds = control.receive(sock)[1]
    control.close_all(fds)
    assert bool(fds) == (greeting.get("token") == TOKEN)


@pytest.mark.parametrize("token", [TOKEN + "x", TOKEN + "\nx", TOKEN + "é", "simd-sealed:" + TOKEN])
def test_a_wrong_token_gets_an_error_that_does_not_repeat_it(daemon, token):
    with pytest.raises(simd_client.Unauthorized, match="simd token") as caught:
        daemon.make(COUNTER, token=token)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


def test_the_token_is_in_no_worker_environment_command_line_log_or_answer(daemon, transport):
    with daemon.make(COUNTER, transport=transport) as env:
        shown = [env.environ(), daemon.log(), daemon.admin.logs(env.instance_id)]
        for process in daemon.processes():
            shown += [process.environ(), process.cmdline()]
        paths = ["/healthz?challenge=x", "/metrics", "/v1/status", f"/v1/instances/{env.instance_id}/description"]
        shown += [daemon.http("GET", path).text for path in paths]
    assert TOKEN not in str(shown)
    assert not (daemon.state_dir / "token").exists()


def test_pickles_and_specs_hold_no_token_but_work_in_this_program(daemon):
    with daemon.make(COUNTER) as env, contextlib.closing(daemon.make_vec(COUNTER, 1)) as envs:
        env.reset()
        for thing in (env, env.spec, envs.spec, daemon.admin):
            assert TOKEN.encode() not in pickle.dumps(thing) + repr(thing).encode()
        assert TOKEN not in env.spec.to_json()
        for twin in (pickle.loads(pickle.dumps(env)), copy.deepcopy(env), env.spec.make()):
            with twin:
                assert twin.reset()[0][0] == 0
    assert pickle.loads(pickle.dumps(daemon.admin)).instances() == []


def test_a_pickle_is_no_use_to_another_program_that_lacks_the_token(daemon, tmp_path):
    with daemon.make(COUNTER) as env:
        (tmp_path / "saved").write_bytes(pickle.dumps((env, daemon.admin)))
    code = f"""
import pickle, simd_client
env, admin = pickle.load(open("{tmp_path}/saved", "rb"))
for use in (env.reset, admin.status):
    try:
        print(bool(use()))
    except simd_client.Unauthorized:
        print("refused")
"""
    assert daemon.python(code, SIMD_TOKEN="").split() == ["refused", "refused"]
    assert daemon.python(code).split() == ["True", "True"]


def test_a_seal_says_nothing_of_its_token():
    assert tokens.unseal(tokens.seal(TOKEN)) == TOKEN
    assert len(tokens.seal("x")) == len(tokens.seal(TOKEN))
    assert tokens.unseal(tokens.seal(TOKEN)[:-1]) is None


TRAINER = """
import multiprocessing, pickle, sys
import simd_client

def count(admin):
    return len((pickle.loads(admin) if isinstance(admin, bytes) else admin).instances())

if __name__ == "__main__":
    method, address, token = sys.argv[1:]
    context = multiprocessing.get_context(method)
    with context.Pool(1) as earlier:
        admin = simd_client.Admin(address, token)
        with context.Pool(1) as later:
            print(earlier.apply(count, [admin]), later.apply(count, [pickle.dumps(admin)]))
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_token_given_by_keyword_reaches_children_started_before_and_after(daemon, tmp_path, method):
    (tmp_path / "train.py").write_text(TRAINER)
    command = [sys.executable, tmp_path / "train.py", method, daemon.address, TOKEN]
    assert subprocess.check_output(command, text=True, timeout=90) == "0 0\n"


def test_a_host_and_a_spec_that_the_first_release_saved_take_the_token_from_the_environment(daemon, monkeypatch):
    sealed = f"simd-sealed:{'0' * 32}:{'1' * 56}:{'2' * 64}"
    host = Host.__new__(Host)
    vars(host).update(vars(Host(daemon.address)), _given_token=sealed, token=sealed)
    monkeypatch.setenv("SIMD_TOKEN", TOKEN)
    assert pickle.loads(pickle.dumps(host)).request("GET", "/v1/instances") == {"instances": []}
    assert simd_client.Admin(daemon.address, sealed).instances() == []


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("CartPole-v1", {"api_key": "hunter-two", "pin": 90210777, "nested": ({"key": b"hunter-bytes"},)}),
        ("HalfCheetah-v5", {"xml_file": "/hunter-two/model.xml"}),
    ],
)
def test_a_failed_start_tells_its_kwargs_to_its_client_alone(daemon, env, kwargs):
    with pytest.raises(simd_client.SpawnFailed, match="hunter-two"):
        daemon.make(env, **kwargs)
    logs = [daemon.admin.logs(one["id"]) for one in daemon.admin.instances(all=True)]
    kept = str([daemon.admin.events(), daemon.log(), (daemon.state_dir / "events.jsonl").read_text(), logs])
    assert next(iter(kwargs)) in kept and "hunter" not in kept and "90210777" not in kept
