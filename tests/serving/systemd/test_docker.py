"""What can be checked without building. scripts/check-image builds the image and runs it."""

import json
import os
import re
import subprocess
import sys

import pytest
import trustme
import yaml

from tests.support.daemon import ROOT

DOCKER = ROOT / "docker"


def instruction(name):
    text = (DOCKER / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{name} (.*)", text, re.MULTILINE)[-1]


def test_hadolint_finds_nothing():
    command = [ROOT / ".venv/bin/hadolint", "--failure-threshold=style", *DOCKER.glob("Dockerfile*")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("tls", [False, True])
def test_the_health_check_follows_the_daemon_whatever_the_proxy(start_daemon, tmp_path, tls):
    certificate = tmp_path / "server.pem"
    trustme.CA().issue_cert("lab.test").private_key_and_cert_chain_pem.write_to_path(certificate)
    daemon = start_daemon({"server": {"tls_certificate": str(certificate)}} if tls else {})
    command = json.loads(instruction("HEALTHCHECK").partition("CMD")[2].replace("7463", str(daemon.port)))
    no_proxy_there = f"http://127.0.0.1:{daemon.grpc_port}"
    environ = {**os.environ, "http_proxy": no_proxy_there, "https_proxy": no_proxy_there}
    assert subprocess.run(command, env=environ).returncode == 0
    daemon.stop()
    assert subprocess.run(command, env=environ).returncode == 1


def test_nvidias_vendor_file_is_in_the_image_and_harmless_without_the_driver(tmp_path):
    vendors = "/usr/share/glvnd/egl_vendor.d"
    text, target = re.fullmatch(r"echo '(.*)' +> (\S+)", instruction("RUN")).groups()
    assert target == f"{vendors}/10_nvidia.json"
    (tmp_path / "10_nvidia.json").write_text(text)
    assert json.loads(text)["ICD"]["library_path"] == "libEGL_nvidia.so.0"
    code = "from simd.worker import gl; assert gl.describe_devices()"
    environ = {**os.environ, "__EGL_VENDOR_LIBRARY_DIRS": f"{tmp_path}:{vendors}"}
    subprocess.run([sys.executable, "-c", code], env=environ, check=True)


def test_compose_publishes_the_images_ports_on_loopback_only():
    service = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["simd"]
    assert service["ports"] == [f"127.0.0.1:{port}:{port}" for port in instruction("EXPOSE").split()]


def test_the_example_config_names_only_paths_that_compose_mounts():
    services = [yaml.safe_load(path.read_text())["services"]["simd"] for path in DOCKER.glob("compose.*.yaml")]
    mounts = tuple(volume.split(":")[-2] for service in services for volume in service.get("volumes", []))
    paths = re.findall(r'"(/[^"]+)"', (DOCKER / "config/simd.toml").read_text())
    assert paths and all(path.startswith(mounts) for path in paths)
