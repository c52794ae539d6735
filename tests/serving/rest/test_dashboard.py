import contextlib
import os
import re

import gymnasium
import pytest

import simd_client
from tests.serving.rest.browser import row
from tests.support.waiting import wait_until

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
CONFIG = {
    "resources": {"memory": "4GB"},
    "envs": {"talker": {"id": "exhibits:Talker-v0"}, "no-pygame": {"factory": "sitters:cart_pole_without_pygame"}},
}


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
    wait_until(lambda: page.count("#rows .ready") == 2 and page.count("dialog:modal") == 0)
    first, second = (instance["id"] for instance in daemon.admin.instances())

    page.find(row(second)).click()
    page.find("#restart").click()
    page.find("#confirm-yes").click()
    page.wait_for_text("#notice", "Restarted")
    page.wait_for_text("#exits", "was restarted by an operator")
    assert [instance["generation"] for instance in daemon.admin.instances()] == [1, 2]

    page.find("#kill").click()
    page.find("#confirm-no").click()
    assert len(daemon.admin.instances()) == 2
    page.find("#kill").click()
    page.find("#confirm-yes").click()
    page.wait_for_text("#exits", "was killed by an operator")
    assert [instance["id"] for instance in daemon.admin.instances()] == [first]
    page.find(row(first)).click()
    wait_until(lambda: not page.count(row(second)))
    page.find("#show-ended").click()
    page.find(row(second))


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
    page.wait_for_text("#exits", "was closed by its client")
    for selector in ("#exits", "#rows", "#summary"):
        page.wait_for_text(selector, "SIGSEGV")
    page.find("#events summary").click()
    for text in ("SIGSEGV", f"pid {os.getpid()}", "peak RAM", "a later line"):
        assert text in page.text("#events details")
    page.find("#all-events").click()
    page.wait_for_text("#events details", "released")
    page.type("#filter", "nothing like it")
    page.wait_for_text("#no-rows", "None matches")


def test_a_trainers_row_sums_its_instances_and_ends_them_all(daemon, page):
    (kept,) = daemon.admin.spawn("talker")
    with contextlib.closing(daemon.make_vec("talker", 4, envs_per_process=2)):
        last = daemon.admin.instances()[-1]
        group = row(f"trainer-{last['trainer']['id']}")
        page.sign_in(daemon)
        page.wait_for_text(group, "4 instances in 2 processes")
        assert f"pid {os.getpid()}" in page.text(group)
        assert f"1/2 of pid {last['pid']}" in page.text(row(last["id"]))
        page.find(f"{group} .danger").click()
        page.find("#confirm-yes").click()
        wait_until(lambda: not page.count(group))
        assert [instance["id"] for instance in daemon.admin.instances()] == [kept["id"]]


def test_a_batch_from_a_callable_is_one_row_with_its_name_and_size(daemon, page):
    table = {"factory": lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs), "batched": True}
    with contextlib.closing(daemon.make_vec(table, 1024)):
        page.sign_in(daemon)
        page.wait_for_text("#rows .instance", "batch of 1,024")
        assert (page.count("#rows .instance"), page.text("#rows .instance .name")) == (1, "CartPole-v1")
        assert "CartPole-v1 x 1,024" in daemon.cli("ps").stdout


def test_a_thousand_instances_are_a_row_for_each_trainer_until_one_is_looked_for(daemon, page):
    """The daemon's one instance is multiplied on its way into the page."""
    daemon.admin.spawn("talker")
    page.sign_in(daemon)
    page.execute_script("""const real = fetch;
        window.fetch = async (url, options) => {
          const response = await real(url, options);
          if (!url.includes("instances?")) return response;
          const [one] = (await response.json()).instances;
          const copy = (_, n) => ({ ...one, id: `copy${n}x`, pid: n, ram_bytes: 1e8, trainer: { id: `t${n % 8}` } });
          return Response.json({ instances: [one, ...Array.from({ length: 1024 }, copy)] });
        };""")
    page.wait_for_text(row("trainer-t7"), "128 instances")
    assert "12.8 GB" in page.text(row("trainer-t7"))
    assert (page.count("#rows .trainer"), page.count("#rows .instance")) == (9, 1)
    page.find(f"{row('trainer-t7')} .fold").click()
    page.wait_for_text("#rows .more", "the other 103")
    page.type("#filter", "copy1000x")
    page.find(row("copy1000x"))
    assert page.count("#rows tr") == 2


def test_ages_follow_the_daemons_clock(daemon, page):
    (instance,) = daemon.admin.spawn("talker")
    daemon.admin.restart(instance["id"])
    page.get(daemon.address)
    page.execute_script("const real = Date.now; Date.now = () => real() + 5 * 3600e3")
    page.type("#token", daemon.token + "\n")
    page.find(row(instance["id"])).click()
    page.wait_for_text("#exits", "ago")
    assert not re.search(r"\d h\b", page.text("#board"))


def test_the_advice_about_a_missing_picture_is_shown_whole(daemon, page):
    daemon.admin.spawn("CartPole-v1")
    daemon.admin.spawn("no-pygame")
    page.sign_in(daemon)
    page.find("#detail canvas")
    page.find("#rows tr:last-child").click()
    page.wait_for_text("#detail .picture", "pip install")
    note, frame = page.find("#detail .picture span").rect, page.find("#detail .picture").rect
    assert note["height"] <= frame["height"] and note["width"] <= frame["width"]


def test_names_logs_and_errors_are_shown_as_text(daemon, page):
    daemon.admin.spawn("talker", greeting=MARKUP)
    daemon.http("POST", "/v1/instances", json={"env": MARKUP})
    page.sign_in(daemon)
    page.wait_for_text("#log", MARKUP)
    page.find("#show-ended").click()
    page.type("#filter", "onerror")
    page.find("#rows .instance").click()
    for selector in ("#detail-title", "#exits", "#events"):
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
          showSummary(status, instances, null);
          return [...document.querySelectorAll("#summary .headline")].slice(-2).map((one) => one.firstChild.data);
        });"""
    assert page.execute_script(script, status, instances) == ["5 GB", "Unknown"]


def test_the_reference_shows_every_route_uses_the_dashboards_token_and_needs_no_internet(daemon, page):
    page.sign_in(daemon)
    page.get(f"{daemon.address}/docs/")
    page.find(".opblock")
    routes = page.execute_script("return [...document.querySelectorAll('[data-path]')].map((e) => e.dataset.path)")
    assert set(routes) == set(daemon.http("GET", "/openapi.json", headers={}).json()["paths"])
    page.find("#operations-instances-spawn button").click()
    page.find(".execute").click()
    page.wait_for_text(".live-responses-table .response .response-col_status", "201")
    assert [instance["env"] for instance in daemon.admin.instances()] == ["CartPole-v1"]
    urls = page.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert all(url.startswith(daemon.address) for url in urls)
    page.find("nav a").click()
    page.find("#board")
    files = ["/docs", *(url.removeprefix(daemon.address) for url in urls if "/v1/" not in url)]
    assert all(daemon.http("GET", path, headers={}).is_success for path in files), "reading it needs no token"


@pytest.mark.parametrize("path", ["/", "/docs", "/static/icon.svg", "/v1/status"])
def test_everything_on_the_origin_forbids_foreign_and_inline_scripts(daemon, path):
    policy = daemon.http("GET", path, headers={}).headers["Content-Security-Policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
