"""Keeps a copy of the metrics somewhere that Prometheus can reach and that outlasts us."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from sidecar.model import Change, Snapshot
from sidecar.outputs.base import QueuedOutput

REFRESH_SECONDS = 15


class MetricsPush(QueuedOutput, ABC):
    """Writes all metrics when the verdict changes, at intervals, and at the end."""

    def __init__(self, name: str) -> None:
        super().__init__(name, latest_only=True)
        self._due = 0.0
        self._verdict: tuple[str, str] | None = None

    @abstractmethod
    def write(self, snapshot: Snapshot) -> None:
        """Replaces the copy, or raises `DeliveryError` or `OSError`. Called in the queue's thread."""

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        report = snapshot.report
        verdict = report.state, report.root_cause.kind if report.root_cause else report.status
        if verdict != self._verdict or snapshot.now >= self._due:
            self._verdict, self._due = verdict, snapshot.now + REFRESH_SECONDS
            self._queue.submit(partial(self.write, snapshot))

    def finish(self, snapshot: Snapshot) -> None:
        if snapshot.report.state == "running":
            # A copy that says "running" for ever would pass for a sidecar that vanished.
            snapshot = replace(snapshot, report=replace(snapshot.report, state="unknown"))
        self._queue.submit(partial(self.write, snapshot))
        super().finish(snapshot)
