"""MLflow's file store: `<run id>/metrics/<name>` has one line for each value, with its time and its step."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from sidecar.parsing.metrics_files.lines import LineReader
from sidecar.parsing.metrics_files.reader import FileHead, FormatMatch, Row
from sidecar.parsing.names import meaning_of
from sidecar.parsing.numbers import read_number

_METRIC_PATH = re.compile(r"(?:^|/)[0-9a-f]{8,32}/metrics/(?P<name>.+)")
# A data set's name and digest may follow.
_LINE = re.compile(r"\s*(?P<milliseconds>\d{10,14})\s+(?P<value>\S+)\s+(?P<step>-?\d{1,18})(?: .+ \S+)?\s*")


class MlflowFileReader(LineReader):
    title = "an MLflow metric"

    def __init__(self, path: PurePath) -> None:
        super().__init__(path)
        self._metric = _metric_name(path)
        self._has_rows = False

    @classmethod
    def has_name(cls, path: str) -> bool:
        found = _METRIC_PATH.search(path)
        return bool(found and meaning_of(found["name"]))

    @classmethod
    def match(cls, head: FileHead) -> FormatMatch:
        in_store = _METRIC_PATH.search(head.path.as_posix())
        if not (in_store or meaning_of(head.path.name)) or not head.lines:
            return FormatMatch.NONE
        # Outside a store the file may be a log, so every whole line must fit.
        lines = head.lines[:1] if in_store else head.lines[:-1] or head.lines
        return FormatMatch.CONTENT if all(map(_LINE.fullmatch, lines)) else FormatMatch.NONE

    def records_training(self, head: FileHead) -> bool:
        return meaning_of(self._metric) is not None

    def why_no_rows(self) -> str | None:
        if meaning_of(self._metric):
            return super().why_no_rows()
        return f"it is MLflow's metric '{self._metric}', which is no loss, step or epoch"

    def _rows(self, text: str, number: int, *, complete: bool) -> Iterable[Row]:
        if not text.strip():
            return ()
        line = _LINE.fullmatch(text)
        if not line or (value := read_number(line["value"])) is None:
            self._skip(f"line {number}")
            return ()
        # A job that gives no step has all its values stored at step 0.
        step = None if line["step"] == "0" and self._has_rows else int(line["step"])
        self._has_rows = True
        return [Row(values={self._metric: value}, step=step, line=number, written_at=int(line["milliseconds"]) / 1000)]


def _metric_name(path: PurePath) -> str:
    """A slash in a metric's name makes a folder."""
    found = _METRIC_PATH.search(path.as_posix())
    return found["name"] if found else path.stem
