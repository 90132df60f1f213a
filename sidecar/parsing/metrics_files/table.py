"""CSV and TSV, as Lightning, Keras and Ultralytics write them and as people save them."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple, Self

from sidecar.parsing.metrics_files.lines import MAX_LINE_BYTES, PHASE_NAMES, LineReader
from sidecar.parsing.metrics_files.reader import FileHead, FormatMatch, ReadAs, Row, UnreadableFile
from sidecar.parsing.names import Quantity, meaning_of
from sidecar.parsing.numbers import read_number
from sidecar.rules.words import WORDS

if TYPE_CHECKING:
    from sidecar.parsing.metrics_files.table_bulk import BulkTable

SEPARATORS = ",;\t|"
MAX_LINES_PER_ROW = 8
"""A quoted cell may hold line breaks, but a stray quote must not swallow the file."""
MAX_HEADER_WORDS = 6
MAX_COLUMNS = 10_000
MIN_LINES_FOR_BULK = 2000
"""Fewer are read sooner than NumPy is loaded."""
MAX_LINES_SINGLY = 200
MAX_LINES_ABOVE_HEADER = 3
"""In a file whose name does not say that it is a table."""
_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "none", "null", "-", "--"})
_WHOLE = (Quantity.STEP, Quantity.TOTAL_STEPS)
_ESSENTIAL = (Quantity.LOSS, Quantity.STEP, Quantity.EPOCH)
_METRIC_NAME_COLUMNS = ("tag", "metric", "key", "name")
_NUMBER = re.compile(r"[-+]?(?:[\d.,]+(?:e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_HOLDS_A_VALUE = re.compile(r"[=:]\s*[-+]?(?:\.?\d|nan|inf)|\s(?:\d+\.\d|nan$)", re.IGNORECASE)


class TableColumn(NamedTuple):
    position: int
    name: str
    whole: bool = False
    essential: bool = True
    """Nonsense in this column costs the whole row, not just the cell."""


class TableHeader(NamedTuple):
    separator: str
    width: int
    columns: list[TableColumn]
    """Only those that say something about progress."""
    phase: int | None
    name_and_value: tuple[int, int] | None
    """In a long table each row holds one metric: the columns of its name and its value."""


class TableReader(LineReader):
    """Reads a table line by line, whatever was done to it, and long runs of plain rows in bulk."""

    title = "a table"

    def __init__(self, path: PurePath, header: TableHeader | None = None) -> None:
        super().__init__(path)
        self.header = header
        self._has_rows = False
        self._open_quote: list[tuple[str, int]] = []
        self._bulk: BulkTable | None = None
        """Set while the last lines were read in bulk."""

    @classmethod
    def has_name(cls, path: str) -> bool:
        return path.endswith((".csv", ".tsv"))

    @classmethod
    def match(cls, head: FileHead) -> FormatMatch:
        """Without the name this is strict, because a log must never pass: a header near the top, then mostly rows."""
        if cls.has_name(head.name):
            return FormatMatch.NONE if head.binary_kind else FormatMatch.NAME
        for index, line in enumerate(head.lines[: MAX_LINES_ABOVE_HEADER + 1]):
            if (header := _header_in(line)) and len(header.columns) > 1:
                body = head.lines[index + 1 :]
                rows = list(cls(head.path, header).feed("\n".join([*body, ""]).encode()))
                return FormatMatch.CONTENT if len(rows) >= max(1, len(body) / 2) else FormatMatch.NONE
        return FormatMatch.NONE

    def successor(self) -> Self:
        """A rotated file often starts with no header."""
        return type(self)(self.path, self.header)

    def read_as(self, head: FileHead, read_again: Callable[[], Iterable[bytes]] | None, *, named: bool) -> ReadAs:
        """A table under another name may be what a job printed, with a traceback below it."""
        return ReadAs.ROWS if self.has_name(head.name) else ReadAs.ROWS | ReadAs.LOG

    @property
    def awaits_rows(self) -> bool:
        return self.header is not None

    def why_no_rows(self) -> str | None:
        if self.header:
            return super().why_no_rows()
        if self.damaged:
            return f"its {self.first_damage} is over {MAX_LINE_BYTES >> 20} MB long, and no other line is a header"
        return "no row of it is a header with a column for the loss, the step or the epoch"

    def _names_in(self, head: FileHead) -> list[str]:
        names = super()._names_in(head)
        return names + [column.name for column in self.header.columns] if self.header else names

    def finish(self) -> Iterator[Row]:
        yield from super().finish()
        while self._open_quote:
            yield from self._give_up_on_quote()

    def _whole_lines(self, lines: list[bytes]) -> Iterator[Row]:
        if len(lines) < MIN_LINES_FOR_BULK:
            return self._singly(lines)
        return self._in_bulk(lines)

    def _singly(self, lines: list[bytes]) -> Iterator[Row]:
        self._bulk = None
        return super()._whole_lines(lines)

    def _in_bulk(self, lines: list[bytes]) -> Iterator[Row]:
        """A block with a line that is not plain is halved, until only a few lines round that one are read singly."""
        if not self._has_rows or len(lines) <= MAX_LINES_SINGLY:
            yield from self._singly(lines[:MAX_LINES_SINGLY])
            lines = lines[MAX_LINES_SINGLY:]
        header = self.header
        if not (lines and header and self._has_rows) or header.name_and_value or header.phase is not None:
            yield from self._singly(lines)
            return
        from sidecar.parsing.metrics_files.table_bulk import BulkTable

        columns = {column.name: column.position for column in header.columns}
        self._bulk = self._bulk or BulkTable(header.separator, header.width, columns)
        if self._open_quote or (kept := self._bulk.kept_lines(lines)) is None:
            yield from self._in_bulk(lines[: len(lines) // 2])
            yield from self._in_bulk(lines[len(lines) // 2 :])
            return
        lines_before = self._number
        for position, earlier in kept:
            passed, self._number = lines_before + position - self._number, lines_before + position
            for row in self._line(lines[position], complete=True):
                row.earlier, row.rows_passed = earlier, passed
                yield row

    def _rows(self, text: str, number: int, *, complete: bool) -> Iterator[Row]:
        if not self.header and (width := _width(text)) > MAX_COLUMNS and self.has_name(self.path.name.lower()):
            raise UnreadableFile(f"line {number} has {width:,} columns, and a table may have {MAX_COLUMNS:,}")
        if self._open_quote or (self.header and _opens_quote(text, self.header.separator)):
            self._open_quote.append((text, number))
            text, number = " ".join(line for line, _ in self._open_quote), self._open_quote[0][1]
            if text.count('"') % 2:
                if len(self._open_quote) >= MAX_LINES_PER_ROW:
                    yield from self._give_up_on_quote()
                return
            self._open_quote = []
        if not text.strip(SEPARATORS + ' "') or text.startswith("```"):
            return
        try:
            row = self._row(text, number, complete=complete)
        except (ValueError, csv.Error):
            # Not numbers: the header, a new header further down, a title, a row of units, a comment, or damage.
            header = _header_in(text.lstrip("# "))
            if header and (not self._has_rows or len(header.columns) > 1):
                self.header = header
            elif self.header and not text.startswith("#") and (self._has_rows or re.search(r"\d", text)):
                self._skip(f"line {number}")
            return
        if row:
            self._has_rows = True
            yield row

    def _give_up_on_quote(self) -> Iterator[Row]:
        (_, number), *rest = self._open_quote
        self._open_quote = []
        self._skip(f"line {number}")
        for text, number in rest:
            yield from self._rows(text, number, complete=True)

    def _row(self, text: str, number: int, *, complete: bool) -> Row | None:
        if not (header := self.header):
            raise ValueError("no header yet")
        cells = _cells(text, header.separator)
        short = len(cells) < header.width
        if any(cell.strip() for cell in cells[header.width :]) or (short and (len(cells) == 1 or not complete)):
            raise ValueError("the row does not fit the header")
        cells += [""] * (header.width - len(cells))
        wanted = header.columns
        if header.name_and_value and meaning_of(name := cells[header.name_and_value[0]].strip()):
            wanted = [*wanted, TableColumn(header.name_and_value[1], name)]
        values = {}
        for position, name, whole, essential in wanted:
            if not cells[position]:
                continue
            if (value := read_number(cells[position], whole=whole)) is not None:
                values[name] = value
            elif essential and cells[position].strip().lower() not in _MISSING:
                raise ValueError("not a number")
        held_out = header.phase is not None and cells[header.phase].strip().lower() in WORDS.validation
        return Row(values=values, line=number, held_out=held_out) if values else None


def _header_in(text: str) -> TableHeader | None:
    """The header that this line is, if it names at least one column of interest."""
    if _width(text) > MAX_COLUMNS:
        return None
    separator = max(SEPARATORS, key=text.count)
    try:
        names = [unicodedata.normalize("NFKC", cell).strip() for cell in _cells(text, separator)]
    except csv.Error:
        return None
    columns = [
        TableColumn(
            position, name, meaning.quantity in _WHOLE, meaning.quantity in _ESSENTIAL and not meaning.validation
        )
        for position, name in enumerate(names)
        if len(name.split()) <= MAX_HEADER_WORDS and (meaning := meaning_of(name))
    ]
    if not columns or any(_HOLDS_A_VALUE.search(column.name) for column in columns):
        return None
    if 2 * sum(bool(_NUMBER.fullmatch(name)) for name in names) >= len(names):
        return None
    positions = {name.lower(): position for position, name in enumerate(names)}
    phase = next((position for name, position in positions.items() if name in PHASE_NAMES), None)
    metric = next((positions[name] for name in _METRIC_NAME_COLUMNS if name in positions), None)
    long_form = (metric, positions["value"]) if metric is not None and "value" in positions else None
    return TableHeader(separator, len(names), columns, phase, long_form)


def _width(text: str) -> int:
    return max(map(text.count, SEPARATORS)) + 1


def _cells(text: str, separator: str) -> list[str]:
    if '"' not in text:
        return text.split(separator)
    return next(csv.reader([text], delimiter=separator, skipinitialspace=True))


def _opens_quote(text: str, separator: str) -> bool:
    return text.count('"') % 2 == 1 and any(cell.lstrip().startswith('"') for cell in text.split(separator))
