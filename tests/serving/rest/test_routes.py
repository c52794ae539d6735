import io

import pytest
from PIL import Image

from simd_client.wire import link
from simd_client.wire.decoding import from_base64
from tests.serving.rest import wire
from tests.support.daemon import wait_until_gone
from tests.support.waiting import wait_until

COUNTER = "probes:Counter-v0"
CONFIG = {
    "server": {"lease_timeout": 2},
    "resources": {"memory": "3GB", "max_instances": 20},
    "envs": {"counter": {"id": COUNTER, "memory": "100MB", "memory_limit": "1GB"}},
}


def spawn(daemon, env="counter", **fields):
    response = daemon.http("POST", "/v1/instances", json={"env": env, **fields})
    assert response.status_code == 201, response.text
    return response.json()["instances"]


def listed(daemon, query=""):
    return [instance["id"] for instance in daemon.http("GET", f"/v1/instances{query}").json()["instances"]]


def test_health_needs_no_token_and_tells_a_stranger_only_the_id(daemon):
    assert daemon.http("GET", "/healthz", headers={}).json() == {
        "link": link.VERSION,
        "status": "ok",
        "id": daemon.admin.status()["daemon"]["id"],
    }
    response = daemon.http("HEAD", "/healthz", headers={})
    assert (response.status_code, response.content) == (200, b"")


def test_spawn_answers_with_instances_that_are_ready_and_measured(daemon):
    instances = spawn(daemon, count=2, kwargs={"length": 3})
    assert listed(daemon) == [instance["id"] for instance in instances]
    for instance in instances:
        assert (instance["env"], instance["state"], instance["generation"]) == ("counter", "ready", 1)
        assert instance["endpoint"] == f"127.0.0.1:{daemon.grpc_port}"
        assert instance["ram_bytes"] > 10**6
        assert (instance["steps"], instance["last_exit"], instance["leased"]) == (0, None, False)
        assert instance["vram_bytes"] is not None or instance["vram_unknown_reason"]


def test_the_endpoint_names_the_host_as_the_client_did(daemon):
    (instance,) = spawn(daemon)
    headers = {"Authorization": f"Bearer {daemon.token}", "Host": "gpu-box.example:8000"}
    shown = daemon.http("GET", f"/v1/instances/{instance['id']}", headers=headers).json()
    assert shown["endpoint"] == f"gpu-box.example:{daemon.grpc_port}"


def test_status_accounts_for_the_instances(daemon):
    spawn(daemon, count=2)
    status = daemon.http("GET", "/v1/status").json()
    assert (status["instances"], status["instance_room"]) == ({"ready": 2}, 18)
    assert (status["memory"]["budget_bytes"], status["memory"]["reserved_bytes"]) == (3 * 10**9, 200 * 10**6)
    assert 0 < status["memory"]["used_bytes"] < 200 * 10**6
    assert (status["daemon"]["pid"], status["daemon"]["grpc_port"]) == (daemon.pid, daemon.grpc_port)


def test_envs_lists_the_config_and_the_gymnasium_ids(daemon):
    offered = daemon.http("GET", "/v1/envs").json()
    (env,) = offered["envs"]
    assert (env["name"], env["source"], env["memory_limit_bytes"]) == ("counter", COUNTER, 10**9)
    assert offered["gymnasium"]["CartPole-v1"]["max_episode_steps"] == 500


def test_a_killed_instance_leaves_the_list_but_can_still_be_looked_up(daemon):
    (instance,) = spawn(daemon)
    path, tree = f"/v1/instances/{instance['id']}", daemon.tree(instance["id"])
    killed = daemon.http("DELETE", path).json()
    assert (killed["state"], killed["pid"], killed["last_exit"]["reason"]) == ("stopped", None, "killed")
    wait_until_gone(tree, seconds=0)
    assert listed(daemon) == []
    assert instance["id"] in listed(daemon, "?all=true")
    assert daemon.http("GET", path).json() == daemon.http("DELETE", path).json() == killed
    for method, tail in (("POST", "/restart"), ("GET", "/frame"), ("GET", "/description")):
        assert daemon.http(method, path + tail).status_code == 409


def test_restart_keeps_the_id_and_replaces_the_process(daemon):
    (old,) = spawn(daemon)
    new = daemon.http("POST", f"/v1/instances/{old['id']}/restart").json()
    assert (new["id"], new["state"], new["generation"]) == (old["id"], "ready", 2)
    assert new["pid"] != old["pid"]
    assert new["last_exit"]["reason"] == "restarted"


def test_a_prefix_finds_one_instance_and_never_picks_among_several(daemon):
    ids = [instance["id"] for instance in spawn(daemon, count=17)]
    assert daemon.http("GET", f"/v1/instances/{ids[0][:7]}").json()["id"] == ids[0]
    initials = [one[0] for one in ids]
    response = daemon.http("DELETE", f"/v1/instances/{max(initials, key=initials.count)}")
    assert (response.status_code, response.json()["error"]) == (409, "conflict")
    assert listed(daemon) == ids


