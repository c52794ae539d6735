import os
import re
import subprocess
import sys
import zipfile

import pytest

from simd.config import loader
from simd.simulators.launchers import ENV_TYPES
from tests.support.daemon import ROOT, SIMD


def run(*command, **environ):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env={**os.environ, **environ})


def install(*arguments, **environ):
    result = run(*SIMD, "install-service", *arguments, **environ)
    assert result.returncode == 0, result.stderr
    return result


def verify(unit, tmp_path, *scope):
    result = run("systemd-analyze", *scope, "verify", "--recursive-errors=no", unit, XDG_RUNTIME_DIR=str(tmp_path))
    return result.returncode, result.stdout + result.stderr


def exposure(unit):
    report = run("systemd-analyze", "security", "--offline=true", unit)
    return float(re.search(r"Overall exposure level for \S+: ([\d.]+)", report.stdout + report.stderr)[1])


@pytest.fixture(scope="module")
def system_unit(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    install("--root", root)
    return root / "etc/systemd/system/simd.service"


def test_the_system_unit_is_valid(system_unit, tmp_path):
    assert verify(system_unit, tmp_path) == (0, "")
    misspelt = tmp_path / "simd.service"
    misspelt.write_text(system_unit.read_text().replace("OOMPolicy", "OomPolicy"))
    assert verify(misspelt, tmp_path)[0] != 0


def test_the_units_are_hardened(system_unit):
    assert exposure(system_unit) <= 4.0
    assert exposure(ROOT / "systemd/simd-user.service") <= 7.0


def test_sysusers_makes_the_user_and_groups_that_the_unit_names(system_unit):
    root = system_unit.parents[3]
    result = run("systemd-sysusers", "--dry-run", f"--root={root}")
    assert result.returncode == 0
    assert sorted(re.findall(r"Creating (?:group|user) '(\w+)'", result.stderr)) == ["render", "simd", "simd", "video"]


def test_the_user_unit_is_valid_and_runs_this_install(tmp_path):
    home = tmp_path / "100% mine"
    printed = install("--user", XDG_CONFIG_HOME=str(home)).stdout
    assert "systemctl --user enable --now simd" in printed and "sudo" not in printed
    unit = home / "systemd/user/simd.service"
    assert verify(unit, tmp_path, "--user") == (0, "")
    assert f'Environment="SIMD_CONFIG={tmp_path}/100%% mine/simd/simd.toml"' in unit.read_text()
    command = re.search(r"^ExecStart=(.*)", unit.read_text(), re.MULTILINE)[1].split()
    assert command[0].startswith(sys.prefix)
    assert run(*command, "--check", SIMD_CONFIG=str(home / "simd/simd.toml")).returncode == 0


def test_installing_again_loses_no_edit(tmp_path):
    unit, config = tmp_path / "etc/systemd/system/simd.service", tmp_path / "etc/simd/simd.toml"
    install("--root", tmp_path)
    fresh = unit.read_text()
    config.write_text("restrict = true\n")
    for edit in ("first", "second"):
        unit.write_text(edit)
        install("--root", tmp_path)
    assert (unit.read_text(), config.read_text()) == (fresh, "restrict = true\n")
    assert sorted(path.read_text() for path in unit.parent.glob("*~")) == ["first", "second"]


def test_a_config_that_is_bad_is_refused_and_one_out_of_reach_is_warned_of(tmp_path):
    config, root = tmp_path / "lab.toml", tmp_path / "root"
    config.write_text("restrikt = true")
    refused = run(*SIMD, "install-service", "--root", root, "--config", config)
    assert refused.returncode == 1 and "did you mean 'restrict'" in refused.stderr and not root.exists()
    config.write_text("restrict = true")
    warnings = install("--root", root, "--config", config).stderr
    assert "will not start" in warnings and str(tmp_path.parents[1]) in warnings
    assert f"SIMD_CONFIG={config}\n" in (root / "etc/systemd/system/simd.service").read_text()
    assert not (root / "etc/simd").exists()


@pytest.mark.parametrize("scope", [[], ["--user"]])
def test_installing_again_keeps_the_earlier_config(tmp_path, scope):
    config, root = tmp_path / "our 100% lab.toml", tmp_path / "root"
    config.write_text("restrict = true")
    install("--root", root, "--config", config, *scope)
    (unit,) = root.rglob("simd.service")
    before = unit.read_text()
    assert f"Kept the config {config}" in install("--root", root, *scope).stdout
    assert unit.read_text() == before and not list(root.rglob("simd.toml"))


def test_the_wheel_carries_the_units(tmp_path, system_unit):
    built = run(ROOT / ".venv/bin/uv", "build", "--wheel", "--out-dir", tmp_path, ROOT)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    command = [*SIMD, "install-service", "--root", tmp_path]
    subprocess.run(command, cwd=tmp_path / "site", check=True, capture_output=True)
    assert (tmp_path / "site/simd/units/simd.service").exists()
    assert (tmp_path / "etc/systemd/system/simd.service").read_text() == system_unit.read_text()


@pytest.mark.parametrize("example", ["systemd/simd.toml", "docker/config/simd.toml"])
def test_an_example_config_is_valid_with_every_setting_turned_on(example, tmp_path):
    assert loader.load(ROOT / example, ENV_TYPES).envs == {}
    path = tmp_path / "simd.toml"
    path.write_text(re.sub(r"^#(?=\S)", "", (ROOT / example).read_text(), flags=re.MULTILINE))
    assert {"parkour", "reach"} <= set(loader.load(path, ENV_TYPES).envs)
