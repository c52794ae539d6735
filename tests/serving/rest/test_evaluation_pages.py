"""An evaluation on the dashboard, and its report on a phone."""

import contextlib

import numpy as np

import simd_client
from simd_client.evaluation import run
from simd_client.pool import in_background
from tests.client.evaluation import support
from tests.support.waiting import wait_until

CONFIG = support.CONFIG
LONG = "<b>pick_up_the_black_bowl_between_the_plate_and_the_ramekin_and_place_it_on_the_plate"


def test_the_dashboard_shows_how_far_a_run_is_and_the_report_fits_a_phone(daemon, page, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_TELLING_SECONDS", 0.05)
    may_finish = []

    def act(observation, episode):
        wait_until(lambda: may_finish or (episode.task, episode.index) != (LONG, 1), 60)
        return np.ones((2, 1))

    tasks = {"first": "a", LONG: "b"}
    job = {"parallel": 1, "action_chunk": 2, "max_steps": 4, "out": tmp_path / "run", "quiet": True, **daemon.keywords}
    evaluation = in_background(lambda: simd_client.evaluate(simd_client.per_episode(lambda: act), tasks, 3, **job))
    with contextlib.ExitStack() as stack:
        stack.callback(evaluation.result)
        stack.callback(may_finish.append, True)
        page.sign_in(daemon)
        page.wait_for_text("#rows .trainer", "4 of 6 episodes")
        page.wait_for_text("#rows", LONG)
        assert "% success" in page.text("#rows .trainer") and "chunk of 2" in page.text("#rows .trainer")
        steps = daemon.admin.instances()[0]["trainer_ended_steps"] + 2
        page.wait_for_text('#rows .trainer [data-label="Steps"]', f"{steps:,}")
    page.get(evaluation.result().page.as_uri())
    page.resize(390, 800)
    assert page.is_on_screen(".scores td")
    page.find('a[href="#task-1"]').click()
    assert page.is_on_screen("#task-1 ~ .episodes article:first-child")
