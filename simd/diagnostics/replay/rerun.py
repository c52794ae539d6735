"""Runs one env's journal, and holds each result against its digest."""

from collections.abc import Iterator

from simd.diagnostics.findings import Finding
from simd.diagnostics.replay.players import InThisProcess, InWorker
from simd.diagnostics.replay.video import Video
from simd_client.core.journal import Journal
from simd_client.core.saving import Saved
from simd_client.errors import InstanceLost, RemoteError
from simd_client.wire import ops


def rerun(saved: Saved, player: InWorker | InThisProcess, video: Video | None) -> Iterator[Finding]:
    """Goes on past a difference, since the crash at the end may not depend on it."""
    journal = Journal(True, saved.entries(0))
    fatal = journal.entries[-1] if saved.view.get("ends_in_fatal_call") else None
    steps = sum(entry.op == ops.STEP for entry in journal.entries)
    ending = f", and ends with the call that could not be got past: {journal.describe(fatal)}" if fatal else ""
    yield Finding("journal", "ok", f"it has {steps} steps of {saved.env}{ending}")
    checked, differed, failure = 0, False, None
    for entry in journal.entries:
        try:
            result = player.run(entry)
        except Exception as error:
            if entry.status == ops.RAISED and not isinstance(error, InstanceLost):
                checked += 1
                continue
            if not isinstance(error, InstanceLost | RemoteError):
                # In the foreground. pdb wants the env's frames, and the command would take an OSError for its own.
                summary = f"{journal.describe(entry)} raised {type(error).__name__}: {error}"
                raise RuntimeError(summary).with_traceback(error.__traceback__) from None
            failure = Finding("crash", "failed", f"{journal.describe(entry)} failed: {error}")
            break
        if entry.status and not differed and (difference := entry.difference_from(result)):
            differed = entry.op != ops.CALL or entry.status == ops.RAISED
            detail = f"{journal.describe(entry)} differed in {difference}"
            remedy = "Rendering may be what changed it: try without --video." if video else ""
            yield Finding("results", "failed" if differed else "warning", detail, remedy)
        elif entry.status:
            checked += 1
        # A reset that is not checked belongs to an earlier episode.
        if video and entry.op in ops.OBSERVING and (entry.status or entry is fatal):
            video.film(player, entry.op, result.values(player.permission)[0][0])
    if not differed:
        yield Finding("results", "ok", f"{checked} equal the recorded ones, bit for bit")
    if fatal or failure:
        yield failure or Finding("crash", "ok", "this time the last call returned")
    if video:
        video.close()
        yield Finding("video", "ok" if video.frames else "absent", f"{video.frames} frames are in {video.path}")
