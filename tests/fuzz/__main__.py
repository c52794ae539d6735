"""Fuzzes with atheris, each target in a process of its own: python -m tests.fuzz [TARGET...] [LIBFUZZER-FLAG...]"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

os.environ["SIMD_REGISTER"] = "0"
with atheris.instrument_imports(include=["simd", "simd_client"]):
    from tests.fuzz.mutations import change_layout
    from tests.fuzz.targets import TARGETS, is_read, watching

FLAGS = ["-max_total_time=40", "-timeout=5", "-rss_limit_mb=1024", "-max_len=8192", "-verbosity=0"]


def fuzz(name, corpus, flags):
    target = TARGETS[name]
    for index, seed in enumerate(target.seeds):
        Path(corpus, str(index)).write_bytes(seed)

    def mutate(raw, most, seed):
        if target.has_layout and seed % 2:
            return change_layout(raw, random.Random(seed))[:most]
        return atheris.Mutate(raw, most)

    arguments = [name, *FLAGS, "-print_final_stats=1", f"-artifact_prefix=fuzz-{name}-", *flags, corpus]
    atheris.Setup(arguments, lambda raw: is_read(target, raw), custom_mutator=mutate)
    with watching():
        atheris.Fuzz()


def main(arguments):
    if "FUZZ_CORPUS" in os.environ:
        return fuzz(arguments[0], os.environ["FUZZ_CORPUS"], arguments[1:])
    flags = [argument for argument in arguments if argument.startswith("-")]
    failed = []
    for name in [argument for argument in arguments if argument not in flags] or TARGETS:
        print(f"Fuzzing {name}", flush=True)
        with tempfile.TemporaryDirectory() as corpus:  # libFuzzer ends its process with no cleaning up.
            command = [sys.executable, "-m", "tests.fuzz", name, *flags]
            if subprocess.run(command, env={**os.environ, "FUZZ_CORPUS": corpus}).returncode:
                failed.append(name)
    return f"Findings in: {', '.join(failed)}" if failed else 0


sys.exit(main(sys.argv[1:]))
