"""From a new interpreter, with no daemon running, to the first reset of 8 HalfCheetahs."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.measuring import compare
from simd_client.daemons.address import DEFAULT_HOST, DEFAULT_PORT
from simd_client.daemons.autostart import listens

PROGRAM = """
import {library}

if __name__ == "__main__":
    envs = {library}.make_vec("HalfCheetah-v5", 8{options})
    envs.reset(seed=0)
    print("ready", flush=True)
    envs.close()
"""
CONTENDERS = {
    "AsyncVectorEnv, spawn": PROGRAM.format(library="gymnasium", options=', "async", {"context": "spawn"}'),
    "simd, starting its daemon": PROGRAM.format(library="simd_client", options=""),
}


def seconds_to_first_reset(program, folder):
    script = Path(folder, "train.py")
    script.write_text(program)
    environ = {name: value for name, value in os.environ.items() if not name.startswith("SIMD_")}
    started = time.perf_counter()
    trainer = subprocess.Popen(
        [sys.executable, script],
        cwd=folder,
        env={**environ, "XDG_STATE_HOME": folder},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    ready, seconds = trainer.stdout.readline(), time.perf_counter() - started
    errors = trainer.communicate()[1].decode()
    assert ready == b"ready\n", errors
    give_up = time.monotonic() + 30
    while list(Path(folder).glob("simd/*")):  # A daemon that is still stopping would slow the next contender.
        assert time.monotonic() < give_up, "the daemon outlived its program"
        time.sleep(0.05)
    return seconds


def cold_start(bench):
    if listens(DEFAULT_HOST, DEFAULT_PORT):
        print(f"\nNo cold start is measured: something listens on port {DEFAULT_PORT}, so no daemon would start.")
        return
    with tempfile.TemporaryDirectory() as folder:
        measures = {name: partial(seconds_to_first_reset, program, folder) for name, program in CONTENDERS.items()}
        for measure in measures.values():
            measure()  # Fills the page cache, and simd's note of which GL backend works.
        compare("From a cold start to the first reset of 8 x HalfCheetah-v5", "seconds", measures, min(bench.rounds, 5))


WORKS = (cold_start,)
