"""The report as one HTML page, with no script and nothing from the network."""

from __future__ import annotations

import shlex
from html import escape
from pathlib import Path
from typing import Any

from simd_client.evaluation.folder import episode_file
from simd_client.evaluation.report import HEADINGS, Report, Score

_STYLE = Path(__file__).with_name("page.css")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; media-src 'self' file:"
_OUTCOMES = ("failure", "error", "finished", "success")
# Browsers allow a page only so many players, so later videos load when they are played.
_PRELOADED = 48


def render(report: Report, folder: Path, planned: int) -> bytes:
    overall, done = report.overall, len(report.episodes)
    headline = f"{overall.rate:.1%} success" if overall.rate is not None else f"{done} episodes"
    unfinished = [f"Unfinished: {done} of {planned} episodes. The same call goes on from here."] * (done < planned)
    episodes = sorted(report.episodes, key=lambda episode: _OUTCOMES.index(_outcome(episode, report)))
    cards = (_card(episode, report, folder, place < _PRELOADED) for place, episode in enumerate(episodes))
    headings = (*HEADINGS[:4], "", *HEADINGS[4:])
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(folder.name)}: {headline}</title>
<style>{_STYLE.read_text("utf-8")}</style>
<h1>{escape(folder.name)} <span>{headline}</span></h1>
<div class="scores"><table>
<tr>{"".join(f"<th>{heading}</th>" for heading in headings)}</tr>
{"".join(_row(name, score) for name, score in report.rows())}</table></div>
{"".join(f"<p>{escape(note)}</p>" for note in [*unfinished, *report.notes()])}
<h2>Episodes, failures first</h2>
<div class="episodes">
{"".join(cards)}</div>
</html>
""".encode(errors="backslashreplace")


def _row(name: str, score: Score) -> str:
    cells, bar = [f"<td>{cell}</td>" for cell in score.cells()], ""
    if score.interval:
        low, high = score.interval
        bar = f'<i style="left:{low:.1%};width:{high - low:.1%}"></i><b style="left:{score.rate:.1%}"></b>'
        bar = f'<div class="bar">{bar}</div>'
    return f"<tr><th>{escape(name)}</th>{''.join(cells[:3])}<td>{bar}</td>{''.join(cells[3:])}</tr>\n"


def _outcome(episode: dict[str, Any], report: Report) -> str:
    if episode["error"] or episode["success"]:
        return "error" if episode["error"] else "success"
    return "finished" if report.tasks[episode["task"]].rate is None else "failure"


def _card(episode: dict[str, Any], report: Report, folder: Path, preload: bool) -> str:
    task, index, outcome = episode["task"], episode["index"], _outcome(episode, report)
    video, journal = (episode_file(task, index, suffix) for suffix in (".mp4", ".journal"))
    parts = []
    if (folder / video).exists():
        parts.append(f'<video src="{video}" controls muted loop preload="{"metadata" if preload else "none"}"></video>')
    parts.append(f'<h3>{escape(task)} #{index} <span class="{outcome}">{outcome}</span></h3>')
    parts.append(f"<p>seed {episode['seed']}, {episode['steps']} steps, reward {episode['reward']:.1f}</p>")
    if episode["error"]:
        parts.append(f"<pre>{escape(episode['error'])}</pre>")
    if (folder / journal).exists():
        command = shlex.join(["simd", "replay", journal, "--video", "episode.mp4"])
        parts.append(f"<details><summary>Replay</summary><pre>{escape(command)}</pre></details>")
    return f"<article>{''.join(parts)}</article>\n"
