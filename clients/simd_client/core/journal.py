"""The calls that bring a new process to where an env was. There are three lists of them.

    changes    the user's writes and calls, each behind the reset that came before it, since that may build its target
    shortcut   those of earlier episodes, the state that the env carried into this one, and every call since
    history    every call that the present process has run

The last two are kept only where the client replays.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from simd_client.core.call_log import GAP, CallLog, Entry
from simd_client.wire import ops
from simd_client.wire.decoding import Dict, plan_for
from simd_client.wire.encoding import encode

MOST_CALLS, MOST_CALL_BYTES = 4096, 8 * 10**6
"""Of one method. Past either, only a few are kept, and a gap stands for the rest."""
_FEW_CALLS, _FEW_CALL_BYTES = 256, 10**6
_MOST_RESETS = 4
# Writing a generator's state again after a crash would repeat episodes.
_GENERATORS = frozenset({"np_random", "_np_random", "_np_random_seed"})


@functools.lru_cache(maxsize=64)
def _shared(entry: Entry) -> Entry:
    """One object for a call that is made at every step, of every env."""
    return entry


class Route(NamedTuple):
    """Some entries, and then the log from a position on."""

    first: list[Entry]
    start: int

    @property
    def gaps(self) -> list[str]:
        """The methods of which it lacks calls, with no later state to hold what they did."""
        since_the_state = itertools.takewhile(lambda entry: entry.op != ops.RESTORE, reversed(self.first))
        return sorted({entry.gap_in for entry in since_the_state if entry.gap_in})


class Journal:
    def __init__(self, entries: Iterable[Entry] = (), log: CallLog | None = None, row: int = 0) -> None:
        """`entries` are another journal's, which this one goes on from."""
        self.log, self.row = log, row
        self._earlier: list[Entry] = []
        self._state: list[Entry] = []
        self._later: list[Entry] = []
        """The changes before the latest state, that state if there is one, and the changes and resets since."""
        self._tidy_at = _FEW_CALLS
        self._untidy = 0
        """How many have joined the earlier changes since those were tidied."""
        self.history = Route([], log.end) if log else None
        self.episode_start = log.end if log else None
        """None if the log lacks a call of the episode."""
        self.why_no_history = ""
        self.states = 0
        """How many the history has passed, or begins with."""
        self.needs_history = False
        """The shortcut has failed where the history did not."""
        for entry in entries:
            self.note(entry)

    @property
    def entries(self) -> list[Entry]:
        """All but those that only the log has."""
        return [*self._tidy_earlier(), *self._state, *self._later]

    def _tidy_earlier(self) -> list[Entry]:
        if self._untidy:
            self._earlier, self._untidy = self._lasting(self._earlier, most_resets=1), 0
        return self._earlier

    def note(self, entry: Entry) -> None:
        """Takes any call that returned."""
        later = self._later
        if entry.op == ops.RESTORE:
            if len(later) > 1 or (later and later[0].op != ops.RESET):
                self._earlier, self._untidy = [*self._earlier, *later], self._untidy + len(later)
                if 16 * self._untidy > len(self._earlier):
                    self._tidy_earlier()
            self._state, self._later = [entry], []
        elif entry.op == ops.RESET and later and later[-1].op == ops.RESET:
            later[-1] = entry
        elif entry.op in (ops.RESET, ops.SET, ops.CALL):
            is_large = len(entry.data) > _FEW_CALL_BYTES // 10
            later.append(entry if is_large else _shared(entry))
            if len(later) > self._tidy_at or is_large:
                self._later = self._lasting(later, keeps_last_reset=True)
                self._tidy_at = 2 * len(self._later) + _FEW_CALLS

    def add_state(self, state: Entry) -> None:
        """What the env carries into the reset that comes next."""
        self.note(state)
        if self.log:
            if not self.states:  # The history needs one, for the generators that nobody seeded.
                self.log.add_entry(self.row, state)
            self.episode_start, self.states = self.log.end, self.states + 1

    def drop_state(self) -> None:
        """For a client that is given one only at a recycle, once that is over."""
        if self._state:
            self._earlier, self._state, self._later = [], [], [*self._tidy_earlier(), *self._later]

    def close_gaps(self) -> None:
        """The env goes on without the calls that were dropped."""
        self._later = [entry for entry in self._lasting(self._later, keeps_last_reset=True) if not entry.gap_in]

    def about_state(self, name: str, default: Any = "") -> Any:
        """What the worker said of the latest state: what is "missing" in it or "unread", or the history's "seconds"."""
        for _, layout, data, *_ in self._state:
            root = plan_for(layout).root
            if isinstance(root, Dict) and name in root.items:
                return root.items[name].read(data)
        return default

    @property
    def shortcut(self) -> Route | None:
        return None if self.episode_start is None else Route([*self._tidy_earlier(), *self._state], self.episode_start)

    def routes(self, drops_leaks: bool = False) -> list[Route]:
        """Those along which the episode may be replayed, in the order in which to try them."""
        shortcut, history = self.shortcut, self.history
        if (history and self.states <= 1) or (self.about_state("missing") and not drops_leaks):
            shortcut = None  # It would be no shorter, or it is known to be wrong.
        is_doubtful = (self.needs_history or self.about_state("unread")) and not drops_leaks
        return [route for route in ((history, shortcut) if is_doubtful else (shortcut, history)) if route]

    @property
    def why_no_route(self) -> str:
        history = f"its history {self.why_no_history}"
        return f"its state lacks {self.about_state('missing')}, and {history}" if self.shortcut else history

    @property
    def is_between_episodes(self) -> bool:
        return bool(self._state) and not self._later

    def read(self, route: Route) -> Iterator[tuple[int, Entry]]:
        """Each with its position, which is -1 before the log."""
        logged = self.log.read(self.row, route.start) if self.log else ()
        return itertools.chain(zip(itertools.repeat(-1), route.first), logged)

    def lasting(self) -> list[Entry]:
        """The changes alone, for a copy."""
        return self._lasting([*self._tidy_earlier(), *self._later])

    def without_the_episode(self) -> Route:
        """Leaves a new process ready for a reset. A state is followed by its own reset, which counts as made."""
        later = self._lasting(self._later, keeps_last_reset=bool(self._state))
        return Route([*self._tidy_earlier(), *self._state, *later], self.log.end if self.log else 0)

    def begin_history(self, route: Route, has_episode: bool) -> None:
        """A new process has run `route`, which is not the history so far."""
        if self.log:
            self.history, self.why_no_history, self.states = route, "", int(has_episode and bool(self._state))
            if not has_episode:
                self.episode_start = None

    def forget_history(self, why: str) -> None:
        self.history, self.why_no_history = None, self.why_no_history or why

    @property
    def needed_from(self) -> int:
        """The first position in the log that it may read."""
        starts = (self.history and self.history.start, self.episode_start)
        return min((start for start in starts if start is not None), default=sys.maxsize)

    def _lasting(
        self, entries: list[Entry], most_resets: int = _MOST_RESETS, keeps_last_reset: bool = False
    ) -> list[Entry]:
        kept: list[Entry] = []
        written: set[str] = set()
        for entry in reversed(_with_gaps(entries)):
            if entry.op == ops.RESET:
                is_kept = kept[-1].op != ops.RESET if kept else keeps_last_reset
            elif not _GENERATORS.isdisjoint(names := (path := entry.path).split(".")):
                is_kept = False
            elif entry.op == ops.SET:
                is_kept = written.isdisjoint(".".join(names[: n + 1]) for n in range(len(names)))
                written.add(path)
            else:
                is_kept = True
                written.clear()  # It may have read what was written before it.
            if is_kept:
                kept.append(entry)
        kept.reverse()
        resets = [place for place, entry in enumerate(kept) if entry.op == ops.RESET]
        if len(resets) > most_resets:  # More would take long, and finish episodes that a wrapper would record.
            dropped = set(resets[1 : len(resets) - most_resets + 1])
            kept[resets[0]] = kept[resets[-most_resets]]
            kept = [entry for place, entry in enumerate(kept) if place not in dropped]
        return kept


