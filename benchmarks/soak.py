"""Vector envs under seeded faults, each transition compared with a run that had none: python -m benchmarks.soak

It fails on a transition that is lost or wrong, a hang, a leftover, or a daemon that grows.
"""

import argparse
import collections
import contextlib
import faulthandler
import functools
import itertools
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
from gymnasium.vector import SyncVectorEnv
from tqdm import tqdm

import simd_client
from benchmarks.soak_env import LEAK_SIGNAL, Tally
from simd.worker.building.build import construct, load
from tests.support.daemon import ENVS, ROOT, Daemon, is_running
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

# Of a thousand faults. A stop takes a whole step_timeout, and a new daemon over a second.
SHARES = {
    "kill": 430,
    "keeper kill": 150,
    "operator restart": 150,
    "cut": 232,
    "leak": 20,
    "stop": 15,
    "daemon restart": 1,
    "daemon kill": 2,
}
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "leak": LEAK_SIGNAL}
TALLY = {"factory": "benchmarks.soak_env:make", "step_timeout": 2, "reset_timeout": 2, "memory_limit": "90MB"}
TALLY.update(gl="none", stop_timeout=3)  # A stopped worker holds up its daemon's restart for that long.
# Envs that carry state from one episode to the next, with no hooks. Each has a lane, and is recycled too.
STACKS = [f"stacks:{name}" for name in ("sparse_rewards", "cleanrl", "atari", "atari_of_gymnasium", "control")]
STACKS += ["homemade:Scenes", "homemade:Torch", "stacks:Dreamers", "stacks:rendered_alike"]
# These use global generators or GL, so neither they nor their oracles can share a process.
ALONE = STACKS[-3:]
CONFIG = {
    "defaults": {"path": str(ROOT)},
    "envs": {
        "tally": TALLY,
        "recycled": {**TALLY, "recycle_above": "55MB"},
        **{name.partition(":")[2]: {"factory": name} for name in STACKS},
    },
}
STACKS_SHARE = 0.15
"""Of the faults that another lane gets. Their processes take longer to start."""
ENVS_IN_A_LANE = 3
HANG_SECONDS = 60


