import pytest

import simd_client
from tests.serving.rest.browser import Browser
from tests.support.waiting import wait_until

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
CONFIG = {
    "resources": {"memory": "4GB"},
    "envs": {"talker": {"id": "exhibits:Talker-v0"}},
}


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def page(chromium):
    """A script error, or anything that the content policy blocks, fails the test."""
    yield chromium
    chromium.execute_script("sessionStorage.clear()")
    chromium.get("about:blank")
    assert [
        entry for entry in chromium.get_log("browser") if entry["source"] not in ("network", "recommendation")
    ] == []


def test_the_token_opens_the_board_and_stays_out_of_urls_and_lasting_storage(daemon, page):
    page.get(daemon.address)
    page.type("#token", "wrong\n")
    page.wait_for_text("#sign-in-error", "does not take that token")
    page.sign_in(daemon)
    page.refresh()
    page.wait_for_text("#summary", "used of 4 GB")
    urls = page.execute_script("return performance.getEntries().map((e) => e.name).filter((n) => n.includes('://'))")
    assert urls
    assert all(url.startswith(daemon.address) and daemon.token not in url for url in urls)
    assert page.execute_script("return [localStorage.length, document.cookie]") == [0, ""]
    page.find("#sign-out").click()
    page.find("#sign-in")
    assert page.execute_script("return sessionStorage.length") == 0


def test_an_operator_spawns_restarts_and_kills(daemon, page):
    page.sign_in(daemon)
    page.find("#spawn").click()
    page.type("[name=env]", "talker")
    page.type("[name=count]", "2")
    page.type("[name=kwargs]", '{"greeting": 1.0}')
    page.find("#spawn-submit").click()
    page.wait_for_text("#log", "1.0")
    wait_until(lambda: page.count("#rows .ready") == 2 and page.count("dialog[open]") == 0)
    first, second = (instance["id"] for instance in daemon.admin.instances())

    page.find(f'#rows [data-id="{second}"]').click()
    page.find("#restart").click()
    page.find("#confirm-yes").click()
    page.wait_for_text("#last-exit", "was restarted by an operator")
    wait_until(lambda: page.count("dialog[open]") == 0)
    assert [instance["generation"] for instance in daemon.admin.instances()] == [1, 2]

    for button, left in (("#confirm-no", 2), ("#confirm-yes", 1)):
        page.find("#kill").click()
        page.find(button).click()
        wait_until(lambda: page.count("dialog[open]") == 0)
        assert len(daemon.admin.instances()) == left
    page.wait_for_text("#last-exit", "was killed by an operator")
    assert first in page.text("#rows")
    assert second not in page.text("#rows")
    page.find("#show-ended").click()
    page.wait_for_text("#rows", second)


def test_a_refused_spawn_says_why(daemon, page):
    page.sign_in(daemon)
    page.find("#spawn").click()
    page.type("[name=kwargs]", "{oops")
    page.type("[name=env]", "talkre\n")
    page.wait_for_text("#spawn-error", "not JSON")
    page.find("[name=kwargs]").clear()
    page.find("#spawn-submit").click()
    page.wait_for_text("#spawn-error", "Did you mean talker")


def test_the_board_follows_a_run_through_a_crash(daemon, page):
    page.sign_in(daemon)
    with daemon.make("talker", render_mode="rgb_array", length=10**6) as env:
        env.reset(seed=0)
        for _ in range(1234):
            env.step(0)
        shade = int(env.render()[0, 0, 0])
        page.wait_for_text("#rows", "1,234")
        page.find("#rows .spark polyline")
        for canvas in (page.find("#wall canvas"), page.find("#detail canvas")):
            pixel = "return arguments[0].getContext('2d').getImageData(8, 8, 1, 1).data[0]"
            assert abs(page.execute_script(pixel, canvas) - shade) <= 2
        env.say("a later line")
        page.wait_for_text("#log", "hello\na later line")
        with pytest.raises(simd_client.SimulatorCrashed):
            env.crash()
        page.wait_for_text("#rows", "SIGSEGV")
        page.wait_for_text("#last-exit", "SIGSEGV")
        page.type("#filter", "nothing like it")
        page.wait_for_text("#no-rows", "None matches")


def test_names_logs_and_errors_are_shown_as_text(daemon, page):
    daemon.admin.spawn("talker", greeting=MARKUP)
    daemon.http("POST", "/v1/instances", json={"env": MARKUP})
    page.sign_in(daemon)
    page.wait_for_text("#log", MARKUP)
    page.find("#show-ended").click()
    page.wait_for_text("#rows", MARKUP)
    page.find("#rows tr:last-child").click()
    for selector in ("#detail-title", "#last-exit"):
        page.wait_for_text(selector, MARKUP)
    assert page.count("b, img[src=x]") == 0
    page.find("#spawn").click()
    page.type("[name=kwargs]", f'{{"refuse": "{MARKUP}"}}')
    page.type("[name=env]", "talker\n")
    page.wait_for_text("#spawn-error", MARKUP)
    assert page.count("b, img[src=x]") == 0


def test_a_card_is_shown_for_each_gpu_and_unknown_vram_is_not_zero(daemon, page):
    page.sign_in(daemon)
    card = {"name": "Stand-in", "budget_bytes": 24e9, "reserved_bytes": 6e9, "room_bytes": 18e9}
    status = {**daemon.admin.status(), "gpus": [{**card, "index": 0}, {**card, "index": 1}]}
    instances = [{"gpu": 0, "pid": 1, "vram_bytes": 5e9}, {"gpu": 1, "pid": 2, "vram_bytes": None}]
    script = """const [status, instances] = arguments;
        return import("./static/summary.js").then(({ showSummary }) => {
          showSummary(status, instances);
          return [...document.querySelectorAll("#summary .headline")].slice(-2).map((one) => one.firstChild.data);
        });"""
    assert page.execute_script(script, status, instances) == ["5 GB", "Unknown"]


def test_the_board_says_when_the_daemon_is_gone_and_recovers(start_daemon, page):
    daemon = start_daemon()
    page.sign_in(daemon)
    daemon.stop()
    page.wait_for_text("#link", "does not answer")
    daemon.start()
    page.wait_for_text("#link", "live")


def test_the_reference_shows_every_route_without_a_token(daemon, page):
    page.get(f"{daemon.address}/docs/")
    page.find(".opblock")
    routes = page.execute_script("return [...document.querySelectorAll('[data-path]')].map((e) => e.dataset.path)")
    assert set(routes) == set(daemon.http("GET", "/openapi.json", headers={}).json()["paths"])


def test_the_reference_sends_a_request_with_the_dashboards_token_and_needs_no_internet(daemon, page):
    page.sign_in(daemon)
    page.get(f"{daemon.address}/docs")
    page.find("#operations-instances-spawn button").click()
    page.find(".execute").click()
    page.wait_for_text(".live-responses-table .response .response-col_status", "201")
    assert [instance["env"] for instance in daemon.admin.instances()] == ["CartPole-v1"]
    urls = page.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert all(url.startswith(daemon.address) for url in urls)


@pytest.mark.parametrize("path", ["/", "/docs", "/static/icon.svg", "/v1/status"])
def test_everything_on_the_origin_forbids_foreign_and_inline_scripts(daemon, path):
    policy = daemon.http("GET", path, headers={}).headers["Content-Security-Policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
