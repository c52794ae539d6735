"""Runs one env's journal, and holds each result against its digest."""

from collections.abc import Iterator

from simd.diagnostics.findings import Finding
from simd.diagnostics.replay.players import InThisProcess, InWorker
from simd.diagnostics.replay.video import Video
from simd_client.core.journal import Counter
from simd_client.core.saving import Saved
from simd_client.errors import InstanceLost, RemoteError
from simd_client.wire import digests, ops


def rerun(saved: Saved, player: InWorker | InThisProcess, video: Video | None) -> Iterator[Finding]:
    """Goes on past a difference, since the crash at the end may not depend on it."""
    steps, count, place = 0, 0, Counter()
    for entry in saved.entries(0):
        steps, count = steps + (entry.op == ops.STEP), count + 1
        place.count(entry)
    fatal = count if saved.view.get("ends_in_fatal_call") else None
    ending = f", and ends with the call that could not be got past: {place}" if fatal else ""
    yield Finding("journal", "ok", f"it has {steps} steps of {saved.env}{ending}")
    checked, differed, failure, place, told = 0, False, None, Counter(), set(saved.run.get("noise", ()))
    for number, entry in enumerate(saved.entries(0), 1):
        place.count(entry)
        try:
            result = player.run(entry)
        except Exception as error:
            if entry.status == ops.RAISED and not isinstance(error, InstanceLost):
                checked += 1
                continue
            if not isinstance(error, InstanceLost | RemoteError):
                # In the foreground. pdb wants the env's frames, and the command would take an OSError for its own.
                raise RuntimeError(f"{place} raised {type(error).__name__}: {error}").with_traceback(
                    error.__traceback__
                ) from None
            failure = Finding("crash", "failed", f"{place} failed: {error}")
            break
        paths = entry.differences_from(result) if entry.status and not differed else {}
        checked += bool(entry.status) and not paths
        for path in (path for path in paths if path not in told and not differed):
            # One run cannot tell whether an info holds a clock.
            differed = not digests.is_in_info(path) and (entry.op != ops.CALL or entry.status == ops.RAISED)
            told.update([path] if digests.is_in_info(path) else [])
            remedy = "Rendering may be what changed it: try without --video." if video else ""
            yield Finding("results", "failed" if differed else "warning", f"{place} differed in {path}", remedy)
        # A reset that is not checked belongs to an earlier episode.
        if video and entry.op in ops.OBSERVING and (entry.status or number == fatal):
            video.film(player, entry.op, result.values(player.permission)[0][0])
    if not differed:
        yield Finding("results", "ok", f"{checked} equal the recorded ones, bit for bit")
    if fatal or failure:
        yield failure or Finding("crash", "ok", "this time the last call returned")
    if video:
        video.close()
        yield Finding("video", "ok" if video.frames else "absent", f"{video.frames} frames are in {video.path}")
