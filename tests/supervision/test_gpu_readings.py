"""Which cards the daemon may use and what it reads of them, against the stand-in for NVML."""

import json
import os
from pathlib import Path

import psutil
import pytest

from simd.host import gpu
from tests.supervision.standins import pynvml

MB = 10**6


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """This process has 300 MB on card 1."""
    monkeypatch.setattr(gpu, "pynvml", pynvml)
    monkeypatch.setenv("FAKE_NVML", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / f"{os.getpid()}.json").write_text(json.dumps({"gpu": 1, "bytes": 300 * MB}))
    return tmp_path


def own_vram(reading):
    return reading.vram_of([os.getpid()], proc=Path("/nowhere"))


@pytest.mark.parametrize(
    ("visible", "indices"),
    [
        *(("1", [1]), ("1, 0", [0, 1]), ("GPU-bbb", [1]), ("0,-1,1", [0]), ("7,1", [])),
        *(("", []), ("NoDevFiles", []), ("GPU-", []), ("MIG-1234", [])),
    ],
)
def test_only_the_cards_in_the_daemons_own_cuda_visible_devices_are_used(machine, monkeypatch, visible, indices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    reading = gpu.Nvml().read()
    assert [card.index for card in reading.gpus] == indices
    assert {*reading.withheld} == {0, 1} - {*indices}


@pytest.mark.parametrize(("fault", "usable"), [("lost-0", [1]), ("mig-0", [1]), ("unlisted-0", [0, 1])])
def test_one_failing_or_mig_card_does_not_spoil_the_other(machine, fault, usable):
    (machine / fault).touch()
    reading = gpu.Nvml().read()
    assert [card.index for card in reading.gpus] == usable
    assert own_vram(reading).bytes == 300 * MB


def test_another_users_process_that_proc_hides_spoils_nothing(machine, monkeypatch):
    (machine / "1.json").write_text(json.dumps({"gpu": 1, "bytes": MB}))
    monkeypatch.setattr(psutil, "pid_exists", lambda pid: pid != 1)
    monkeypatch.setattr(gpu, "_in_pid_namespace", lambda: True)
    assert own_vram(gpu.Nvml().read()).bytes == 300 * MB


@pytest.mark.parametrize(("in_container", "expected"), [(True, None), (False, 300 * MB)])
def test_a_pid_of_no_process_is_foreign_only_in_a_container(machine, monkeypatch, in_container, expected):
    (machine / f"{2**22}.json").write_text(json.dumps({"gpu": 0, "bytes": MB, "foreign": True}))
    monkeypatch.setattr(gpu, "_in_pid_namespace", lambda: in_container)
    assert own_vram(gpu.Nvml().read()).bytes == expected


def test_nvml_is_tried_again_after_a_failure(machine, monkeypatch):
    monkeypatch.setattr(gpu, "_RETRY_SECONDS", 0)
    nvml = gpu.Nvml()
    for _ in range(2):  # At the start, and later.
        (machine / "no-driver").touch()
        assert "no-driver" in own_vram(nvml.read()).why_unknown
        (machine / "no-driver").unlink()
        assert own_vram(nvml.read()).bytes == 300 * MB