class Lane(threading.Thread):
    """One vector env, the same envs run locally, and the faults that it is to suffer."""

    def __init__(self, daemon, restarting, seed, transport, envs_per_process, first_ready, stack=None):
        super().__init__(daemon=True)
        self.host, self.restarting, self.seed, self.first_ready = daemon, restarting, seed, first_ready
        self.random, self.plan, self.tally = random.Random(seed), [], collections.Counter()
        self.error, self.progressed_at, self.doomed = None, time.monotonic(), set()
        mode, env = self.random.choice(["NextStep", "SameStep"]), "recycled" if seed % 3 == 0 else "tally"
        keywords = {"transport": transport, "envs_per_process": envs_per_process, "autoreset_mode": mode}
        if stack:
            env = stack.partition(":")[2]
            keywords.update(recycle_after_episodes=40, envs_per_process=1 if stack in ALONE else envs_per_process)
        self.stack, self.size = stack, 1 if stack in ALONE else ENVS_IN_A_LANE
        self.name = f"{env} {keywords}{' first-ready' * first_ready}"
        self.proxies = [Proxy(daemon.port), Proxy(daemon.grpc_port)] if transport == "grpc" else []
        keywords.update(zip(("address", "grpc_address"), (proxy.address for proxy in self.proxies)))
        self.envs = daemon.make_vec(env, self.size, on_crash="replay", **keywords)
        if stack in ALONE:
            self.oracles = [daemon.make_vec(env, 1, autoreset_mode=mode)]
        else:
            make = functools.partial(construct, load(stack), {}) if stack else Tally
            self.oracles = [SyncVectorEnv([make], autoreset_mode=mode) for _ in range(self.size)]
        self.actions = self.envs.single_action_space
        self.actions.seed(seed)
        self.expected = {}

    @property
    def load(self):
        return len(self.plan) / (STACKS_SHARE if self.stack else 1)

    def can_suffer(self, fault):
        if self.stack and fault in ("leak", "stop"):
            return False
        return self.restarting if fault.startswith("daemon") else self.proxies if fault == "cut" else True

    def run(self):
        try:
            firsts = self.envs.reset(seed=self.seed)
            for row, oracle in enumerate(self.oracles):
                assert transition(firsts, row) == transition(oracle.reset(seed=self.seed + row), 0)
            for fault in self.plan:
                while not self.suffer(fault):
                    assert time.monotonic() < self.progressed_at + HANG_SECONDS, f"found no victim for a {fault}"
                self.tally[fault] += 1
                self.progressed_at = time.monotonic()
            wait_until(lambda: self.advance() or not any(map(is_running, self.doomed)), what="each fault to tell")
            self.advance()
        except BaseException as error:
            self.error = error

    def suffer(self, fault):
        """Says whether the fault struck, which it does at a random moment of the next steps."""
        instance_id, worker = self.random.choice(self.envs.instance_ids), None
        with contextlib.suppress(simd_client.SimdError, psutil.Error):  # Its daemon may be restarting.
            pid = self.host.admin.instance(instance_id)["pid"]
            worker = pid and psutil.Process(pid)
        # A call that two processes died in is not tried again, so each process makes a step before its one fault.
        self.advance()
        self.doomed = set(filter(is_running, self.doomed))
        if not worker or worker in self.doomed:
            time.sleep(0.01)
            return False
        struck = []
        timer = threading.Timer(self.random.uniform(0, 0.002), self.strike, (fault, instance_id, worker, struck))
        timer.start()
        self.advance()
        timer.join()
        self.advance()
        if struck and isinstance(struck[0], BaseException):
            raise struck[0]
        return bool(struck)

    def strike(self, fault, instance_id, worker, struck):
        try:
            if fault == "cut":
                for proxy in self.proxies[self.random.randrange(2) :]:
                    proxy.cut()
            elif fault.startswith("daemon"):
                with self.restarting:
                    self.host.kill() if fault == "daemon kill" else self.host.stop()
                    assert "Traceback" not in self.host.log(), self.host.log()
                    self.host.start()
            else:
                if fault == "operator restart":
                    self.host.admin.restart(instance_id)
                elif fault == "keeper kill":
                    keeper = worker.parent()
                    if not self.started(keeper):
                        return
                    keeper.kill()
                else:
                    worker.send_signal(SIGNALS[fault])
                self.doomed.add(worker)
            struck.append(fault)
        except (simd_client.SimdError, psutil.Error):  # It went with its daemon.
            pass
        except BaseException as error:
            struck.append(error)

    def started(self, process):
        """An orphan's parent is somebody else's process."""
        return self.host.pid in [parent.pid for parent in process.parents()]

    def advance(self):
        """Until every env has answered two more calls, of which at most one is a reset."""
        answers = np.zeros(self.size, int)
        while answers.min() < 2:
            rows = [row for row in range(self.size) if row not in self.expected and answers[row] < 2]
            actions = np.array([self.actions.sample() for _ in rows], self.actions.dtype)
            for row, action in zip(rows, actions):
                self.expected[row] = self.oracles[row].step(action[None])
            if self.first_ready:
                self.envs.send(actions, rows)
                *batch, rows = self.envs.recv(min(2, len(self.expected)))
            else:
                batch = self.envs.step(actions)
            for position, row in enumerate(rows):
                found, expected = transition(batch, position), transition(self.expected.pop(row), 0)
                assert found == expected, f"env {row} gave {found}, and not {expected}"
            answers[rows] += 1
            self.tally["transitions"] += len(rows)

    def close(self):
        for one in (self.envs, *self.oracles, *self.proxies):
            one.close()


