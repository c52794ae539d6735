"""The whole command runs twice. Each of its parts meets its patients on one shared daemon."""

import itertools
import json

import pytest
import tomli_w
from typer.testing import CliRunner

import simd_client
from simd.cli import app
from simd.config.models import Config
from simd.diagnostics import experiments
from simd.diagnostics.check import Check, _card, _fit, as_a_script
from simd.diagnostics.experiments import SEED, Subject, same_as_direct
from simd.simulators.gym.launcher import GymConfig
from simd.worker import rehearsal
from tests.support.daemon import ENVS

PATIENTS = [
    *(f"patients:{name}" for name in ("Unseeded", "DarkAndTimed", "HomeSensitive")),
    *(
        f"outpatients:{name}"
        for name in ("SeedsTheGlobalGenerator", "Sleeper", "LaggingCamera", "Blind", "SharesItsClass")
    ),
    *(f"stateful:{name}" for name in ("Clocked", "Curriculum", "CurriculumWithHooks")),
    "probes:Counter",
]
DIRECT = as_a_script(GymConfig(factory="patients:HomeSensitive"), 5).model_dump(mode="json", exclude_unset=True)
CONFIG = {
    "defaults": {"gl": "none"},
    "envs": {"direct": DIRECT, **{factory.split(":")[1]: {"factory": factory} for factory in PATIENTS}},
}
CONFIG["envs"]["HomeSensitive"]["private_home"] = True

pytestmark = pytest.mark.filterwarnings("ignore:.*Placeholder")


@pytest.fixture
def check(tmp_path):
    def run(*args, config=None, **environ):
        (tmp_path / "simd.toml").write_text(tomli_w.dumps({"defaults": {"path": str(ENVS)}, **(config or {})}))
        environ.update(XDG_STATE_HOME=str(tmp_path / "state"), COPPELIASIM_ROOT="")
        result = CliRunner().invoke(app, ["check", *args, "--config", str(tmp_path / "simd.toml")], env=environ)
        assert result.exit_code == 0 or isinstance(result.exception, SystemExit), result.exception
        assert not list(tmp_path.glob("state/simd/*"))
        return result

    return run


@pytest.fixture
def patient(daemon):
    return lambda name, **kwargs: Subject(name, {**daemon.keywords, "kwargs": kwargs}, [1, 0, 1, 1])


def test_a_mujoco_env_passes_every_check_and_is_measured(check):
    config = {"restrict": True, "resources": {"memory": "2GB"}}
    result = check("Reacher-v5", "-k", "width=48", "-k", "height=32", "--steps", "60", "--json", config=config)
    report = json.loads(result.stdout)
    findings = {finding["subject"]: finding["detail"] for finding in report["findings"]}
    passed = {finding["subject"] for finding in report["findings"] if finding["verdict"] == "ok"}
    assert result.exit_code == 0 and report["ok"] and report["replays_exactly"]
    assert passed >= {"first frame", "parallel starts", "envs_per_process"} and "cleanup" in findings
    assert findings["render"] == "a frame of 32 x 48 x 3" and "black frames" not in findings
    assert findings["same as direct"] == "all 63 results equal a direct run's, bit for bit"
    assert "went on with the episode" in findings["recovery"] and findings["card"] in report["report"]
    assert report["start_seconds"] > 0 and report["ram_bytes"] > 10**7
    assert 1 <= report["fit"] <= 2 * 10**9 // report["ram_bytes"] + 1


def test_an_env_that_raises_fails_with_its_own_message_in_a_report_that_holds_no_secret(check):
    config = {"envs": {"patient": {"factory": "outpatients:Blabbing", "gl": "none"}}}
    result = check("patient", "-k", "password=opensesame", config=config, SIMD_TOKEN="a-token", LEAKED="a-token")
    _, report, after = result.stdout.split("\n````")
    assert result.exit_code == 1 and "a-token" not in result.output and "opensesame" not in result.output
    assert "failed  run: " in report and "the gripper fell off ``` [token]" in report and not after.strip()
    assert f"simd {simd_client.__version__}" in report and "arguments: password" in report


def test_an_env_that_cannot_have_a_render_mode_is_checked_without(patient):
    findings = Check("CartPole-v1", Config(), {}, 4)._run(patient("Blind"))
    found = list(itertools.islice(findings, 3))
    findings.close()
    assert [one.verdict for one in found] == ["ok", "warning", "ok"] and "no display" in found[1].detail


def test_a_missing_simulator_gets_install_advice(check):
    result = check("rlbench/reach_target-state-v0")
    assert result.exit_code == 1 and "CoppeliaSim" in result.stderr and "pip install" in result.stderr


