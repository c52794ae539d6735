"""Tells an env that does not repeat from one whose results something has changed."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import simd_client
from simd.diagnostics.findings import Finding
from simd_client.wire import digests

Record = Sequence[tuple[str, digests.Fingerprint]]

# Two runs of an env with little randomness can agree by chance, and something else would get the blame.
_MOST_REPEATS = 3


class Comparison(NamedTuple):
    changed: list[str]
    """Each place, such as "step 3, in reward", where the runs differ though the reference repeats."""
    noise: set[str]
    """The keys of infos that no run repeats."""
    unrepeatable: str = ""
    """Where the reference itself does not repeat, beyond its infos."""


def compare(reference: Record, other: Record, repeat: Callable[[], Record], at_least: int = 0) -> Comparison:
    """`repeat` runs the reference again. It is called `at_least` so often, and then while a difference is left."""
    changed, noise = list(_differences(reference, other)), set[str]()
    for count in range(_MOST_REPEATS):
        if not changed and count >= at_least:
            break
        try:
            again = repeat()
        except simd_client.ReplayFailed as error:
            return Comparison([], noise, error.difference or str(error))
        for call, path in _differences(reference, again):
            if not digests.is_in_info(path):
                return Comparison([], noise, f"{call}, in {path}")
            noise.add(path)
        changed = [(call, path) for call, path in changed if path not in noise]
    return Comparison([f"{call}, in {path}" for call, path in changed], noise)


def _differences(reference: Record, other: Record) -> Iterator[tuple[str, str]]:
    """Runs that differ in length have differed before that, in when an episode ended."""
    for (call, expected), (_, found) in zip(reference, other, strict=False):
        yield from ((call, path) for path in digests.differences(expected, found))


def same_as_direct(served: Record, run_directly: Callable[[], Record]) -> Finding:
    subject, found = "same as direct", compare(run_directly(), served, run_directly, at_least=1)
    if found.unrepeatable:
        detail = f"this env is not deterministic: two direct runs with one seed differ at {found.unrepeatable}"
        remedy = "Draw random numbers from the env's np_random, and have reset() restore all state."
        return Finding(subject, "warning", detail, remedy)
    if found.changed:
        detail = f"simd changed it: {_MOST_REPEATS + 1} direct runs agree, but simd's differs at {found.changed[0]}"
        remedy = "Try template = false, private_home = false or more `threads`. If none helps, it is a bug in simd."
        return Finding(subject, "failed", detail, remedy)
    if found.noise:
        varying = ", ".join(sorted(found.noise))
        return Finding(subject, "ok", f"equal to a direct run but for {varying}, which direct runs vary too")
    return Finding(subject, "ok", f"all {len(served)} results equal a direct run's, bit for bit")