def _with_gaps(entries: list[Entry]) -> list[Entry]:
    """Of a method that has had too many calls, the latest stay, and as many again that differ."""
    places: dict[str, list[int]] = {}
    for place, entry in enumerate(entries):
        if entry.op == ops.CALL:
            places.setdefault(entry.path.partition(GAP)[0], []).append(place)
    found: list[Entry | None] = list(entries)
    for path, own in places.items():
        gap = Entry(ops.CALL, *encode((path + GAP, [], {})))
        calls = [entries[place] for place in own]
        if len(own) <= MOST_CALLS and sum(len(call.data) for call in calls[1:]) <= MOST_CALL_BYTES and gap not in calls:
            continue
        kept: set[Entry] = set()
        count, size, stand_in = 0, 0, [gap]
        for place, call in zip(reversed(own), reversed(calls)):
            has_room = count < _FEW_CALLS or (count < 2 * _FEW_CALLS and call not in kept)
            if has_room and size < _FEW_CALL_BYTES and call != gap:
                kept.add(call)
                count, size = count + 1, size + len(call.data)
            else:
                found[place] = stand_in.pop() if stand_in else None
    return list(filter(None, found))


class Counter:
    """Names a place in a list of calls, such as "step 412"."""

    def __init__(self) -> None:
        self._resets = self._steps = self._op = 0

    def count(self, entry: Entry) -> None:
        self._op = entry.op
        self._steps += entry.op == ops.STEP
        if entry.op == ops.RESET and entry.status:
            self._resets, self._steps = self._resets + 1, 0

    def __str__(self) -> str:
        place = f"step {self._steps}" if self._steps else "the reset"
        place = place if self._op in (ops.STEP, ops.RESET) else f"the {ops.op_name(self._op)} after {place}"
        return f"{place} of episode {self._resets}" if self._resets > 1 else place
