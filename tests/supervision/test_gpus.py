"""GPU logic against stand-ins for NVML and EGL, and against a real card where there is one."""

import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import simd_client
from simd.host.gpu import Nvml, drm_bytes
from simd.worker.gl import CHOSEN_BY_SIMD
from tests.gpu import checks
from tests.support.daemon import ENVS, Daemon
from tests.support.waiting import wait_until

STANDINS = Path(__file__).parent / "standins"
MB = 10**6
REAL_GPUS = Nvml().read().gpus


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return tmp_path_factory.mktemp("nvml")


@pytest.fixture
def nvml(machine, daemon):
    yield machine
    for instance in daemon.admin.instances():
        daemon.admin.kill(instance["id"])
    for path in filter(Path.is_file, machine.iterdir()):
        path.unlink()
    wait_until(lambda: [gpu["free_bytes"] for gpu in daemon.admin.status()["gpus"]] == [8000 * MB] * 2)


def two_cards(folder, **environ):
    env = {"factory": "gpu_users:Renderer", "path": [str(ENVS), str(STANDINS)]}
    env["python"] = str(STANDINS / "python-with-two-cards")
    own = {"PYTHONPATH": str(STANDINS), "FAKE_NVML": str(folder), "XDG_CACHE_HOME": str(folder / "cache")}
    return {
        "config": {"envs": {"renderer": env, "late": {**env, "factory": "gpu_users:LateRenderer"}}},
        "environ": {**own, "REAL_PYTHON": sys.executable, **environ},
    }


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory, machine):
    with Daemon(tmp_path_factory.mktemp("d"), **two_cards(machine, CUDA_VISIBLE_DEVICES="0,1")) as daemon:
        yield daemon


def test_the_gpu_proofs_vram_checks_pass_on_the_stand_ins(daemon, nvml, monkeypatch):
    monkeypatch.setenv("PATH", f"{STANDINS}:{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_NVML", str(nvml))
    make = functools.partial(daemon.make, "renderer")
    assert checks.vram_agrees(make, daemon.admin) == "simd says 48 MiB, and nvidia-smi 47"
    assert "over its vram_limit of 25" in checks.vram_limit_trips(make, daemon.admin)


def test_a_named_gpu_maps_to_the_egl_device_of_that_card(daemon):
    for gpu, egl_device, name in ((1, "0", "Card B"), ("GPU-aaaaaaaa", "1", "Card A")):
        with daemon.make("renderer", gpu=gpu) as env:
            assert env.environ()["MUJOCO_EGL_DEVICE_ID"] == egl_device
            assert daemon.admin.instance(env.instance_id)["gpu_name"] == name
    with pytest.raises(simd_client.SpawnFailed, match=r"no GPU 9.*0 \(Card A\), 1 \(Card B\)"):
        daemon.make("renderer", gpu=9)


@pytest.mark.parametrize("library", [*filter(importlib.util.find_spec, ("mujoco", "dm_control", "robosuite"))])
def test_each_library_opens_the_chosen_device_though_cuda_numbers_it_otherwise(library):
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": "GPU-aaaa", "MUJOCO_EGL_DEVICE_ID": "1", CHOSEN_BY_SIMD: "1"}
    code = f"import runpy; runpy.run_path({str(STANDINS / 'which_card.py')!r})"
    output = subprocess.check_output([sys.executable, "-c", code, library], env=environ, text=True)
    assert output.split()[-2:] == ["A", "GPU-aaaa"]


def test_a_job_keeps_to_its_card_and_pays_once_for_finding_it_broken(start_daemon, tmp_path):
    (tmp_path / "broken-1").touch()
    daemon = start_daemon(**two_cards(tmp_path, CUDA_VISIBLE_DEVICES="0"))
    for _ in range(2):
        with daemon.make("renderer") as env:
            assert (env.environ()["CUDA_VISIBLE_DEVICES"], env.environ()["MUJOCO_EGL_DEVICE_ID"]) == (
                "GPU-aaaaaaaa",
                "2",
            )
    assert (tmp_path / "draws").read_text() == "12"
    with pytest.raises(
        simd_client.SpawnFailed, match=r"GPU 1 cannot be used: .*CUDA_VISIBLE_DEVICES.* has 0 \(Card A\)"
    ):
        daemon.make("renderer", gpu=1)


