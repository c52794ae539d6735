"""The daemon's fixture also fails a test that leaves a traceback in the log."""

import json
import traceback

import pytest

import simd_client
from tests.serving.rest import wire
from tests.support.waiting import wait_until

CONFIG = {
    "restrict": True,
    "resources": {"max_instances": 2},
    "envs": {
        "counter": {"id": "probes:Counter-v0", "allowed_kwargs": ["length"]},
        "talker": {"id": "exhibits:Talker-v0", "allowed_kwargs": ["refuse"]},
    },
}


def with_fields(text):
    return f'{{"env": "counter", {text}}}'.encode()


def with_length(text):
    return with_fields(f'"kwargs": {{"length": {text}}}')


def entries(count):
    return ",".join(f'"k{number}":0' for number in range(count))


def bodies():
    """Not a constant, whose megabytes would go with every callable of the other tests."""
    return {
        "empty": (b"", 422, "send a JSON object"),
        "cut short": (b'{"env": "coun', 422, "not valid JSON"),
        "a form": (b"env=counter", 422, "line 1 column 1"),
        "not UTF-8": (b'{"env": "\xff"}', 422, "UTF-8"),
        "UTF-16": ('{"env": "counter"}'.encode("utf-16"), 422, "UTF-8"),
        "a list": (b"[]", 422, "send a JSON object"),
        "null": (b"null", 422, "send a JSON object"),
        "no env": (b"{}", 422, "env: Field required"),
        "NUL in the name": (b'{"env": "a\\u0000"}', 422, "control characters"),
        "long name": (b'{"env": "%s"}' % (b"x" * 10**6), 422, "200 characters"),
        "NaN": (with_length("NaN"), 422, "NaN"),
        "infinity": (with_fields('"wait": -Infinity'), 422, "infinity"),
        "overflow": (with_length("1e999"), 422, "infinity"),
        "endless digits": (with_length("9" * 10**6), 422, "not valid JSON"),
        "lone surrogate": (with_length('"\\ud800"'), 422, "not valid JSON"),
        "lone surrogate in a key": (with_fields('"\\udfff": 1'), 422, "surrogate"),
        "deep": (with_length("[" * 60 + "]" * 60), 422, "50 levels"),
        "bottomless": (b"[" * 10**5, 422, "50 levels"),
        "many values": (with_length("[" + "[]," * 10**6 + "0]"), 413, "values"),
        "misspelt field": (with_fields('"cuont": 2'), 422, "did you mean 'count'"),
        "stray env argument": (with_fields('"length": 2'), 422, '"kwargs"'),
        "config-only field": (with_fields('"python": "/bin/false"'), 422, "unknown field"),
        "zero count": (with_fields('"count": 0'), 422, "count"),
        "huge count": (with_fields(f'"count": {10**30}'), 422, "4096"),
        "large count": (with_fields('"count": 4096'), 429, "no room"),
        "true count": (with_fields('"count": true'), 422, "count"),
        "bad size": (with_fields('"memory": "lots"'), 422, "600MB"),
        "long size": (with_fields(f'"memory": "{"x" * 10**5}"'), 422, "600MB"),
        "endless size": (with_fields(f'"memory": "{"1" * 10**6}!"'), 422, "600MB"),
        "endless duration": (with_fields(f'"wait": "1{" " * 10**6}!"'), 422, "not a duration"),
        "many keys": (with_fields(entries(2**17)), 413, "131,072 keys"),
        "many fields": (with_fields(entries(100)), 413, "101 fields"),
        "many bad entries": (with_fields(f'"packed_kwargs": {{{entries(10_001)}}}'), 413, "limit of 10,000"),
        "huge size": (with_fields(f'"memory": {10**400}'), 422, "not a size"),
        "negative timeout": (with_fields('"step_timeout": -1'), 422, "not a duration"),
        "unknown GPU": (with_fields(f'"gpu": {10**30}'), 422, "no GPU"),
        "kwargs as a list": (with_fields('"kwargs": [1]'), 422, "kwargs"),
        "bad packed value": (with_fields('"packed_kwargs": {"length": "!"}'), 422, "base64"),
    }


@pytest.fixture(scope="module")
def cases():
    return bodies()


@pytest.mark.parametrize("name", list(bodies()))
def test_a_bad_body_gets_a_short_error_that_names_the_cause(daemon, cases, name):
    body, status, cause = cases[name]
    response = daemon.http("POST", "/v1/instances", content=body)
    assert response.status_code == status, response.text[:2000]
    assert cause in response.json()["detail"]
    assert len(response.content) < 10_000
    assert daemon.admin.instances() == []


