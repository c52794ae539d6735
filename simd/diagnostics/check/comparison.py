"""Tells an env that is not deterministic from one that simd changed."""

from collections.abc import Callable, Iterator, Sequence

from simd.diagnostics.findings import Finding
from simd.worker.rehearsal import OPAQUE, Prints

Record = Sequence[tuple[str, Prints]]

# Two direct runs of an env with little randomness can agree by chance, and simd would get the blame.
_MOST_DIRECT_RUNS = 4
_SUBJECT = "same as direct"


def compare(served: Record, run_directly: Callable[[], Record]) -> Finding:
    direct = run_directly()
    changed = list(differences(direct, served))
    if not changed:
        return Finding(_SUBJECT, "ok", f"all {len(direct)} results equal a direct run's, bit for bit")
    noisy: set[str] = set()
    for _ in range(_MOST_DIRECT_RUNS - 1):
        for call, path in differences(direct, run_directly()):
            if not path.startswith("info"):
                return Finding(
                    _SUBJECT,
                    "warning",
                    f"this env is not deterministic: two direct runs with one seed differ at {call}, in {path}",
                    "Draw random numbers from the env's np_random, and have reset() restore all state.",
                )
            noisy.add(path)
        changed = [(call, path) for call, path in changed if path not in noisy]
        if not changed:
            varying = ", ".join(sorted(noisy))
            return Finding(_SUBJECT, "ok", f"equal to a direct run but for {varying}, which direct runs vary too")
    return Finding(
        _SUBJECT,
        "failed",
        f"simd changed it: {_MOST_DIRECT_RUNS} direct runs agree, but simd's differs at {changed[0][0]}, "
        f"in {changed[0][1]}",
        "Try template = false, private_home = false or more `threads`. If none helps, it is a bug in simd.",
    )


def differences(reference: Record, other: Record) -> Iterator[tuple[str, str]]:
    """Runs that differ in length have differed before that, in when an episode ended."""
    for (call, expected), (_, found) in zip(reference, other, strict=False):
        for path, digest in expected.items():
            if digest != OPAQUE and found.get(path) != digest:
                yield call, path
