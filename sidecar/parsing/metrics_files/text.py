"""Text formats: whole lines out of arbitrary pieces, and numbers as people write them."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from sidecar.parsing.lines.encoding import Utf8Transcoder, repair_lines
from sidecar.parsing.metrics_files.rows import Row, RowReader

MAX_LINE_BYTES = 1 << 20
PHASE_NAMES = frozenset({"mode", "phase", "split", "stage", "subset", "set", "type"})
"""Columns and keys whose text says whether a row is about training or validation."""

_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "none", "null", "-", "--"})
_WRAPPED = re.compile(r"(?:\[|(?:tf\.)?tensor\(\[?|np\.float\d+\(|array\(\[?)([^,)\]]+).*")
_WINDOWS_NON_FINITE = re.compile(r"-?(?:nan\(\w*\)|1\.#(?:ind|[qs]nan)0*|(1\.#inf0*|∞))")
_PART_OF_TOTAL = re.compile(r"(\d+) ?/ ?\d+")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")


class LineReader(RowReader):
    def __init__(self) -> None:
        super().__init__()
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
        for line in lines:
            yield from self._line(line, complete=True)
        if len(self._partial) > MAX_LINE_BYTES:
            self._partial, self._overlong = b"", True

    def finish(self) -> Iterator[Row]:
        line, self._partial = self._partial, b""
        if line or self._overlong:
            yield from self._line(line, complete=False)

    def _line(self, line: bytes, *, complete: bool) -> Iterable[Row]:
        self._number += 1
        overlong, self._overlong = self._overlong or len(line) > MAX_LINE_BYTES, False
        if overlong:
            self._skip(f"line {self._number}")
            return ()
        text = repair_lines(line).decode(errors="replace").strip("\0\x1a\ufeff")
        return self._rows(text, self._number, complete=complete)


def number_in(text: str, *, whole: bool = False) -> float | None:
    """None for a missing value; ValueError for what is no number. In a `whole` number, `1.500` is 1500."""
    if not whole or text.isdigit():
        try:
            return float(text)
        except ValueError:
            pass
    text = unicodedata.normalize("NFKC", text).strip().lower().replace("\u2212", "-")
    if text in _MISSING:
        return None
    if wrapped := _WRAPPED.fullmatch(text):
        return float(wrapped[1])
    if part := _PART_OF_TOTAL.fullmatch(text):
        return float(part[1])
    if special := _WINDOWS_NON_FINITE.fullmatch(text):
        return float("nan" if not special[1] else "-inf" if text.startswith("-") else "inf")
    text = text.replace(" ", "").replace("'", "")
    if whole and (grouped := _GROUPED.fullmatch(text)):
        return float(text.replace(grouped[1], ""))
    thousands = "." if text.rfind(",") > text.rfind(".") else ","
    return float(text.replace(thousands, "").replace(",", "."))
