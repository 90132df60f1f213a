"""`--report` and `--termination-log`: the outcome in a file for another program."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from sidecar.model import Change, Report, Snapshot
from sidecar.outputs.background import BackgroundWriter
from sidecar.outputs.base import Output
from sidecar.render.style import Style
from sidecar.render.verdict import verdict
from sidecar.system.files import write_whole

TERMINATION_MESSAGE_BYTES = 4096


def report_json(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


class ReportFile(Output):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer = BackgroundWriter(str(path))

    def finish(self, snapshot: Snapshot) -> None:
        self._writer.submit(lambda: write_whole(self._path, self._content(snapshot.report)))

    def pending(self) -> bool:
        return self._writer.busy

    def problem(self) -> str | None:
        return self._writer.problem

    def _content(self, report: Report) -> bytes:
        return report_json(report)


class TerminationLog(ReportFile):
    """Also written while the job runs: an out-of-memory kill can take the whole container, and us with it."""

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        if changes:
            self.finish(snapshot)

    def _content(self, report: Report) -> bytes:
        return verdict(report, Style()).encode()[:TERMINATION_MESSAGE_BYTES].decode(errors="ignore").encode()
