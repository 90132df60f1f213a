"""The base of the formats that have a row on each line: whole lines out of arbitrary pieces."""

from collections.abc import Iterable, Iterator
from pathlib import PurePath

from sidecar.parsing.lines.encoding import Utf8Transcoder
from sidecar.parsing.metrics_files.reader import Row, RowReader

MAX_LINE_BYTES = 1 << 20
PHASE_NAMES = frozenset({"mode", "phase", "split", "stage", "subset", "set", "type"})
"""Columns and keys whose text says whether a row is about training or validation."""


class LineReader(RowReader):
    line_based = True

    def __init__(self, path: PurePath) -> None:
        super().__init__(path)
        self._transcoder = Utf8Transcoder()
        self._partial = b""
        self._overlong = self._after_return = False
        self._number = 0

    def _rows(self, text: str, number: int, *, complete: bool) -> Iterable[Row]:
        """`complete` is False for a last line with no line break."""
        raise NotImplementedError

    def feed(self, data: bytes) -> Iterator[Row]:
        if not (data := self._transcoder.feed(data)):
            return
        rest = data.removeprefix(b"\n") if self._after_return else data
        self._after_return = data.endswith(b"\r")
        *lines, self._partial = (self._partial + rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")).split(b"\n")
        yield from self._whole_lines(lines)
        if len(self._partial) > MAX_LINE_BYTES:
            self._partial, self._overlong = b"", True

    def finish(self) -> Iterator[Row]:
        line, self._partial = self._partial, b""
        if line or self._overlong:
            yield from self._line(line, complete=False)

    def _whole_lines(self, lines: list[bytes]) -> Iterator[Row]:
        for line in lines:
            yield from self._line(line, complete=True)

    def _line(self, line: bytes, *, complete: bool) -> Iterable[Row]:
        self._number += 1
        overlong, self._overlong = self._overlong or len(line) > MAX_LINE_BYTES, False
        if overlong:
            self._skip(f"line {self._number}")
            return ()
        text = line.decode(errors="replace").strip("\0\x1a\ufeff")
        return self._rows(text, self._number, complete=complete)
