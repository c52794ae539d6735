import json
import os
import subprocess

import pytest
import tomli_w

from simd.diagnostics.comparison import compare
from simd.diagnostics.trial import _fit
from tests.support.daemon import ENVS, SIMD


@pytest.fixture
def check(tmp_path):
    def run(*args, config=None):
        (tmp_path / "simd.toml").write_text(tomli_w.dumps({"defaults": {"path": str(ENVS)}, **(config or {})}))
        environ = {**os.environ, "XDG_STATE_HOME": str(tmp_path / "state"), "COPPELIASIM_ROOT": ""}
        command = [*SIMD, "check", *args, "--config", str(tmp_path / "simd.toml")]
        result = subprocess.run(command, env=environ, capture_output=True, text=True, cwd=tmp_path)
        assert "Traceback" not in result.stderr and not list(tmp_path.glob("state/simd/*"))
        return result

    return run


@pytest.fixture
def diagnose(check):
    def run(name):
        result = check("patient", "--json", config={"envs": {"patient": {"factory": f"patients:{name}"}}})
        report = json.loads(result.stdout)
        assert result.returncode == (0 if report["ok"] else 1)
        return {finding["subject"]: (finding["verdict"], finding["detail"]) for finding in report["findings"]}

    return run


def test_a_mujoco_env_equals_its_direct_run_and_is_measured(check):
    config = {"restrict": True, "resources": {"memory": "2GB"}}
    result = check("Reacher-v5", "-k", "width=48", "-k", "height=32", "--steps", "60", "--json", config=config)
    report = json.loads(result.stdout)
    findings = {finding["subject"]: finding["detail"] for finding in report["findings"]}
    assert result.returncode == 0 and report["ok"]
    assert findings["render"] == "a frame of 32 x 48 x 3" and "black frames" not in findings
    assert findings["same as direct"] == "all 63 results equal a direct run's, bit for bit"
    assert report["start_seconds"] > 0 and report["ram_bytes"] > 10**7
    assert 1 <= report["fit"] <= 2 * 10**9 // report["ram_bytes"] + 1


def test_an_env_that_is_not_deterministic_is_not_blamed_on_simd(diagnose):
    verdict, detail = diagnose("Unseeded")["same as direct"]
    assert verdict == "warning" and "not deterministic" in detail and "at reset, in observation" in detail


def test_a_change_that_simd_causes_is_owned_up_to(diagnose):
    verdict, detail = diagnose("HomeSensitive")["same as direct"]
    assert verdict == "failed" and "simd changed it" in detail and "at step 3, in reward" in detail


def test_black_frames_are_warned_of_but_a_clock_or_a_lock_in_info_is_not(diagnose):
    found = diagnose("DarkAndTimed")
    assert found["black frames"] == ("warning", "frame was all black, every time")
    verdict, detail = found["same as direct"]
    assert verdict == "ok" and "but for info['clock']," in detail


def test_an_env_that_raises_fails_with_its_own_message(diagnose):
    verdict, detail = diagnose("Fragile")["run"]
    assert verdict == "failed" and "the gripper fell off" in detail


def test_a_misspelt_env_gets_a_suggestion(check):
    result = check("CartPol-v1")
    assert result.returncode == 1 and "Did you mean CartPole-v1" in result.stdout


def test_a_missing_simulator_gets_install_advice(check):
    result = check("rlbench/reach_target-state-v0")
    assert result.returncode == 1 and "CoppeliaSim" in result.stderr and "pip install" in result.stderr


def test_two_direct_runs_that_agree_by_chance_do_not_convict_simd():
    heads, tails = [("reset", {"observation": "heads"})], [("reset", {"observation": "tails"})]
    assert "not deterministic" in compare(tails, iter([heads, heads, tails]).__next__).detail


def test_the_scarcest_resource_decides_how_many_fit():
    instance = {"reserved_ram_bytes": 10**9, "ram_bytes": 10**8, "reserved_vram_bytes": 0, "vram_bytes": 8 * 10**8}
    gpus = [{"room_bytes": 15 * 10**8}, {"room_bytes": 17 * 10**8}]
    status = {"instance_room": 99, "memory": {"room_bytes": 10**10}, "gpus": gpus}
    assert _fit(instance, status) == (4, "VRAM at 800 MB each")
    assert _fit(instance, {**status, "gpus": []})[0] == 11
