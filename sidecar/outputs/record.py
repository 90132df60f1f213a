"""Keeps the run's record up to date, and takes the lines of the tool's own log."""

from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from sidecar.model import Change, History, Report, Snapshot
from sidecar.outputs.base import Output
from sidecar.outputs.retry import RetryQueue
from sidecar.record.archive import FORMAT, REPORT, SERIES, Event, StoredSeries
from sidecar.record.prune import prune
from sidecar.record.writer import append_events, append_log, replace_file
from sidecar.render.verdict import report_json

REPORT_SECONDS = 5.0
SERIES_SECONDS = 30.0
"""A young run's series are written whenever its age has doubled, so that one that is killed early has its curves."""
YOUNG_RUN_SECONDS = 60.0
MAX_COMMAND_CHARS = 4000
MAX_UNWRITTEN = 500
"""Events, and entries of the log. While the disk is slow or full, the oldest give way."""


class Record(Output):
    """Callers only put aside what is new. The queue's thread writes all that is not yet on disk."""

    def __init__(
        self, folder: Path, history: Callable[[], History], *, command: str = "", may_have_peers: bool = False
    ) -> None:
        self._folder, self._history, self._command = folder, history, command[:MAX_COMMAND_CHARS]
        self._queue = RetryQueue("the run's record", latest_only=True, retry=False)
        self._events: deque[Event] = deque(maxlen=MAX_UNWRITTEN)
        self._log: deque[str] = deque(maxlen=MAX_UNWRITTEN)
        self._snapshot: Snapshot | None = None
        self._series: StoredSeries | None = None
        self._written_snapshot: Snapshot | None = None
        self._written_series: StoredSeries | None = None
        self._report_due = self._series_due = 0.0
        self._pruned, self._may_have_peers = False, may_have_peers

    def add_to_log(self, text: str) -> None:
        """For any thread."""
        self._log.append(text)
        self._queue.submit(self._write)

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        if not self._report_due:
            self._events.append(Event(FORMAT, "started", snapshot.now, report=snapshot.report, command=self._command))
        self._events.extend(Event(FORMAT, change.event, snapshot.now, incident=change.incident) for change in changes)
        was_without_loss = self._snapshot is None or self._snapshot.report.progress.loss is None
        has_first_loss = was_without_loss and snapshot.report.progress.loss is not None
        if changes or has_first_loss or snapshot.now >= self._report_due:
            self._save(snapshot)

    def finish(self, snapshot: Snapshot) -> None:
        self._events.append(Event(FORMAT, "finished", snapshot.now, report=snapshot.report))
        self._series_due = 0.0
        self._save(snapshot)

    def pending(self) -> bool:
        return self._queue.pending()

    def problem(self) -> str | None:
        if failure := self._queue.failure:
            state = self._folder.parent.parent
            return f"Cannot write the run's record in {state}: {failure}. The job and its diagnosis go on without it."
        return None

    def _save(self, snapshot: Snapshot) -> None:
        report, now = snapshot.report, snapshot.now
        self._report_due = now + REPORT_SECONDS
        self._snapshot = snapshot
        if now >= self._series_due:
            age = now - report.started_at.timestamp() if report.started_at else SERIES_SECONDS
            self._series_due = now + min(age, SERIES_SECONDS)
            self._series = StoredSeries(FORMAT, snapshot.steps_total, report.progress, self._history())
        self._queue.submit(self._write)

    def _write(self) -> None:
        append_events(self._folder, self._events)
        snapshot, series = self._snapshot, self._series
        if snapshot and snapshot is not self._written_snapshot:
            replace_file(self._folder / REPORT, report_json(snapshot.report))
            self._written_snapshot = snapshot
        if series and series is not self._written_series:
            replace_file(self._folder / SERIES, msgspec.json.encode(series))
            self._written_series = series
        append_log(self._folder, self._log)
        if snapshot and not self._pruned and not (self._may_have_peers and _is_starting(snapshot)):
            self._pruned = True
            if not self._shares_records_with_first_node(snapshot.report):
                prune(self._folder.parent, snapshot.now)

    def _shares_records_with_first_node(self, report: Report) -> bool:
        """That node prunes. If each did, a thousand nodes would each read a thousand records, and all at once."""
        first = report.job.nodes[0].run_id if report.job and report.job.nodes else self._folder.name
        return first != self._folder.name and self._folder.with_name(first).exists()


def _is_starting(snapshot: Snapshot) -> bool:
    """The other nodes may not all be known yet."""
    started = snapshot.report.started_at
    young = started is not None and snapshot.now - started.timestamp() < YOUNG_RUN_SECONDS
    return young and snapshot.report.state == "running"
