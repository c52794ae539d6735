"""How much Python the client runs for a step, which noise cannot move, and what an odd info costs it."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces

from benchmarks.measuring import compare, rate
from simd_client.core.even_steps import EvenSteps
from simd_client.wire import ops
from simd_client.wire.columns import Block, join_alike

RELEASE = "c280930"
_COUNTER = """
import sys
import simd, simd_client

def trace(frame, event, _):
    global count
    frame.f_trace_opcodes = True
    count += event == "opcode"
    return trace

with simd.local() as daemon:
    for keywords in ({}, {"envs_per_process": 4}, {"on_crash": "replay"}, {"transport": "grpc"}):
        with simd_client.make_vec("HalfCheetah-v5", 8, address=daemon.address, **keywords) as envs:
            envs.reset(seed=0)
            actions, counts = envs.action_space.sample(), []
            for _ in range(101):
                count = 0
                sys.settrace(trace)
                envs.step(actions)
                sys.settrace(None)
                counts.append(count)
        print(f"{keywords or 'the defaults'};{sorted(counts)[50]}")
"""


def _count(root):
    environ = {**os.environ, "PYTHONPATH": f"{root}:{root}/clients"}
    lines = subprocess.check_output([sys.executable, "-c", _COUNTER], cwd=root, env=environ, text=True).splitlines()
    return {name: int(count) for name, count in (line.split(";") for line in lines)}


def bytecode(bench):
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", RELEASE, "simd", "clients"], cwd=root)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        before, now = _count(release), _count(root)
    print(f"\nThe caller's bytecodes for a step of 8 x HalfCheetah-v5\n  {'':40}{RELEASE:>10}{'now':>10}   ratio")
    for name, count in now.items():
        print(f"  {name:40}{before[name]:>10,}{count:>10,}{count / before[name]:>8.2f}")


def odd_info(bench):
    info = dict.fromkeys(("x_position", "x_velocity", "reward_forward", "reward_ctrl"), np.float64(1))
    even = EvenSteps(spaces.Box(-1, 1, (17,), np.float64), tuple(range(64)))

    def batches(odd_row):
        infos = [{**info, "note": "fell"} if row == odd_row else info for row in range(64)]
        rows = [Block.of(ops.STEPPED, row, (np.zeros(17), 1.0, False, False, own)) for row, own in enumerate(infos)]
        blocks = join_alike(sorted(rows, key=lambda block: block.layout))
        return functools.partial(rate, lambda: bool(even.read(blocks)), bench.seconds)

    measures = {"numbers only": batches(None), "one text info": batches(40)}
    compare("Batching the results of 64 envs", "batches/s", measures, bench.rounds)


WORKS = (bytecode, odd_info)
