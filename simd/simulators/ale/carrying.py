"""The Arcade Learning Environment: the emulator, its frame count, its generator and its sticky action.

`cloneState` leaves out the action that is repeated when the next one is dropped, which matters wherever a reset goes on
with the game, as after a lost life. Nothing reads or writes that action, so the last frames are played again.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from simd.worker.building.import_hooks import patch
from simd.worker.carrying.native import Native

_FRAMES = 256
"""At least so many are played again. The chance that all of them were dropped is nil."""

_recent: dict[int, list[tuple[Any, list[tuple[Any, ...]]]]] = {}
"""For each emulator, up to two stretches of play: a state, and the actions that followed."""


def _note_frames(kind: Any) -> None:
    if hasattr(kind.act, "notes_frames"):
        return
    act = kind.act

    def noted_act(ale: Any, *arguments: Any, **named: Any) -> Any:
        stretches = _recent.get(id(ale))
        if not stretches or len(stretches[-1][1]) == _FRAMES:
            stretches = _recent[id(ale)] = [*(stretches or ())[-1:], (ale.cloneState(include_rng=True), [])]
        arguments += tuple(named.values()) if named else ()
        stretches[-1][1].append(arguments)
        return act(ale, *arguments)

    vars(noted_act)["notes_frames"], kind.act = True, noted_act
    for name in ("reset_game", "loadROM", "restoreState", "restoreSystemState"):
        patch(kind, name, _start_afresh)


def _start_afresh(method: Any, ale: Any, *args: Any, **kwargs: Any) -> Any:
    _recent.pop(id(ale), None)
    return method(ale, *args, **kwargs)


def _watch(ale: Any) -> Callable[[], Any]:
    _note_frames(type(ale))
    return functools.partial(_read, ale)


def _read(ale: Any) -> tuple[Any, ...]:
    _note_frames(type(ale))
    stretches = _recent.get(id(ale), [])
    played = [arguments for _, some in stretches for arguments in some]
    actions = [(int(getattr(action, "_value_", action)), *map(float, rest)) for action, *rest in played]
    earlier = stretches[0][0].__getstate__() if stretches else None
    return ale.cloneState(include_rng=True).__getstate__(), earlier, actions


def _write(ale: Any, state: tuple[Any, ...]) -> None:
    now, earlier, actions = state
    ale.reset_game()
    if earlier:
        ale.restoreState(_ale_state(earlier))
        for action in actions:
            ale.act(*action)
    played = _recent.get(id(ale), [])
    ale.restoreState(_ale_state(now))
    _recent[id(ale)] = played


def _ale_state(raw: Any) -> Any:
    kind = sys.modules["ale_py"].ALEState
    state = kind.__new__(kind)
    state.__setstate__(raw)
    return state


NATIVES = {"ale_py._ale_py.ALEInterface": Native(_read, _write, always=True, watch=_watch)}
