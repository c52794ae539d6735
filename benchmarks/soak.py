"""25 instances under random kills, stops and leaks: python -m benchmarks.soak

It fails on a wrong transition, a hang, a leftover, or a daemon that grows.
"""

import argparse
import collections
import contextlib
import faulthandler
import random
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import simd
import simd_client

LEDGER = {
    "id": "benchmarks.envs:Ledger-v0",
    "step_timeout": 2,
    "reset_timeout": 2,
    "recycle_above": "60MB",
    "memory_limit": "120MB",
}
LONGEST_STEP_SECONDS = 60


def train(envs, until, tally):
    """Checks every transition against what the actions imply."""
    generator, count = np.random.default_rng(0), envs.num_envs
    expected, over = envs.reset()[0], np.zeros(count, bool)
    while time.monotonic() < until:
        actions, started = generator.integers(1000, size=count), time.monotonic()
        observations, rewards, terminated, truncated, infos = envs.step(actions)
        assert time.monotonic() - started < LONGEST_STEP_SECONDS
        stepped = ~over & ~truncated
        expected[over] = 0
        expected[stepped] += np.stack([np.ones(count), actions], 1)[stepped]
        assert (observations == expected).all() and (rewards == actions * stepped).all(), (observations, expected)
        assert (terminated == (stepped & (expected[:, 0] >= 40))).all()
        over = terminated | truncated
        tally.update(filter(None, infos.get("simd", {}).get("reason", [])))
        tally["transitions"] += int(stepped.sum())


def do_harm(admin, choose):
    instance = choose([instance for instance in admin.instances() if instance["state"] == "attached"] or [None])
    with contextlib.suppress(psutil.Error, OSError, TypeError):  # It may have just ended.
        worker, harm = psutil.Process(instance["pid"]), choose(["kill", "kill the keeper", "stop", "leak", "leak"])
        if harm == "leak":
            for folder in Path(admin.status()["daemon"]["socket"]).parents[1].glob("scratch/*/tmp"):
                if choose(range(25)) == 0:
                    (folder / "leak").touch()
        elif harm == "kill the keeper":
            worker.parent().kill()
        else:
            worker.send_signal(signal.SIGKILL if harm == "kill" else signal.SIGSTOP)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    seconds = parser.parse_args().seconds
    faulthandler.dump_traceback_later(seconds + 2 * LONGEST_STEP_SECONDS, exit=True)
    warnings.simplefilter("ignore", simd_client.SimdWarning)
    choose, tallies, sizes, seen = random.Random(0).choice, [collections.Counter() for _ in range(2)], [], set()
    with simd.local({"envs": {"ledger": LEDGER}}) as daemon:
        admin, process = simd_client.Admin(daemon.address), psutil.Process(daemon.pid)
        options = {"address": daemon.address, "on_crash": "truncate"}
        vectors = [simd_client.make_vec("ledger", n, transport=t, **options) for n, t in ((13, "local"), (12, "grpc"))]
        until = time.monotonic() + seconds
        with ThreadPoolExecutor(2) as pool:
            trainers = [pool.submit(train, envs, until, tally) for envs, tally in zip(vectors, tallies)]
            while not any(trainer.done() for trainer in trainers):
                time.sleep(1)
                sizes.append((process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()))
                seen.update(process.children(recursive=True))
                do_harm(admin, choose)
        for trainer, envs in zip(trainers, vectors):
            trainer.result()
            envs.close()
        folder, give_up = daemon.log_file.parent, time.monotonic() + 5
        while list(folder.glob("scratch/*")):  # A worker that was stopped last uses up its stop_timeout.
            assert time.monotonic() < give_up, "a private folder was left behind"
            time.sleep(0.1)
        _, failed, traceback = daemon.log_file.read_text().partition("Traceback")
        assert not failed, traceback[:3000]
    assert not folder.exists() and not psutil.wait_procs(seen, 5)[1], "something was left behind"
    print(dict(tallies[0] + tallies[1]))
    _, early, _, late = (np.median(part, axis=0) for part in np.array_split(sizes, 4))
    for name, before, after in zip(("MB", "threads", "descriptors"), early, late):
        print(f"daemon {name}: {before:.0f} in the second quarter, {after:.0f} in the last")
        assert after <= before * 1.05 + 3


if __name__ == "__main__":
    main()
