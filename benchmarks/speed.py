"""simd beside its peers: python -m benchmarks.speed [WORK...]"""

import argparse
import subprocess
import sys

import simd
from benchmarks import batched, cold_start, evaluating, remote, replaying, resources, stepping
from benchmarks.bench import CONFIG, OPEN_FILES, Bench, limit_open_files
from benchmarks.measuring import describe_machine

_MODULES = (stepping, batched, remote, replaying, resources, cold_start, evaluating)
WORKS = {work.__name__: work for module in _MODULES for work in module.WORKS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}; by default all")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each contender in each round")
    args = parser.parse_args()
    if set(args.works) - set(WORKS):
        parser.error(f"choose from {', '.join(WORKS)}")
    if len(args.works) == 1:
        limit_open_files(OPEN_FILES)
        with simd.local(CONFIG) as daemon:
            WORKS[args.works[0]](Bench(daemon, args.rounds, args.seconds))
        return
    describe_machine()
    # A process each, so that no peer forks after another work's GL context or threads.
    for name in args.works or WORKS:
        options = [f"--rounds={args.rounds}", f"--seconds={args.seconds}"]
        result = subprocess.run([sys.executable, "-m", "benchmarks.speed", name, *options], stderr=subprocess.PIPE)
        if result.returncode:
            sys.exit(result.stderr.decode())


if __name__ == "__main__":
    main()
