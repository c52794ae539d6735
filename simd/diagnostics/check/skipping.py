"""Whether `skip_unseen_frames` changes an env's results, and what it gains."""

import dataclasses
import statistics
import time
from typing import Any, Literal

import simd_client
from simd.config.models import EnvConfig
from simd.diagnostics.check.comparison import Comparison, compare
from simd.diagnostics.check.subject import SEED, Subject
from simd.diagnostics.findings import Finding
from simd.worker import rehearsal
from simd_client.core.saving import Saved

SUBJECT = "skip_unseen_frames"
_DRAWING, _SKIPPING = "simd.drawing", "simd.skipping"
_USUAL_CHUNK, _STEPS = 8, 5


def entries(env: EnvConfig) -> dict[str, EnvConfig]:
    """The env with skipping off and on, for the private daemon's config."""
    chunk = env.action_chunk or (None if env.skip_unseen_frames and env.action_repeat > 1 else _USUAL_CHUNK)
    return {
        name: env.model_copy(update={"action_chunk": chunk, "skip_unseen_frames": name == _SKIPPING})
        for name in (_DRAWING, _SKIPPING)
    }


@dataclasses.dataclass
class _Run:
    record: list[tuple[str, rehearsal.Fingerprint]] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    ends_undrawn: bool = False


def judge(subject: Subject, env: EnvConfig) -> tuple[Finding, float | None]:
    """With the gain, if skipping can be used."""
    if_harmful: Literal["failed", "absent"] = "failed" if env.skip_unseen_frames else "absent"
    with dataclasses.replace(subject, name=_DRAWING).make() as drawing:
        drawing.action_space.seed(SEED)
        actions = [drawing.action_space.sample() for _ in range(_STEPS)]
        drawing.reset(seed=SEED)
        # Going on from one checkpoint makes even an env that draws from an unseeded generator comparable.
        saved = Saved.from_bytes(simd_client.save(drawing))
        drawn = _play(drawing, actions)

    def play_from_checkpoint(name: str) -> _Run:
        with subject.load(dataclasses.replace(saved, env=name).to_bytes(), on_crash="raise") as loaded:
            return _play(loaded, actions)

    try:
        skipped = play_from_checkpoint(_SKIPPING)
        found = compare(drawn.record, skipped.record, lambda: play_from_checkpoint(_DRAWING).record)
    except simd_client.RemoteError as error:
        return Finding(SUBJECT, if_harmful, f"it cannot be used as it is: {str(error).splitlines()[0]}"), None
    except simd_client.ReplayFailed:
        found = Comparison([], set(), "the reset")
    if found.unrepeatable:
        return Finding(SUBJECT, "absent", "it cannot be told whether it changes an env that does not repeat"), None
    for place in found.changed:
        if not (skipped.ends_undrawn and place.startswith(f"{skipped.record[-1][0]}, in observation")):
            remedy = "If a wrapper uses the last k frames, set draw_last = k. Otherwise leave skipping off."
            return Finding(SUBJECT, if_harmful, f"it changes the results, first at {place}", remedy), None
    gain = statistics.median(drawn.seconds) / statistics.median(skipped.seconds)
    chunk = entries(env)[_SKIPPING].action_chunk
    steps = f"chunks of {chunk}" if chunk else f"repeats of {env.action_repeat}"
    detail = f"the results are the same, and {steps} run {gain:.1f} times as fast"
    if skipped.ends_undrawn:
        return Finding(
            SUBJECT, "warning", f"{detail}; but an episode's last frame was not drawn, as its info said"
        ), gain
    return Finding(SUBJECT, "ok", detail), gain


def _play(env: Any, actions: list[Any]) -> _Run:
    """Up to the first episode's end."""
    run = _Run()
    for number, action in enumerate(actions, 1):
        began = time.perf_counter()
        result = dict(zip(rehearsal.STEP_PARTS, env.step(action), strict=True))
        run.seconds.append(time.perf_counter() - began)
        run.ends_undrawn = not result["info"].pop("frame_drawn", True)
        run.record.append((f"step {number}", rehearsal.fingerprint(result)))
        if result["terminated"] or result["truncated"]:
            break
    return run