def test_gpu_none_draws_in_software_even_where_only_egl_works(daemon):
    with daemon.make("renderer", gpu="none", lands_on=0, start_mb=0) as env:
        assert (env.environ()["MUJOCO_EGL_DEVICE_ID"], env.environ()["LIBGL_ALWAYS_SOFTWARE"]) == ("2", "1")


def test_an_env_that_reaches_a_card_despite_gpu_none_is_ended(daemon):
    with daemon.make("late", gpu="none", lands_on=0, render_mode="rgb_array") as env:
        env.reset()
        with contextlib.suppress(simd_client.SimdError):
            env.render()
        ending = daemon.wait_for(env.instance_id, state="failed")["last_exit"]
        assert "asked for gpu = 'none', but renders on Card" in ending["message"]


def test_vram_is_reserved_for_a_first_frame_and_learned_from_it_in_any_episode(daemon):
    with daemon.make("late", render_mode="rgb_array") as env:
        assert daemon.admin.instance(env.instance_id)["reserved_vram_bytes"] == 200 * MB
        for _ in range(5):
            env.reset()
        env.render()
        daemon.wait_for(env.instance_id, reserved_vram_bytes=550 * MB)


def test_a_card_of_unknown_size_has_no_room_and_one_that_lists_nothing_is_not_empty(daemon, nvml):
    for fault in ("sizeless-0", "unlisted-0"):
        (nvml / fault).touch()
    wait_until(lambda: daemon.admin.status()["gpus"][0]["total_bytes"] is None)
    blind, seen = daemon.admin.spawn("renderer", gpu=0, vram=0) + daemon.admin.spawn("renderer", vram="1GB")
    assert (seen["gpu"], seen["vram_bytes"]) == (1, 50 * MB)
    assert blind["vram_bytes"] is None and "NVML failed on GPU 0" in blind["vram_unknown_reason"]
    with pytest.raises(simd_client.NoCapacity, match=r"unknown on GPU 0.*resources\.vram"):
        daemon.admin.spawn("renderer", gpu=0, vram="1GB")


def test_instances_go_where_there_is_most_room_and_no_further(daemon, nvml):
    (nvml / "1.json").write_text(json.dumps({"gpu": 0, "bytes": 4500 * MB}))
    wait_until(lambda: daemon.admin.status()["gpus"][0]["room_bytes"] == 3500 * MB)
    sizes = {"vram": "3GB", "memory": "50MB", "start_mb": 3000}
    assert [instance["gpu"] for instance in daemon.admin.spawn("renderer", 3, **sizes)] == [1, 1, 0]
    with pytest.raises(simd_client.NoCapacity, match=r"3 GB of VRAM.*2 GB on GPU 1.*9 GB by 3 x renderer"):
        daemon.admin.spawn("renderer", **sizes)


def test_vram_is_learned_and_a_process_in_both_lists_counts_once(daemon):
    before = len(daemon.admin.instances(all=True))
    with pytest.raises(simd_client.NoCapacity, match="VRAM"):
        daemon.admin.spawn("renderer", 5, start_mb=3100)
    assert len(daemon.admin.instances(all=True)) == before + 1
    (instance,) = daemon.admin.spawn("renderer", start_mb=300, lists="graphics compute")
    assert instance["vram_bytes"] == 300 * MB
    assert daemon.admin.spawn("renderer", start_mb=200, lists="mps", gpu=0)[0]["vram_bytes"] == 200 * MB


def test_a_childs_vram_leak_is_charged_and_mended_between_episodes(daemon, transport):
    with daemon.make("renderer", leak_mb=50, recycle_above="500MB", transport=transport) as env:
        notes = []
        for _ in range(15):
            notes.append(env.reset()[1].get("simd"))
            assert env.step(0)[2]
        assert [index for index, note in enumerate(notes) if note] == [10]
        assert "550 MB of VRAM" in notes[10]["message"]
        daemon.wait_for(env.instance_id, vram_bytes=300 * MB, generation=2)
        wait_until(lambda: min(gpu["free_bytes"] for gpu in daemon.admin.status()["gpus"]) == 7700 * MB)