def test_an_error_is_short_however_much_text_caused_it(daemon):
    for kwargs in ({"refuse": "x" * 10**5}, {f"{number:0100}": 0 for number in range(10_000)}):
        response = daemon.http("POST", "/v1/instances", json={"env": "talker", "kwargs": kwargs})
        assert response.json()["error"] == "spawn_failed"
        assert len(response.content) < 50_000


def test_terminal_escapes_reach_neither_the_log_nor_an_answer(daemon):
    with pytest.raises(simd_client.SpawnFailed, match="red alert") as caught:
        # In pieces, since the log leaves out a kwarg's text.
        daemon.admin.spawn("talker", refuse=list("\x1b[31mred\x1b[0m \x9b\u202ealert\x1b]0;title\x07"))
    shown = [daemon.log(), *traceback.format_exception(caught.value)]
    shown.append(daemon.admin.instances(all=True)[-1]["last_exit"]["message"])
    shown.append(daemon.http("GET", "/%1b%5b2J").json()["detail"])
    assert "red alert" in daemon.log()
    assert not set("\x1b\x07\x9b\u202e") & set("".join(shown))


def test_json_is_taken_with_a_bom_and_under_any_content_type(daemon):
    headers = {"Authorization": f"bearer {daemon.token}", "Content-Type": "application/x-www-form-urlencoded"}
    response = daemon.http("POST", "/v1/instances", content=b"\xef\xbb\xbf" + with_length("3"), headers=headers)
    assert response.status_code == 201


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        ("GET", "/v1/instances?all=perhaps", 422, "all"),
        ("GET", "/v1/instances/x/logs?offset=-1", 422, "offset"),
        ("GET", "/v1/instances/x/frame?format=exe", 422, "jpeg"),
        ("GET", "/v1/instances/%00%ff%ed%a0%80", 404, "no instance"),
        ("GET", "/healthz?challenge=" + "x" * 100, 422, "challenge"),
        ("GET", "/static/..%2fapp.py", 404, "no route"),
        ("GET", "/v2/status", 404, "/docs"),
        ("PATCH", "/v1/status", 405, "PATCH"),
    ],
)
def test_a_bad_url_gets_an_error_that_names_the_cause(daemon, method, path, status, cause):
    response = daemon.http(method, path)
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_a_huge_body_is_refused_before_it_is_sent(daemon):
    with wire.dial(daemon) as sock:
        sock.sendall(wire.head(daemon, "POST", "/v1/instances", Content_Length=10**12))
        status, problem = wire.answer(sock)
    assert (status, problem["detail"]) == (413, "a request of 1 TB is over the limit of 64 MB")


def test_a_huge_body_of_undeclared_size_is_refused(daemon):
    response = daemon.http("POST", "/v1/instances", content=(b" " * 10**6 for _ in range(66)))
    assert (response.status_code, response.json()["error"]) == (413, "too_large")


def test_a_body_that_never_arrives_in_full_spawns_nothing(daemon):
    before, body = daemon.admin.instances(all=True), json.dumps({"env": "counter"}).encode()
    with wire.dial(daemon) as sock:
        sock.sendall(wire.head(daemon, "POST", "/v1/instances", Content_Length=len(body) + 1) + body)
        daemon.admin.status()
    assert daemon.admin.instances(all=True) == before


@pytest.mark.parametrize("token", ["right", "wrong"])
@pytest.mark.parametrize("fault", ["not HTTP", "bad chunk", "bad length", "endless head"])
def test_broken_http_gets_an_answer_and_no_line_in_the_log(daemon, fault, token):
    headers = {} if token == "right" else {"Authorization": "Bearer wrong"}
    sent = {
        "not HTTP": b"\x16\x03\x01 nonsense\r\n\r\n",
        "bad chunk": wire.head(daemon, "POST", "/v1/instances", Transfer_Encoding="chunked", **headers) + b"zz\r\n",
        "bad length": wire.head(daemon, "POST", "/v1/instances", Content_Length=-5, **headers),
        "endless head": wire.head(daemon, "GET", "/", Filler="x" * 20_000, **headers)[:-4],
    }[fault]
    log = daemon.log()
    with wire.dial(daemon) as sock:
        sock.sendall(sent)
        status, problem = wire.answer(sock)
        assert (status, problem["error"]) == (400, "bad_request")
        wait_until(lambda: wire.is_hung_up(sock))
    daemon.admin.status()
    assert daemon.log() == log
