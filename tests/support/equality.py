import collections

import numpy as np


def assert_same(got, expected, path="value"):
    """Bit for bit: types, dtypes, key order, and the sign of zero."""
    assert got.__class__ is expected.__class__, f"{path}: {type(got)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert_same(list(got), list(expected), f"the keys of {path}")
        for key in expected:
            assert_same(got[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple, collections.deque)):
        assert len(got) == len(expected), f"{path}: {got} and {expected} differ in length"
        for index, (one, other) in enumerate(zip(got, expected)):
            assert_same(one, other, f"{path}[{index}]")
    elif isinstance(expected, (np.ndarray, np.generic, float)):
        one, other = np.asarray(got), np.asarray(expected)
        assert (one.dtype, one.shape) == (other.dtype, other.shape), path
        if other.dtype == object:
            assert_same(list(one.flat), list(other.flat), path)
        else:
            assert one.tobytes() == other.tobytes(), f"{path}: {got} is not {expected}"
    else:
        assert got == expected, f"{path}: {got!r} is not {expected!r}"


def without_clock(record):
    """Takes the wall clock of episode statistics out of a run's infos, and the note that a process was recycled."""
    for result in record:
        for info in (result[-1], result[-1].get("final_info")) if isinstance(result[-1], dict) else ():
            (info or {}).get("episode", {}).pop("t", None)
            if "recycled" in np.ravel((info or {}).get("simd", {}).get("reason")):
                del info["simd"]
                info.pop("_simd", None)
    return record