def test_an_instance_over_its_vram_limit_is_killed_and_told_so(daemon):
    with daemon.make("renderer", vram_limit="500MB") as env:
        env.reset()
        env.take(600)
        daemon.wait_for(env.instance_id, generation=2)
        with pytest.raises(simd_client.MemoryLimitExceeded, match="600 MB of VRAM, over its vram_limit of 500 MB"):
            env.step(0)


def test_foreign_pids_make_vram_unknown_and_kill_nothing(daemon, nvml):
    (nvml / "99999999.json").write_text(json.dumps({"gpu": 0, "bytes": MB, "foreign": True}))
    with daemon.make("renderer", start_mb=900, vram_limit="500MB") as env:
        wait_until(lambda: daemon.admin.instance(env.instance_id)["cpu_percent"] is not None)
        instance = daemon.admin.instance(env.instance_id)
        assert (instance["vram_bytes"], instance["generation"]) == (None, 1)
        assert "container" in instance["vram_unknown_reason"] and "unknown" in daemon.cli("ps").stdout


def test_a_process_listed_without_its_memory_is_unknown(daemon):
    (instance,) = daemon.admin.spawn("renderer", start_mb=None)
    assert instance["vram_bytes"] is None and "not its memory" in instance["vram_unknown_reason"]


def test_landing_on_another_card_than_the_one_asked_for_is_an_error(daemon):
    (instance,) = daemon.admin.spawn("renderer", gpu=1, start_mb=0, lands_on=0)
    assert (
        "meant for GPU 1, but runs on GPU 0" in daemon.wait_for(instance["id"], state="failed")["last_exit"]["message"]
    )


def test_drm_memory_counts_each_client_and_region_once(tmp_path):
    amd = "drm-pdev: 0000:03:00.0\ndrm-client-id: 7\ndrm-memory-vram: 2 MiB\ndrm-resident-vram: 2 MiB\n"
    amd += "drm-resident-gtt: 9 MiB\ndrm-total-vram: 9 MiB\n"
    xe = "drm-pdev: 0000:04:00.0\ndrm-client-id: 7\ndrm-resident-vram0: 1024 KiB\ndrm-total-cycles-rcs: 99\n"
    for pid, fd, text in ((1, 3, amd), (1, 4, amd), (2, 3, amd), (2, 5, xe), (3, 3, "drm-client-id: 9\n")):
        for folder in ("fd", "fdinfo"):
            (tmp_path / str(pid) / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{pid}/fd/{fd}").symlink_to("/dev/dri/renderD128")
        (tmp_path / f"{pid}/fdinfo/{fd}").write_text(text)
    assert drm_bytes([1, 2, 3], tmp_path) == 3 * 2**20
    assert drm_bytes([3], tmp_path) is None


@pytest.mark.skipif(bool(REAL_GPUS) or Path("/dev/dri").exists(), reason="this host has a GPU")
def test_asking_for_a_gpu_and_getting_software_is_an_error(start_daemon):
    daemon = start_daemon()
    with pytest.raises(simd_client.SpawnFailed, match="renders in software, with llvmpipe"):
        daemon.make("Reacher-v5", render_mode="rgb_array", gpu="any")
    with daemon.make("Reacher-v5", render_mode="rgb_array", gpu="auto") as env:
        instance = daemon.admin.instance(env.instance_id)
        assert "llvmpipe" in instance["renderer"] and instance["vram_bytes"] is None
        assert "llvmpipe" in daemon.cli("status").stdout


@pytest.mark.skipif(not REAL_GPUS, reason="this host has no NVIDIA GPU")
def test_a_real_gpu_renders_and_its_vram_is_measured(start_daemon):
    daemon = start_daemon()
    for gpu in REAL_GPUS:
        with daemon.make("Reacher-v5", render_mode="rgb_array", gpu=gpu.index) as env:
            env.reset()
            assert env.render().mean() > 10
            wait_until(lambda: (i := daemon.admin.instance(env.instance_id))["vram_bytes"] or i["vram_unknown_reason"])
            instance = daemon.admin.instance(env.instance_id)
            assert instance["gpu"] == gpu.index and "NVIDIA" in instance["renderer"]
