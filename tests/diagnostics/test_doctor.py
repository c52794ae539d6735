import json
import os
import subprocess

import pytest
import tomli_w

from simd.diagnostics.doctor import _gpus
from simd.host.gpu import Gpu, GpuReading, Nvml
from tests.launchers.webots import stand_in
from tests.launchers.webots.support import entry
from tests.support.daemon import ENVS, SIMD


@pytest.fixture
def doctor(tmp_path):
    def run(*args, envs=None, **environ):
        (tmp_path / "simd.toml").write_text(tomli_w.dumps({"defaults": {"path": str(ENVS)}, "envs": envs or {}}))
        environ = {**os.environ, "XDG_STATE_HOME": str(tmp_path / "state"), "COPPELIASIM_ROOT": "", **environ}
        command = [*SIMD, "doctor", *args, "--config", str(tmp_path / "simd.toml")]
        result = subprocess.run(command, env=environ, capture_output=True, text=True, cwd=tmp_path)
        assert result.stderr == "" and not list(tmp_path.glob("state/simd/*"))
        return result

    return run


def findings_of(result):
    return {finding["subject"]: finding for finding in json.loads(result.stdout)["findings"]}


def test_what_is_missing_but_not_asked_for_gets_a_remedy_and_is_no_failure(doctor):
    result = doctor("--json", PATH="/nowhere", __EGL_VENDOR_LIBRARY_FILENAMES="/nowhere")
    found = findings_of(result)
    assert result.returncode == 0
    assert found["simulator mujoco"]["verdict"] == found["worker"]["verdict"] == "ok"
    for subject, command in (("simulator rlbench", "pip install"), ("Xvfb", "install xvfb"), ("GL egl", "libegl1")):
        assert found[subject]["verdict"] == "absent" and command in found[subject]["remedy"]


def test_each_configured_env_is_started_and_each_failure_has_its_cause(doctor, tmp_path):
    home = stand_in.install(tmp_path / "webots", "R2022a")
    envs = {
        "good": {"id": "probes:Counter-v0"},
        "beacon": entry(home),
        "no-world": entry(home, world="lost.wbt"),
        "no-python": {"id": "CartPole-v1", "python": "/nowhere/python"},
        "no-package": {"id": "absent_package:Thing-v0"},
    }
    result = doctor("--json", envs=envs)
    found = findings_of(result)
    assert result.returncode == 1
    assert found["simulator webots"]["detail"] == f"Webots R2022a is in {home}"
    assert "drew a test frame" in found["GL egl"]["detail"]
    assert [found[f"env {name}"]["verdict"] for name in envs] == ["ok", "ok", "failed", "failed", "failed"]
    assert "started and reset" in found["env beacon"]["detail"]
    assert "lost.wbt: No such file" in found["env no-world"]["detail"]
    assert "/nowhere/python does not exist" in found["env no-python"]["detail"]
    assert "pip install absent_package" in found["env no-package"]["detail"]


def test_a_host_where_no_worker_runs_is_not_called_fine(doctor, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'boot.py' in str(sys.orig_argv): sys.modules['mmap'] = None"
    )
    result = doctor("--json", "--quick", PYTHONPATH=str(tmp_path))
    worker = findings_of(result)["worker"]
    assert result.returncode == 1 and worker["verdict"] == "failed" and "mmap" in worker["detail"]


def test_quick_starts_no_env(doctor):
    result = doctor("--quick", envs={"unbuildable": {"id": "absent_package:Thing-v0"}})
    assert result.returncode == 0
    assert result.stdout.splitlines()[-1].split()[:3] == ["ok", "env", "unbuildable"]
    assert "it was not started" in result.stdout


def test_each_gpu_is_listed_with_why_its_vram_cannot_be_told(monkeypatch):
    reading = GpuReading([Gpu(0, "RTX 4090", "GPU-1", None, 24 * 10**9, 20 * 10**9)], "foreign ids; try --pid=host")
    monkeypatch.setattr(Nvml, "read", lambda self: reading)
    card, vram, *_ = _gpus()
    assert (card.subject, card.verdict) == ("GPU 0", "ok") and "RTX 4090, 20" in card.detail
    assert vram.verdict == "warning" and "--pid=host" in vram.detail
