"""`--report` and `--termination-log`: the outcome in a file for another program."""

from collections.abc import Sequence
from pathlib import Path

from sidecar.model import Change, Report, Snapshot
from sidecar.outputs.base import Output
from sidecar.outputs.retry import RetryQueue
from sidecar.render.style import Style
from sidecar.render.verdict import report_json, verdict
from sidecar.system.files import write_whole

TERMINATION_MESSAGE_BYTES = 4096


class ReportFile(Output):
    """The final report, as JSON."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._queue = RetryQueue(str(path), latest_only=True, retry=False)

    def finish(self, snapshot: Snapshot) -> None:
        self._queue.submit(lambda: write_whole(self._path, self._content(snapshot.report)))

    def pending(self) -> bool:
        return self._queue.pending()

    def problem(self) -> str | None:
        failure = self._queue.failure
        return f"Cannot write {self._path}: {failure}." if failure else None

    def _content(self, report: Report) -> bytes:
        return report_json(report)


class TerminationLog(ReportFile):
    """The verdict in words. It is also written while the job runs, since a kill can take the whole container."""

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        if changes:
            self.finish(snapshot)

    def _content(self, report: Report) -> bytes:
        return verdict(report, Style()).encode()[:TERMINATION_MESSAGE_BYTES].decode(errors="ignore").encode()
