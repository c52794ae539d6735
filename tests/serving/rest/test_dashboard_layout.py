"""What matters is on screen, on a laptop and on a phone."""

import contextlib

import pytest

import simd_client
from tests.serving.rest.browser import row
from tests.support.waiting import wait_until

LONG_NAME = "a-robot-arm-that-stacks-the-red-block-on-the-green-one-from-pixels"
CONFIG = {"envs": {LONG_NAME: {"id": "exhibits:Talker-v0"}}}


def test_the_whole_table_fits_beside_the_selected_instance(daemon, page):
    with contextlib.closing(daemon.make_vec(LONG_NAME, 2, envs_per_process=2, on_crash="raise")) as envs:
        with pytest.raises(simd_client.SimulatorCrashed):
            envs.call("crash")
        envs.reset()
        daemon.admin.restart(daemon.admin.instances()[0]["id"])
        page.sign_in(daemon)
        page.wait_for_text("#rows", "Last fault")
        for width in (1280, 1200):
            page.resize(width, 800)
            page.find("#detail")
            assert page.is_on_screen("#rows td, #rows button, #kill")


def test_back_closes_what_lies_over_the_page_before_it_leaves(daemon, phone):
    (instance,) = daemon.admin.spawn(LONG_NAME)
    phone.sign_in(daemon)
    phone.tap(row(instance["id"]))
    phone.tap("#kill")
    phone.find("#confirm-yes")
    for left_open in (1, 0):
        phone.back()
        wait_until(lambda: phone.count("dialog[open]") == left_open)  # noqa: B023
    phone.wake()
    assert not phone.count("dialog[open]")
    phone.tap(row(instance["id"]))
    phone.tap("#detail-close")
    wait_until(lambda: phone.execute_script("return !document.querySelector('dialog[open]') && !history.state"))
    phone.back()
    left_for = phone.current_url
    phone.get(daemon.address)  # Where the fixture signs out.
    assert not left_for.startswith(daemon.address)


def test_that_the_daemon_is_down_is_on_screen_wherever_the_phone_is_scrolled(daemon, phone):
    last = daemon.admin.spawn(LONG_NAME, 6)[-1]
    phone.sign_in(daemon)
    phone.find(row(last["id"]))
    phone.execute_script("scrollTo(0, document.body.scrollHeight)")
    phone.execute_script("window.fetch = () => Promise.reject(new TypeError('Failed to fetch'))")
    phone.wait_for_text("#link", "does not answer")
    assert phone.execute_script("return scrollY") > 200 and phone.is_on_screen("#link")
    phone.tap(row(last["id"]))
    assert phone.is_on_screen("#detail .when-offline")
