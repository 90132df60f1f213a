"""Writes the run's record under the state folder. `outputs/archive.py` reads it."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from sidecar.model import Change, History, Snapshot
from sidecar.outputs.background import BackgroundWriter
from sidecar.outputs.base import Output
from sidecar.outputs.report_file import report_json
from sidecar.record.archive import EVENTS, FORMAT, REPORT, SERIES, Event, Series, prune
from sidecar.system.files import write_whole

REPORT_SECONDS = 5.0
SERIES_SECONDS = 30.0
MAX_EVENTS_BYTES = 4 << 20
MAX_UNWRITTEN_EVENTS = 500


class Record(Output):
    def __init__(self, folder: Path, history: Callable[[], History]) -> None:
        self._folder, self._history = folder, history
        self._writer = BackgroundWriter(f"the run's record in {folder.parent.parent}")
        self._events: deque[Event] = deque(maxlen=MAX_UNWRITTEN_EVENTS)
        self._series: deque[Series] = deque(maxlen=1)
        self._report_due = self._series_due = 0.0
        self._pruned = False

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        if not self._report_due:
            self._events.append(Event(FORMAT, "started", snapshot.now, report=snapshot.report))
        self._events.extend(Event(FORMAT, change.event, snapshot.now, incident=change.incident) for change in changes)
        if changes or snapshot.now >= self._report_due:
            self._save(snapshot)

    def finish(self, snapshot: Snapshot) -> None:
        self._events.append(Event(FORMAT, "finished", snapshot.now, report=snapshot.report))
        self._series_due = 0.0
        self._save(snapshot)

    def pending(self) -> bool:
        return self._writer.busy

    def problem(self) -> str | None:
        return self._writer.problem and f"{self._writer.problem} The job and its diagnosis go on without it."

    def _save(self, snapshot: Snapshot) -> None:
        self._report_due = snapshot.now + REPORT_SECONDS
        if snapshot.now >= self._series_due:
            young = snapshot.report.started_at and snapshot.now - snapshot.report.started_at.timestamp() < 60
            self._series_due = snapshot.now + (0 if young else SERIES_SECONDS)
            self._series.append(Series(FORMAT, snapshot.steps_total, snapshot.report.progress, self._history()))
        self._writer.submit(lambda: self._write(snapshot))

    def _write(self, snapshot: Snapshot) -> None:
        self._folder.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(0o700, exist_ok=True)
        self._append_events()
        write_whole(self._folder / REPORT, report_json(snapshot.report), 0o600)
        if self._series:
            write_whole(self._folder / SERIES, msgspec.json.encode(self._series.pop()), 0o600)
        if not self._pruned:
            self._pruned = True
            prune(self._folder.parent, snapshot.now)

    def _append_events(self) -> None:
        if not self._events:
            return
        with open(self._folder / EVENTS, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # a kill or a full disk cut the last line short
                    file.write(b"\n")
            while self._events:
                if file.tell() < MAX_EVENTS_BYTES or self._events[0].event == "finished":
                    file.write(msgspec.json.encode(self._events[0]) + b"\n")
                    file.flush()
                self._events.popleft()
