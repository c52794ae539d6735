"""Each check returns what it found, in a sentence, or raises. `make(**keywords)` gives an env that renders."""

import os
import signal
import statistics
import subprocess
import time
import warnings
from xml.etree import ElementTree

import gymnasium
import psutil

import simd_client
from tests.support.equality import assert_same
from tests.support.waiting import wait_until

ENV_ID, SIZE = "HalfCheetah-v5", {"width": 128, "height": 128}
MIB = 2**20


class CannotTell(Exception):
    """This host does not allow the check, for a reason that simd reports rightly."""


def local_env():
    return gymnasium.make(ENV_ID, render_mode="rgb_array", **SIZE)


def frames(env, steps=10, midway=lambda: None):
    env.reset(seed=0)
    env.action_space.seed(0)
    found = [env.render()]
    for step in range(steps):
        if step == steps // 2:
            midway()
        env.step(env.action_space.sample())
        found.append(env.render())
    return found


def renders(make, admin):
    with make() as env, local_env() as local:
        served, renderer = frames(env), admin.instance(env.instance_id)["renderer"]
        assert min(frame.std() for frame in served) > 10, "a frame is blank"
        assert_same(served, frames(local))
    return f"{len(served)} frames from {renderer} equal a local env's"


def _drawn(env, admin):
    env.reset(seed=0)
    env.render()

    def measured():
        instance = admin.instance(env.instance_id)
        return (instance["vram_bytes"] or instance["vram_unknown_reason"]) and instance

    instance = wait_until(measured)
    if instance["vram_bytes"] is None:
        raise CannotTell(instance["vram_unknown_reason"])
    return instance


def _by_nvidia_smi(pids):
    """Its XML is the one form that lists graphics processes too."""
    listed = ElementTree.fromstring(subprocess.run(["nvidia-smi", "-q", "-x"], capture_output=True, check=True).stdout)
    own = (entry for entry in listed.iter("process_info") if int(entry.findtext("pid")) in pids)
    return sum(int(entry.findtext("used_memory").split()[0]) for entry in own) * MIB


def vram_agrees(make, admin):
    with make() as env:
        worker = psutil.Process(_drawn(env, admin)["pid"])
        pids, seen = {process.pid for process in (worker, *worker.children(recursive=True))}, []

        def agree():
            seen[:] = admin.instance(env.instance_id)["vram_bytes"] / MIB, _by_nvidia_smi(pids) / MIB
            return abs(seen[0] - seen[1]) <= 2  # nvidia-smi rounds each process to a MiB.

        wait_until(agree, 10, lambda: "simd's {:.0f} MiB to equal nvidia-smi's {:.0f}".format(*seen))
    return "simd says {:.0f} MiB, and nvidia-smi {:.0f}".format(*seen)


def vram_limit_trips(make, admin):
    with make() as env:
        limit = _drawn(env, admin)["vram_bytes"] // 2
    try:
        with make(vram_limit=limit, vram=limit) as env:
            env.reset(seed=0)
            wait_until(lambda: env.render() is NotImplemented, 20, "the limit to end it")
    except (simd_client.MemoryLimitExceeded, simd_client.SpawnFailed) as error:
        assert "vram_limit" in str(error), error
        return str(error).splitlines()[0]


def replays_frames(make, admin):
    with make(on_crash="replay") as env, make() as unharmed, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        served = frames(env, midway=lambda: os.kill(admin.instance(env.instance_id)["pid"], signal.SIGKILL))
        assert_same(served, frames(unharmed))
    assert any("replayed" in str(warning.message) for warning in caught), "the kill went unnoticed"
    return f"{len(served)} frames, with a kill among them, equal those of a run with none"


def pixels_speed(make_vec, count, seconds=2.0, rounds=3):
    def with_pixels():
        return gymnasium.wrappers.AddRenderObservation(local_env())

    def rate(envs):
        began, steps = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            envs.step(envs.action_space.sample())
            steps += count
        return steps / (time.perf_counter() - began)

    pair = make_vec(with_pixels, count), gymnasium.vector.AsyncVectorEnv([with_pixels] * count, context="spawn")
    try:
        for envs in pair:
            envs.reset(seed=0)
        ours, theirs = map(statistics.median, zip(*[list(map(rate, pair)) for _ in range(rounds)]))
    finally:
        for envs in pair:
            envs.close()
    return f"{count} envs at 128²: {ours:,.0f} steps a second, {ours / theirs:.2f} times AsyncVectorEnv's {theirs:,.0f}"