def transition(batch, position):
    """One env's part, less the wall clock and the note of a recycle."""

    def own(column):
        if not isinstance(column, dict):
            return plain(column[position])
        keys = (key for key in column if not key.startswith("_") and key not in ("t", "simd"))
        return {key: own(column[key]) for key in keys if f"_{key}" not in column or column[f"_{key}"][position]}

    def plain(value):
        return (
            {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else np.array(value).tolist()
        )

    return list(map(own, batch))


def plan(faults, generator):
    """Every kind at least once, and the rest by their shares."""
    kinds = [*SHARES, *generator.choices(list(SHARES), SHARES.values(), k=faults)][:faults]
    generator.shuffle(kinds)
    return kinds


def watch(lanes, process):
    """Waits for the lanes. Returns the daemon's sizes, from the time when all of them were at work."""
    sizes, bar = [], tqdm(total=sum(len(lane.plan) for lane in lanes), unit="fault", mininterval=30)
    while any(lane.is_alive() for lane in lanes):
        time.sleep(0.2)
        bar.update(sum(lane.tally[fault] for lane in lanes for fault in SHARES) - bar.n)
        if all(lane.is_alive() for lane in lanes):
            sizes.append((process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()))
        for lane in lanes:
            if lane.error:
                raise AssertionError(f"{lane.name} failed after {dict(lane.tally)}") from lane.error
            if lane.is_alive() and time.monotonic() > lane.progressed_at + 2 * HANG_SECONDS:
                faulthandler.dump_traceback()
                raise AssertionError(f"{lane.name} hangs after {dict(lane.tally)}")
    bar.close()
    return sizes


def check_growth(sizes):
    if len(sizes) < 100:
        print("daemon: the run was too short to tell whether it grows")
        return
    _, early, _, late = (np.median(part, axis=0) for part in np.array_split(sizes, 4))
    for name, before, after in zip(("MB", "threads", "descriptors"), early, late):
        print(f"daemon {name}: {before:.0f} in the second quarter, {after:.0f} in the last")
        assert after <= before * 1.05 + 3, "the daemon grows"


def soak(faults, seed, folder, stacks=STACKS[:1]):
    """Returns how many faults of each kind struck, and how many transitions were compared."""
    generator, styles = random.Random(seed), list(itertools.product(("local", "grpc"), (1, 2), (False, True)))
    with contextlib.ExitStack() as stack:
        # A restart would hide growth, so one daemon is spared those. Each checks for leftovers as it stops.
        steady, restarted = (stack.enter_context(Daemon(folder / name, CONFIG)) for name in ("steady", "restarted"))
        lock, lanes = threading.Lock(), []
        for place, style in enumerate([*styles, *(styles[index] for index in (0, 3, 5, 6))]):
            daemon, restarting = (steady, None) if place < len(styles) else (restarted, lock)
            lanes.append(stack.enter_context(contextlib.closing(Lane(daemon, restarting, 100 * seed + place, *style))))
        for place, (stack_name, style) in enumerate(zip(stacks, itertools.cycle(styles[::-1])), len(lanes)):
            lane = Lane(steady, None, 100 * seed + place, *style, stack_name)
            lanes.append(stack.enter_context(contextlib.closing(lane)))
        for fault in plan(faults, generator):
            able = [lane for lane in lanes if lane.can_suffer(fault)]
            min(able, key=lambda lane: (lane.load, generator.random())).plan.append(fault)
        for lane in lanes:
            lane.start()
        check_growth(watch(lanes, psutil.Process(steady.pid)))
        for lane in lanes:
            lane.close()
        print(f"{sum(len(lane.plan) for lane in lanes if lane.stack)} of the faults struck envs that carry state")
        for daemon in (steady, restarted):
            wait_until(lambda daemon=daemon: not daemon.admin.instances(), what="the instances to end")
            wait_until(lambda daemon=daemon: not list(daemon.state_dir.glob("scratch/*")), what="folders to go")
    return sum((lane.tally for lane in lanes), collections.Counter())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    args, began = parser.parse_args(), time.monotonic()
    sys.path.append(str(ENVS))
    warnings.simplefilter("ignore", simd_client.SimdWarning)
    warnings.filterwarnings("error", "(?s)(?!.*_leaked).*could not be carried", simd_client.SimdWarning)
    with tempfile.TemporaryDirectory(prefix="soak") as folder:
        tally = soak(args.faults, args.seed, Path(folder), STACKS)
    transitions = tally.pop("transitions")
    print(", ".join(f"{count} x {fault}" for fault, count in tally.most_common()))
    print(
        f"{sum(tally.values())} faults and {transitions} transitions in {time.monotonic() - began:.0f} s: "
        "none lost, none wrong, no hang, nothing left"
    )


if __name__ == "__main__":
    main()
