"""Runs what a built image declares, through `buildah run`. Arguments: the image, then the buildah command."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

import simd_client
from tests.support.waiting import wait_until

IMAGE, *BUILDAH = sys.argv[1:]


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def check_daemon(run, declared):
    health = [*run, *declared["Healthcheck"]["Test"][1:]]
    assert subprocess.run(health, capture_output=True).returncode == 1, "healthy without a daemon"
    container = subprocess.Popen([*run, *declared["Entrypoint"], *declared["Cmd"]])
    try:
        wait_until(lambda: subprocess.run(health, capture_output=True).returncode == 0, 300, "health")
        token = output(*run, "simd", "token")
        with simd_client.make("Reacher-v5", address="127.0.0.1:7463", token=token) as env:
            env.reset(seed=0)
            env.step(env.action_space.sample())
            assert env.unwrapped.simd_transport == "grpc"
            print(output(*run, "simd", "ps"))
        status = simd_client.Admin("127.0.0.1:7463", token).status()
        assert status["accounting"] == "polling"
        init = psutil.Process(status["daemon"]["pid"]).parent()
        assert init.name() == "tini" and init.uids().real != 0
        init.terminate()
        assert container.wait(60) == 0
    finally:
        container.terminate()


def main():
    output("ip", "link", "set", "lo", "up")
    declared = json.loads(output(*BUILDAH, "inspect", "--type=image", IMAGE))["Docker"]["config"]
    container = output(*BUILDAH, "from", "--pull-never", IMAGE)
    files = Path(output(*BUILDAH, "mount", container))
    run = [*BUILDAH, "run", "--isolation=chroot", container, "--"]
    subprocess.run([*run, *declared["Entrypoint"], "demo", "--out=/tmp/demo.png"], check=True)
    shutil.copy(files / "tmp/demo.png", "simd-demo.png")
    output(*run, "xvfb-run", "python3", "-c", "from ctypes import CDLL; assert CDLL('libX11.so.6').XOpenDisplay(None)")
    check_daemon(run, declared)
    print("All checks passed.")


if __name__ == "__main__":
    main()
