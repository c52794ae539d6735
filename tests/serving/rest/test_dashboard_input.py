"""By finger and by keyboard, an action reaches the instance that was meant."""

import pytest
from selenium.webdriver import Keys

import simd_client
from tests.serving.rest.browser import row
from tests.support.waiting import wait_until

pytestmark = pytest.mark.proof

CONFIG = {"envs": {"talker": {"id": "exhibits:Talker-v0"}}}


def spawn(daemon, count):
    return [instance["id"] for instance in daemon.admin.spawn("talker", count)]


def live(daemon):
    return [instance["id"] for instance in daemon.admin.instances()]


def test_a_tap_kills_the_row_under_the_finger_though_one_above_it_goes_meanwhile(daemon, phone):
    first, second, third = spawn(daemon, 3)
    phone.sign_in(daemon)
    assert not phone.count("#detail[open]")

    def lose_the_first():
        daemon.admin.kill(first)
        for _ in range(2):
            phone.wake()
        assert phone.count(row(first)), "the rows moved under the finger"

    phone.tap(row(second), while_down=lose_the_first)
    phone.wait_for_text("#detail-title", second)
    phone.tap("#kill")
    phone.wait_for_text("#confirm-title", second)
    phone.tap("#confirm-yes")
    phone.wait_for_text("#notice", f"Killed talker ({second})")
    assert live(daemon) == [third]
    phone.tap("#detail-close")
    wait_until(lambda: not phone.count("dialog[open]"))


def test_a_phone_shows_the_figures_the_crash_a_whole_picture_and_a_long_log(daemon, phone):
    with daemon.make("talker", render_mode="rgb_array", greeting="line\n" * 100) as env:
        with pytest.raises(simd_client.SimulatorCrashed):
            env.crash()
        env.reset()
        env.render()
        phone.sign_in(daemon)
        mine = row(env.instance_id)
        for selector in (".fault", "[data-label=RAM]", "[data-label='Steps/s']", ".state"):
            box = phone.find(f"{mine} {selector}").rect
            assert 0 <= box["x"] < box["x"] + box["width"] <= 390
        assert phone.execute_script("return document.documentElement.scrollWidth") == 390
        phone.tap(mine)
        phone.wait_for_text("#exits", "SIGSEGV")
        assert phone.find("#detail canvas").value_of_css_property("object-fit") == "contain"
        log = phone.find("#log")
        assert log.rect["height"] > 18 * float(log.value_of_css_property("line-height").removesuffix("px"))


def test_the_keyboard_passes_the_table_in_one_stop_and_keeps_its_place_through_a_kill(daemon, page):
    ids = spawn(daemon, 3)
    page.sign_in(daemon)
    page.execute_script("arguments[0].focus()", page.find("#show-ended"))
    page.press(Keys.TAB, Keys.DOWN, Keys.DOWN, Keys.ENTER)
    page.wait_for_text("#detail-title", ids[1])
    page.press(Keys.TAB)
    assert page.has_focus("#detail-close")
    page.press(Keys.TAB, Keys.TAB, Keys.ENTER)
    assert page.has_focus("#confirm-no")
    page.press(Keys.ESCAPE)
    wait_until(lambda: page.has_focus("#kill"))
    page.press(Keys.ENTER, Keys.TAB, Keys.ENTER)
    wait_until(lambda: page.has_focus(f"{row(ids[1])} button"))
    assert live(daemon) == [ids[0], ids[2]]
    page.press(Keys.DOWN, Keys.SPACE)
    page.wait_for_text("#detail-title", ids[2])
    assert page.has_focus(f"{row(ids[2])} button")


def test_kill_never_aims_at_an_instance_that_a_filter_or_a_fold_hides(daemon, page):
    first, second = spawn(daemon, 2)
    page.sign_in(daemon)
    page.wait_for_text("#detail-title", first)
    page.type("#filter", second)
    assert not page.count(f"#detail[open], {row(first)}")
    page.find(row(second)).click()
    page.wait_for_text("#detail-title", second)
    page.find(".fold").click()
    assert not page.count(f"#detail[open], {row(second)}")
    page.find("[data-action=killAll]").click()
    page.wait_for_text("#confirm-text", "2 instances for good, including 1 that the filter hides")


def test_cancel_is_not_on_offer_once_an_action_is_under_way(daemon, page):
    spawn(daemon, 1)
    page.sign_in(daemon)
    page.find("#kill").click()
    pressed = (
        "arguments[0].click(); return [arguments[1].checkVisibility(), document.getElementById('notice').innerText]"
    )
    can_cancel, notice = page.execute_script(pressed, page.find("#confirm-yes"), page.find("#confirm-no"))
    assert not can_cancel and notice.startswith("Killing talker")
    page.wait_for_text("#notice", "Killed talker")


def test_no_button_acts_while_the_daemon_is_gone_and_the_board_recovers(daemon, page):
    spawn(daemon, 1)
    page.sign_in(daemon)
    page.find("#kill").click()
    daemon.stop()
    page.wait_for_text("#link", "does not answer")
    for selector in ("#spawn", "#restart", "#kill", "#confirm-yes", "[data-action=killAll]"):
        assert not page.find(selector).is_enabled(), selector
    page.find("#confirm-no").click()
    daemon.start()
    page.wait_for_text("#link", "live")
    assert page.find("#spawn").is_enabled()
