"""What has happened on this host, and to whose envs. It is kept in memory, and a thread copies it to disk."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import re
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator

from simd.host.logs import excerpt
from simd_client.text import one_line

logger = logging.getLogger(__name__)

KEPT_OF_EACH_CATEGORY = 1000
_HEADER = json.dumps({"simd_events": 1}).encode() + b"\n"
_ANY_HEADER = re.compile(rb'\{\s*"simd_events"\s*:\s*(\d+)\s*[,}]')
_LATEST_TIME = 2**37  # Python and browsers can still show it as a date.
_BATCH_SECONDS = 0.2
_RETRY_SECONDS = 10.0
_LAST_WRITE_SECONDS = 2.0

_Name = Annotated[str, Field(max_length=200), AfterValidator(one_line)]


class _Program(BaseModel, frozen=True):
    user: _Name | None = None
    host: _Name | None = None
    program: _Name | None = None
    pid: Annotated[int, Field(ge=0, lt=2**32)] | None = None


class TrainerReport(_Program, frozen=True):
    run: _Name = Field("", description="Any text that tells apart programs which agree in all else, as in containers.")


class Trainer(_Program, frozen=True):
    """Whose instances they are. A client says so itself, so this informs operators and proves nothing."""

    id: str = Field(description="The same on every daemon. `operator` for instances that were spawned to stay.")


class Evaluation(BaseModel, frozen=True):
    done: Annotated[int, Field(ge=0, lt=2**53)]
    planned: Annotated[int, Field(ge=0, lt=2**53, description="Episodes, of all its tasks.")]
    rate: Annotated[float, Field(ge=0, le=1, description="Of success, so far.")] | None = None
    task: _Name | None = Field(None, description="What this instance plays.")


OPERATOR = Trainer(id="operator")


def identify(report: TrainerReport | None, lease: str | None, peer: str | None) -> Trainer:
    """`lease` is what the requests of one client have in common, if its instances end with it."""
    if report:
        return Trainer(id=_digest(report.model_dump_json()), **report.model_dump(exclude={"run"}))
    # Not by address alone: ending the group would then end other people's runs.
    return OPERATOR if lease is None else Trainer(id=_digest(lease), host=peer)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


class Event(BaseModel):
    id: int = Field(description="Later events have higher ones.")
    time: float = Field(ge=0, le=_LATEST_TIME, allow_inf_nan=False)
    kind: str = Field(description="`started`, `replayed`, `refused`, or the reason why a process ended.")
    fault: bool = Field(False, description="Nobody asked for it: a crash, a timeout, a memory kill or a refusal.")
    failed_spawn: bool = Field(False, description="A fault before it was ever ready, of which its asker was told.")
    env: Annotated[str, AfterValidator(lambda text: excerpt(text, 200))]
    instances: list[str] = Field([], description="The ids of those in the process.")
    generation: int | None = None
    trainer: Trainer
    message: Annotated[str, AfterValidator(lambda text: excerpt(text, 2000))]
    signal: str | None = None
    code: int | None = None
    peak_ram_bytes: int | None = Field(None, le=2**64, description="Of the whole process, in this generation.")
    peak_vram_bytes: int | None = Field(None, le=2**64)
    log_tail: Annotated[str, AfterValidator(lambda text: excerpt(text, 6000))] = ""

    @model_validator(mode="after")
    def _mark_failed_spawn(self) -> "Event":
        """Where the kind tells, since a stored event may lack the field."""
        self.failed_spawn |= self.kind == "refused" or (self.kind, self.generation) == ("start_failed", 1)
        return self


class History:
    def __init__(self) -> None:
        # Apart, so that neither a night of recycling nor a client that keeps asking pushes a crash out.
        self._categories: dict[tuple[bool, bool], deque[Event]] = defaultdict(
            lambda: deque(maxlen=KEPT_OF_EACH_CATEGORY)
        )
        self._last_id = 0
        self._file: _File | None = None
        self._lock, self._news, self._closed = threading.Lock(), threading.Event(), threading.Event()

    @property
    def warnings(self) -> list[str]:
        return list(filter(None, (self._file.damage, self._file.why_unsaved))) if self._file else []

    def record(self, **fields: Any) -> None:
        self._keep(Event(id=self._last_id + 1, time=time.time(), **fields))
        self._news.set()

    def newest_first(self) -> list[Event]:
        with self._lock:
            events = [event for category in self._categories.values() for event in category]
        return sorted(events, key=lambda event: -event.id)

    @contextlib.contextmanager
    def kept_in(self, path: Path) -> Iterator[None]:
        """Reads what earlier daemons left there, and adds to it meanwhile."""
        file = self._file = _File(path)
        for event in file.read():
            self._keep(event)
        if file.is_damaged and not file.save(self.newest_first()[::-1]):
            self._news.set()
        writer = threading.Thread(target=self._write_behind, args=(file,), name="simd-events", daemon=True)
        writer.start()
        try:
            yield
        finally:
            self._closed.set()
            self._news.set()
            writer.join(_LAST_WRITE_SECONDS)

    def _keep(self, event: Event) -> None:
        with self._lock:
            self._categories[event.fault, event.failed_spawn].append(event)
        self._last_id = max(self._last_id, event.id)

    def _write_behind(self, file: "_File") -> None:
        last_round = False
        while not last_round and self._news.wait():
            self._news.clear()
            last_round = self._closed.is_set()
            saved = file.save(self.newest_first()[::-1])
            if not saved:
                self._news.set()
            self._closed.wait(_BATCH_SECONDS if saved else _RETRY_SECONDS)


class _File:
    """A header, then a line of JSON for each event. It is rewritten once half of it has been forgotten."""

    def __init__(self, path: Path) -> None:
        self._path, self._draft = path, path.with_suffix(".new")
        self._is_ours, self.is_damaged = True, False
        self.damage: str | None = None
        """What became of a damaged file."""
        self.why_unsaved: str | None = None
        self._last_id = 0
        self._lines: int | None = None
        """None while the file may end in half a line."""

    def read(self) -> Iterator[Event]:
        try:
            with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
                first = file.readline()
                header = _ANY_HEADER.search(first)
                if header and header[1] != b"1":
                    raise ValueError("it has a format that this simd does not read")
                self.is_damaged = bool(first and not header)
                for line in filter(bytes.strip, itertools.chain([] if header else [first], file)):
                    try:
                        yield Event.model_validate_json(line.lstrip(b"\0"))
                    except ValidationError:  # As a full disk or a power cut leaves it.
                        self.is_damaged = True
        except (OSError, ValueError) as error:
            self._is_ours = False
            self.why_unsaved = _warn(f"leaving {self._path} alone, so events are kept in memory only: {error}")

    def save(self, events: list[Event]) -> bool:
        """Takes all that are remembered, oldest first. False if it is worth trying again."""
        news = [event for event in events if event.id > self._last_id]
        if not ((news or self.is_damaged) and self._is_ours):
            return True
        try:
            if self._lines is None or self._lines + len(news) > 2 * len(events):
                _write(self._draft, os.O_CREAT | os.O_TRUNC, _HEADER, events)
                if self.is_damaged:
                    self._set_aside()
                self._draft.replace(self._path)
                self._lines = len(events)
            else:
                _write(self._path, os.O_APPEND, b"", news)
                self._lines += len(news)
        except OSError as error:
            problem = f"cannot write {self._path}, so events stay in memory for now: {error.strerror}"
            self._lines, self.why_unsaved = None, problem if self.why_unsaved else _warn(problem)
            with contextlib.suppress(OSError):
                self._draft.unlink()
            return False
        self._last_id, self.why_unsaved = news[-1].id if news else self._last_id, None
        return True

    def _set_aside(self) -> None:
        names = (self._path.with_name(f"{self._path.name}.damaged-{number}") for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        with contextlib.suppress(FileNotFoundError):  # Someone has removed it meanwhile.
            self._path.rename(aside)
            self.damage = _warn(
                f"the events file was damaged, and is set aside as {aside}; a new one has those that could be read"
            )
        self.is_damaged = False


def _warn(text: str) -> str:
    logger.warning("%s", text)
    return text


def _write(path: Path, flags: int, header: bytes, events: Iterable[Event]) -> None:
    with open(os.open(path, os.O_WRONLY | flags, 0o600), "wb") as file:
        file.write(header + b"".join(event.model_dump_json().encode() + b"\n" for event in events))
        file.flush()
        os.fsync(file.fileno())