def test_a_misspelt_env_gets_a_suggestion(patient):
    with pytest.raises(simd_client.SpawnFailed, match="Did you mean CartPole-v1"):
        patient("CartPol-v1").make()


def served(subject, watch=None):
    with subject.make() as env:
        return rehearsal.play(env, SEED, subject.actions, watch)


def test_an_env_that_is_not_deterministic_is_not_blamed_on_simd(patient):
    found = same_as_direct(served(patient("Unseeded")), lambda: served(patient("Unseeded")))
    assert found.verdict == "warning" and "not deterministic" in found.detail
    assert "at reset, in observation" in found.detail


def test_a_change_that_simd_causes_is_owned_up_to(patient):
    subject = patient("HomeSensitive")
    with patient("direct").make() as direct:
        found = same_as_direct(served(subject), lambda: direct.rehearse(SEED, subject.actions, False))
    assert found.verdict == "failed" and "simd changed it" in found.detail and "at step 3, in reward" in found.detail


def test_black_frames_are_warned_of_but_a_clock_or_a_lock_in_info_is_not(patient):
    subject = patient("DarkAndTimed")
    findings = Check("CartPole-v1", Config(), {}, 4)._run(subject)
    black = next(finding for finding in findings if finding.subject == "black frames")
    findings.close()
    assert (black.verdict, black.detail) == ("warning", "frame was all black, every time")
    found = same_as_direct(served(subject), lambda: served(subject))
    assert found.verdict == "ok" and "but for info['clock']," in found.detail


@pytest.mark.parametrize(
    ("name", "verdict", "detail", "recovers"),
    [
        ("CurriculumWithHooks", "ok", "exact in a later episode", "went on with the episode"),
        ("Curriculum", "ok", "by running its history", "went on with the episode"),
        ("Clocked", "warning", "not exact: step 3 differed in observation['state']", "went on with the episode"),
        ("Sleeper", "warning", "would pass for exact", "went on with the episode"),
    ],
)
def test_replay_is_judged_in_a_later_episode_and_beyond(patient, name, verdict, detail, recovers):
    subject = patient(name, length=9)
    with subject.make() as env:
        subject.play_a_little(env, SEED)
        replay = experiments.Replay(subject, env)
        assert recovers in experiments.kill(subject, env).detail
    found = replay.judge()
    assert found.verdict == verdict and detail in found.detail


@pytest.mark.parametrize(
    ("name", "seconds_alone", "verdict", "setting"),
    [
        ("DarkAndTimed", 9.0, "ok", "auto"),
        ("Counter", 0.0, "ok", 1),
        ("SeedsTheGlobalGenerator", 9.0, "ok", "auto"),
        ("SharesItsClass", 9.0, "warning", 1),
        ("Clocked", 9.0, "absent", None),
    ],
)
def test_sharing_a_process_is_advised_where_it_pays_and_changes_nothing(patient, name, seconds_alone, verdict, setting):
    subject = patient(name, length=9)
    with subject.make_vec(2) as envs:
        shared = experiments.Sharing(subject, envs)
    assert (shared.judge(seconds_alone).verdict, shared.setting) == (verdict, setting)


def test_a_frame_from_before_the_reset_is_noticed(patient):
    subject = patient("LaggingCamera")
    with subject.make() as env:
        subject.play_a_little(env, SEED)
        assert (
            experiments.first_frame(env, renders=True).detail == "after a reset, frame still shows the episode before"
        )


def test_the_card_is_named_and_so_is_software_rendering_beside_it():
    instance = {"gpu": 1, "gpu_name": "A100", "renderer": "NVIDIA A100"}
    assert _card(instance, {}).detail == "GPU 1, A100"
    assert _card({**instance, "renderer": "llvmpipe"}, {}).verdict == "warning"


def test_two_direct_runs_that_agree_by_chance_do_not_convict_simd():
    heads, tails = [("reset", {"observation": "heads"})], [("reset", {"observation": "tails"})]
    assert "not deterministic" in same_as_direct(tails, iter([heads, heads, tails]).__next__).detail


def test_the_scarcest_resource_decides_how_many_fit():
    instance = {"reserved_ram_bytes": 10**9, "ram_bytes": 10**8, "reserved_vram_bytes": 0, "vram_bytes": 8 * 10**8}
    gpus = [{"room_bytes": 15 * 10**8}, {"room_bytes": 17 * 10**8}]
    status = {"instance_room": 99, "memory": {"room_bytes": 10**10}, "gpus": gpus}
    assert _fit(instance, status) == (4, "VRAM at 800 MB each")
    assert _fit(instance, {**status, "gpus": []})[0] == 11
