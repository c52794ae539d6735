"""A report, or a comparison, as one HTML page with no script and nothing from the network."""

from __future__ import annotations

import functools
import os
import shlex
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from simd_client import job_folder
from simd_client.core.saving import Saved
from simd_client.errors import ReplayFailed
from simd_client.evaluation.comparison import Comparison
from simd_client.evaluation.report import Report, Score
from simd_client.evaluation.results import episode_file, require_manifest

_STYLE = Path(__file__).with_name("page.css")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; media-src 'self' file:"
_OUTCOMES = ("failure", "error", "finished", "success")
# Browsers allow a page only so many players, so later videos load when they are played.
_PRELOADED = 48


class _Page:
    def __init__(self, home: Path) -> None:
        """`home` is the folder that it goes in."""
        self.parts: list[str] = []
        self._home, self._videos = home, 0
        self._flags = functools.lru_cache(None)(_replay_flags)

    def add_table(
        self, table: list[list[str]], links: Sequence[str], bars: Sequence[str] = (), marks: Sequence[str] = ()
    ) -> None:
        """A row beyond `links` is that of all tasks."""
        headings, *rows = table
        lines = ["<tr>" + "".join(f"<th>{escape(heading)}</th>" for heading in headings) + "</tr>"]
        for place, (name, *cells) in enumerate(rows):
            title = f'<a href="#{links[place]}">{escape(name)}</a>' if place < len(links) else escape(name)
            mark = f' <span class="error">{marks[place]}</span>' if place < len(marks) and marks[place] else ""
            extras = {"95% interval": bars[place]} if bars else {}
            tds = (
                f'<td data-label="{escape(label)}">{cell}{extras.get(label, "")}</td>'
                for label, cell in zip(headings[1:], cells)
            )
            lines.append(
                f'<tr class="{"task" if place < len(links) else "all"}"><th>{title}{mark}</th>{"".join(tds)}</tr>'
            )
        self.parts += ['<div class="scores"><table>', *lines, "</table></div>"]

    def add_cards(self, anchor: str, heading: str, about: str, cards: list[str], kind: str = "episodes") -> None:
        self.parts.append(f'<h2 id="{anchor}">{escape(heading)} <a href="#top">top</a></h2><p>{escape(about)}</p>')
        self.parts += [f'<div class="{kind}">', *cards, "</div>"]

    def card(self, report: Report, episode: dict[str, Any], title: str) -> str:
        assert report.folder
        task, index, outcome = episode["task"], episode["index"], _outcome(episode, report)
        video, journal = (report.folder / episode_file(task, index, suffix) for suffix in (".mp4", ".journal"))
        parts = []
        if video.exists():
            self._videos += 1
            source = quote(os.fsencode(os.path.relpath(video, self._home)))
            preload = "metadata" if self._videos <= _PRELOADED else "none"
            parts.append(f'<video src="{source}" controls muted loop playsinline preload="{preload}"></video>')
        facts = [f"seed {episode['seed']}", f"{episode['steps']} steps", f"reward {episode['reward']:.1f}"]
        facts += [f"{name} {value:.3g}" for name, value in episode["metrics"].items() if value is not None]
        facts += [f"{episode['attempts']} attempts"] * (episode["attempts"] > 1)
        parts.append(
            f'<h3>{escape(title)} <span class="{outcome}">{outcome}</span></h3><p>{escape(", ".join(facts))}</p>'
        )
        if episode["error"]:
            parts.append(f"<pre>{escape(episode['error'])}</pre>")
        if journal.exists():
            command = ["simd", "replay", os.path.relpath(journal, self._home), "--video", "episode.mp4"]
            text = escape(shlex.join([*command, *self._flags(journal.parent)]))
            parts.append(f"<details><summary>Replay</summary><pre>{text}</pre></details>")
        return f"<article>{''.join(parts)}</article>"

    def to_bytes(self, name: str, headline: str) -> bytes:
        body = "\n".join(self.parts)
        return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(name)}: {headline}</title>
<style>{_STYLE.read_text("utf-8")}</style>
<h1>{escape(name)} <span>{headline}</span></h1>
{body}
</html>
""".encode(errors="backslashreplace")


def write(report: Report, path: Path) -> None:
    page, rate = _Page(path.parent), report.overall.rate
    links = [f"task-{place}" for place in range(len(report.tasks))]
    marks = [report.unrated.get(task) or (score.errors and "has errors") or "" for task, score in report.tasks.items()]
    page.add_table(report.table(), links, [_bar(score) for _, score in report.rows()], marks)
    page.parts += [f"<p>{escape(note)}</p>" for note in report.notes()]
    for link, task in zip(links, report.tasks):
        own = [episode for episode in report.episodes if episode["task"] == task]
        own.sort(key=lambda episode: _OUTCOMES.index(_outcome(episode, report)))
        versions = ", ".join(f"{name} {version}" for name, version in report.packages.get(task, {}).items())
        page.add_cards(
            link, task, f"Failures first. {versions}", [page.card(report, one, f"#{one['index']}") for one in own]
        )
    headline = f"{len(report.episodes)} episodes" if rate is None else f"{rate:.1%} success"
    require_manifest(path.parent)
    job_folder.write(path.parent, path, page.to_bytes(path.parent.name, headline))


def render_comparisons(runs: list[tuple[str, Report]], comparisons: list[Comparison], home: Path) -> bytes:
    """Each later run against the first, with the episodes that flipped side by side."""
    page = _Page(home)
    episodes = [{(one["task"], one["index"]): one for one in report.episodes} for _, report in runs]
    for number, comparison in enumerate(comparisons, 1):
        links = [f"task-{number}-{place}" for place in range(len(comparison.tasks))]
        page.parts.append(f"<h2>First {escape(runs[0][0])}, second {escape(runs[number][0])}</h2>")
        page.add_table(comparison.table(), links)
        for link, (task, own) in zip(links, comparison.tasks.items()):
            cards = [
                page.card(runs[side][1], episodes[side][key], f"#{key[1]} {runs[side][0]}")
                for key in [*own.lost, *own.gained]
                for side in (0, number)
            ]
            page.add_cards(link, task, f"{len(own.lost)} lost, then {len(own.gained)} gained.", cards, "episodes pairs")
    return page.to_bytes(
        " against ".join(name for name, _ in runs), ", ".join(f"{one.difference:+.1%}" for one in comparisons)
    )


def _replay_flags(task_folder: Path) -> list[str]:
    try:
        Saved.from_bytes(next(task_folder.glob("*.journal")).read_bytes()).require_no_code()
    except (ReplayFailed, OSError):
        return ["--allow-pickle"]
    return []


def _bar(score: Score) -> str:
    if not score.interval:
        return ""
    low, high = score.interval
    interval = f'<i style="left:{low:.1%};width:{high - low:.1%}"></i>'
    return f'<div class="bar">{interval}<b style="left:{score.rate:.1%}"></b></div>'


def _outcome(episode: dict[str, Any], report: Report) -> str:
    if episode["error"] or episode["success"]:
        return "error" if episode["error"] else "success"
    return "finished" if episode["success"] is None and episode["task"] in report.unrated else "failure"
