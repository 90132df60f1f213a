"""A JSON object with one list for each metric, such as Keras's `history.history`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from sidecar.parsing.lines.encoding import Utf8Transcoder
from sidecar.parsing.metrics_files.json_lines import COMMENT_MARKS, SETTINGS_KEYS, object_in, values_in
from sidecar.parsing.metrics_files.reader import FileHead, FormatMatch, Row, RowReader, UnreadableFile, quantities_in
from sidecar.parsing.names import Quantity, meaning_of

MAX_BYTES = 64 << 20
MAX_NESTING = 3
_TRAILING_COMMA = re.compile(r",(?=\s*+[\]}])")
# pandas writes a list as an object with the keys "0", "1" and so on.
_LIST_OF_NUMBERS = re.compile(rb'"([^"\\]{1,80})"\s*:\s*(?:\[|\{\s*"0"\s*:)\s*"?(?:-?\d|NaN|-?Inf|nan|null)')


class HistoryReader(RowReader):
    """Lists of one length make rows together. Other lengths, as of a rarer validation, each make a series apart."""

    title = "a history of lists"

    def __init__(self, path: PurePath) -> None:
        super().__init__(path)
        self._transcoder = Utf8Transcoder()
        self._text = bytearray()
        self._done = False

    @classmethod
    def has_name(cls, path: str) -> bool:
        return path.endswith(".json")

    @classmethod
    def match(cls, head: FileHead) -> FormatMatch:
        lines = [line.strip() for line in head.lines if not line.startswith(COMMENT_MARKS)]
        if not (cls.has_name(head.name) and lines and lines[0].startswith("{")):
            return FormatMatch.NONE
        # A line of JSON Lines may hold a list too, but then more lines follow it, or it has a step of its own.
        first = object_in(lines[0])
        if first and (len(lines) > 1 or Quantity.STEP in quantities_in(_single_values(first))):
            return FormatMatch.NONE
        return FormatMatch.CONTENT if Quantity.LOSS in quantities_in(_list_names(head)) else FormatMatch.NONE

    def feed(self, data: bytes) -> Iterator[Row]:
        self._text += self._transcoder.feed(data)
        if len(self._text) > MAX_BYTES:
            raise UnreadableFile(f"it is a history of over {MAX_BYTES >> 20} MB; save it as CSV or JSON Lines")
        if not self._done and self._text[-256:].rstrip(b" \t\r\n`").endswith(b"}"):
            lines = self._text.decode(errors="replace").splitlines()
            text = "\n".join(line for line in lines if not line.startswith(COMMENT_MARKS))
            record = object_in(text) or object_in(_TRAILING_COMMA.sub("", text))
            self._done = record is not None
            yield from _rows(record or {})

    def finish(self) -> list[Row]:
        if not self._done:
            self._skip("its end")
        return []

    def why_no_rows(self) -> str | None:
        return None if self._done else "it is not a whole JSON object"

    def _names_in(self, head: FileHead) -> list[str]:
        return _list_names(head)


def _single_values(record: dict[str, Any]) -> list[str]:
    return [key for key, value in record.items() if isinstance(value, int | float)]


def _list_names(head: FileHead) -> list[str]:
    return [name.decode(errors="replace") for name in _LIST_OF_NUMBERS.findall(head.text)]


def _rows(record: dict[str, Any]) -> Iterator[Row]:
    by_length: defaultdict[int, dict[str, list[Any]]] = defaultdict(dict)
    for name, values in _lists(record, "", MAX_NESTING):
        by_length[len(values)][name] = values
    with_losses = [columns for _, columns in sorted(by_length.items()) if Quantity.LOSS in quantities_in(columns)]
    for index, columns in enumerate(reversed(with_losses)):
        series = next(iter(columns)) if index else ""
        for cells in zip(*columns.values(), strict=True):
            if row := values_in(dict(zip(columns, cells, strict=True))):
                yield Row(values=row, series=series)


def _lists(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, list[Any]]]:
    for key, value in record.items():
        if isinstance(value, dict) and "0" in value and all(map(str.isdigit, value)):
            value = list(value.values())
        if isinstance(value, list) and meaning_of(prefix + key):
            yield prefix + key, value
        elif isinstance(value, dict) and depth and key not in SETTINGS_KEYS:
            yield from _lists(value, prefix if key == "history" else f"{prefix}{key}/", depth - 1)
