"""On a bad night the page says what is true, and keeps what the operator came for."""

import contextlib

import pytest

import simd_client
from tests.serving.rest.browser import row
from tests.support.waiting import wait_until

pytestmark = pytest.mark.proof

CONFIG = {"resources": {"max_instances": 300}, "envs": {"talker": {"id": "exhibits:Talker-v0"}}}


def crash(env):
    with pytest.raises(simd_client.SimulatorCrashed):
        env.crash()


def test_the_log_follows_after_the_picture_has_loaded_and_until_the_operator_scrolls_up(daemon, page):
    below = "const log = document.getElementById('log'); return log.scrollHeight - log.scrollTop - log.clientHeight"
    page.resize(1280, 720)
    with daemon.make("talker", render_mode="rgb_array", greeting="line\n" * 200) as env:
        page.sign_in(daemon)
        page.wait_for_text("#log", "line")
        env.reset()
        env.render()
        page.find("#detail canvas")
        env.say("after the picture")
        page.wait_for_text("#log", "after the picture")
        assert page.execute_script(below) < 2 and page.is_on_screen("#log")
        page.execute_script("document.getElementById('log').scrollTop = 100")
        env.say("while scrolled up")
        page.wait_for_text("#log", "while scrolled up")
        assert page.find("#log").get_property("scrollTop") == 100
        page.find("#log-end").click()
        assert page.execute_script(below) < 2


def test_a_killed_instance_shows_its_exit_and_its_fault_apart_and_is_not_counted(daemon, page):
    with daemon.make("talker") as env, daemon.make("talker"), daemon.make("talker"):
        crash(env)
        env.reset()
        page.sign_in(daemon)
        page.wait_for_text("#detail-title", env.instance_id)
        daemon.admin.kill(env.instance_id)
        page.wait_for_text(f"{row(env.instance_id)} .end", "killed\nLast fault: SIGSEGV")
        wait_until(lambda: page.text("#rows .amount") == "2 instances")
        page.type("#filter", f"Killed {env.instance_id}")
        assert page.count("#rows .instance") == page.count(row(env.instance_id)) == 1
        page.find("#show-ended").click()
        page.wait_for_text("#rows .amount", " ended")
        assert page.text("#rows .amount").startswith("0 of 2 instances")


@pytest.mark.parametrize("button", ["#kill", "[data-action=killAll]"])
def test_killing_what_has_already_gone_says_so(daemon, page, button):
    with daemon.make("talker"):
        page.sign_in(daemon)
        page.find(button).click()
    wait_until(lambda: not daemon.admin.instances())
    page.find("#confirm-yes").click()
    page.wait_for_text("#notice", "had already ended")


def test_a_typo_in_a_spawn_does_not_hide_the_last_crash(daemon, page):
    with daemon.make("talker") as env:
        crash(env)
    for typo in ({"env": "talkre"}, {"count": 999}, {"memory_limit": "2MB", "kwargs": {"start_seconds": 60}}):
        assert daemon.http("POST", "/v1/instances", json={"env": "talker", **typo}).is_error
    page.sign_in(daemon)
    page.wait_for_text("#summary", "SIGSEGV · talker\nA spawn failed")


def test_a_crash_in_a_shared_process_is_found_by_any_of_its_ids_after_a_restart(daemon, page):
    with contextlib.closing(daemon.make_vec("talker", 30, envs_per_process=30, on_crash="raise")) as envs:
        last = daemon.admin.instances()[-1]["id"]
        with pytest.raises(simd_client.SimulatorCrashed):
            envs.call("crash")
    for _ in range(12):  # More than the page lists at first.
        daemon.http("POST", "/v1/instances", json={"env": "talker", "count": 999})
    daemon.stop()
    daemon.start()
    page.sign_in(daemon)
    page.type("#filter", last)
    wait_until(lambda: page.count("#event-list > *") == 1)
    page.find("#events summary").click()
    assert "Segmentation fault" in page.text("#event-list") and last not in page.text("#event-list")
    page.find("#events details details summary").click()
    assert last in page.text("#event-list")


def test_a_large_trainer_hides_neither_a_small_ones_cameras_nor_its_ended_instances(daemon, page):
    with contextlib.closing(daemon.make_vec("talker", 210, envs_per_process=210)):
        small, ended = (instance["id"] for instance in daemon.admin.spawn("CartPole-v1", 2))
        daemon.admin.kill(ended)
        page.sign_in(daemon)
        page.find(f'#wall [data-id="{small}"] canvas')
        assert page.count("#rows .instance") == page.count(row(small)) == 1
        tile = page.find("#wall .tile:nth-child(3)")
        tile.click()
        page.find(row(tile.get_attribute("data-id")))
    wait_until(lambda: len(daemon.admin.instances()) == 1)
    page.find("#show-ended").click()
    page.find(row(ended))
    notice = f"No longer listed: {daemon.admin.status()['forgotten_instances']} "
    page.wait_for_text("#forgotten", notice)
    assert notice in daemon.cli("ps", "--all").stdout


def test_a_daemon_that_is_down_is_not_blamed_on_the_token_and_says_what_became_of_its_events(daemon, page):
    page.get(daemon.address)
    page.type("#token", "wrong\n")
    page.wait_for_text("#sign-in-error", "does not take that token")
    daemon.stop()
    try:
        page.type("#token", daemon.token + "\n")
        page.wait_for_text("#sign-in-error", "does not answer")
        (daemon.state_dir / "events.jsonl").write_bytes(bytes(4096))
    finally:
        daemon.start()
    page.find("#board")
    page.wait_for_text("#warnings", "events.jsonl.damaged-1")
    assert "Warning: the events file was damaged" in daemon.cli("status").stdout
