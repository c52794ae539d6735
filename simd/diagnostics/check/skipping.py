"""Whether `skip_unseen_frames` changes an env's results, and what it gains."""

import dataclasses
import statistics
import time
import warnings

from simd.config.models import EnvConfig
from simd.diagnostics.check.subject import SEED, Subject
from simd.diagnostics.findings import Finding

SUBJECT = "skip_unseen_frames"
_DRAWING, _SKIPPING = "simd.drawing", "simd.skipping"
_USUAL_CHUNK, _STEPS = 8, 7


def entries(env: EnvConfig) -> dict[str, EnvConfig]:
    """The env with skipping off and on, for the private daemon's config."""
    chunk = env.action_chunk or (None if env.skip_unseen_frames and env.action_repeat > 1 else _USUAL_CHUNK)
    return {
        name: env.model_copy(update={"action_chunk": chunk, "skip_unseen_frames": name == _SKIPPING})
        for name in (_DRAWING, _SKIPPING)
    }


def judge(subject: Subject, env: EnvConfig) -> tuple[Finding, float | None]:
    """With the gain, if skipping can be used. The worker itself compares both ways, and warns if they differ."""
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        drawing, skipping = (_seconds(dataclasses.replace(subject, name=name)) for name in (_DRAWING, _SKIPPING))
    if refusals := [str(one.message) for one in heard if str(one.message).startswith(SUBJECT)]:
        return Finding(SUBJECT, "warning" if env.skip_unseen_frames else "absent", refusals[0]), None
    chunk, gain = entries(env)[_SKIPPING].action_chunk, drawing / skipping
    steps = f"chunks of {chunk}" if chunk else f"repeats of {env.action_repeat}"
    return Finding(SUBJECT, "ok", f"the results are the same, and {steps} run {gain:.1f} times as fast"), gain


def _seconds(subject: Subject) -> float:
    with subject.make() as env:
        seconds, is_over = [], True
        for _ in range(_STEPS):
            if is_over:
                env.reset(seed=SEED)
            began = time.perf_counter()
            is_over = any(env.step(env.action_space.sample())[2:4])
            seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)