@pytest.mark.parametrize(
    "route", ["GET ", "DELETE ", "POST /restart", "GET /logs", "GET /frame", "GET /description", "GET /nothing"]
)
def test_an_unknown_id_is_not_found(daemon, route):
    method, tail = route.split(" ")
    response = daemon.http(method, f"/v1/instances/nobody{tail}")
    assert (response.status_code, response.json()["error"]) == (404, "not_found")


def test_history_comes_only_when_asked_for(daemon):
    (instance,) = spawn(daemon)
    assert instance["history"] is None

    def measured():
        (shown,) = daemon.http("GET", "/v1/instances?history=true").json()["instances"]
        return [point for point in shown["history"] if point["ram_bytes"] is not None]  # None before its process.

    assert wait_until(measured)[0]["ram_bytes"] > 0


def test_logs_can_be_followed_and_hold_no_terminal_controls(daemon):
    with daemon.make("exhibits:Talker-v0", greeting="\x1b[2Jone\x07") as env:
        path = f"/v1/instances/{env.instance_id}/logs"
        first = wait_until(lambda: (log := daemon.http("GET", path).json())["text"].endswith("\n") and log)
        assert first["text"] == "one\n"
        env.say("two")
        wait_until(lambda: daemon.http("GET", path, params={"offset": first["next_offset"]}).json()["text"] == "two\n")
        assert daemon.http("GET", path, params={"offset": 10**30}).json()["text"] == ""


def test_a_description_holds_the_spaces(daemon):
    (instance,) = spawn(daemon, kwargs={"length": 3})
    answer = daemon.http("GET", f"/v1/instances/{instance['id']}/description").json()
    assert answer["kwargs"] == {"length": 3}
    assert from_base64(answer["description"])["action_space"].n == 2


@pytest.mark.parametrize(("query", "kind"), [("", "PNG"), ("?format=jpeg", "JPEG")])
def test_a_frame_is_a_picture(daemon, query, kind):
    (instance,) = spawn(daemon)
    response = daemon.http("GET", f"/v1/instances/{instance['id']}/frame{query}")
    image = Image.open(io.BytesIO(response.content))
    assert (image.format, image.size, response.headers["Content-Type"]) == (kind, (16, 16), f"image/{kind.lower()}")


def test_a_constructor_that_raises_gives_its_traceback_and_leaves_no_instance(daemon):
    request = {"env": "exhibits:Talker-v0", "kwargs": {"refuse": "no such scene"}, "count": 2}
    response = daemon.http("POST", "/v1/instances", json=request)
    problem = response.json()
    assert (response.status_code, problem["error"]) == (422, "spawn_failed")
    assert "no such scene" in problem["detail"]
    assert problem["exception"]["types"][0] == "builtins.ValueError"
    assert "exhibits.py" in problem["exception"]["traceback"]
    assert listed(daemon) == []


def test_no_room_is_a_429(daemon):
    response = daemon.http("POST", "/v1/instances", json={"env": "counter", "count": 21})
    assert (response.status_code, response.json()["error"]) == (429, "no_capacity")
    assert listed(daemon) == []


def test_hanging_up_cancels_a_spawn(daemon):
    with wire.dial(daemon) as sock:
        wire.send(sock, daemon, "POST", "/v1/instances", {"env": "exhibits:Talker-v0", "kwargs": {"start_seconds": 99}})
        wait_until(lambda: listed(daemon))
    wait_until(lambda: not listed(daemon))


def test_a_lease_ends_with_its_own_connection_and_no_other(daemon):
    (operators,) = spawn(daemon)
    with wire.dial(daemon) as sock:
        _, answer = wire.call(sock, daemon, "POST", "/v1/instances", {"env": "counter", "lease": True})
        leased = answer["instances"][0]["id"]
        assert answer["lease"] == {"timeout": 2, "heartbeat": False}
        assert daemon.http("DELETE", "/v1/lease").status_code == 204
        assert daemon.http("PUT", "/v1/lease").status_code == 409
        assert listed(daemon) == [operators["id"], leased]
    assert daemon.wait_for(leased, state="stopped")["last_exit"]["reason"] == "released"
    assert listed(daemon) == [operators["id"]]


def test_releasing_a_lease_answers_once_its_instances_are_gone(daemon):
    with wire.dial(daemon) as sock:
        wire.call(sock, daemon, "POST", "/v1/instances", {"env": "counter", "lease": True, "count": 2})
        assert wire.call(sock, daemon, "DELETE", "/v1/lease") == (204, None)
        assert listed(daemon) == []


def test_behind_a_proxy_heartbeats_keep_a_lease_and_silence_ends_it(daemon):
    request = {"env": "counter", "lease": True, "client_socket": "the far side of a proxy"}
    with wire.dial(daemon) as beating, wire.dial(daemon) as silent:
        _, answer = wire.call(beating, daemon, "POST", "/v1/instances", request)
        assert answer["lease"]["heartbeat"]
        wire.send(silent, daemon, "POST", "/v1/instances", request)

        def beat_until(count):
            assert wire.call(beating, daemon, "PUT", "/v1/lease") == (204, None)
            return len(wire.call(beating, daemon, "GET", "/v1/instances")[1]["instances"]) == count

        wait_until(lambda: beat_until(2))
        wait_until(lambda: beat_until(1))
        assert listed(daemon) == [answer["instances"][0]["id"]]
