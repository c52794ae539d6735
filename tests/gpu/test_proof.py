"""The GPU proof, as far as Mesa allows, so that it does not first run on someone's card."""

import subprocess
import sys

import pytest

from simd.host.gpu import Nvml
from tests.support.daemon import ROOT


def prove(tmp_path, *args):
    command = [sys.executable, "-m", "tests.gpu", f"--report={tmp_path}/report.md", *args]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.skipif(bool(Nvml().read().gpus), reason="this host has a GPU")
def test_without_a_card_it_says_so_and_fails(tmp_path):
    run = prove(tmp_path)
    assert run.returncode == 1 and "no NVIDIA GPU" in run.stderr and not list(tmp_path.iterdir())


@pytest.mark.proof
def test_all_but_its_vram_checks_pass_in_software(tmp_path):
    run = prove(tmp_path, "--software", "--seconds=0.05")
    report = (tmp_path / "report.md").read_text("utf-8")
    assert run.returncode == 0 and report.count("| passed |") >= 3, run.stdout + run.stderr
