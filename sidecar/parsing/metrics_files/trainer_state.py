"""Hugging Face's `trainer_state.json`, and any JSON array of rows. A long history is never in memory at once."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from sidecar.parsing.lines.encoding import Utf8Transcoder
from sidecar.parsing.metrics_files.json_lines import JSON_SUFFIXES, MAX_NESTING, object_in, row_from
from sidecar.parsing.metrics_files.reader import FileHead, FormatMatch, Row, RowReader

TRAINER_STATE = "trainer_state.json"
MAX_ENTRY_BYTES = 1 << 18
_HISTORY_START = re.compile(rb'"log_history"\s{0,99}:\s{0,99}\[|\A\s{0,99}\[')
_TEXT = rb'[^{}"]++|"(?:[^"\\\n]|\\.)*+"'
_BETWEEN_ENTRIES = re.compile(rb"[\s,]*+")
_MAX_STEPS = re.compile(rb'"max_steps"\s*:\s*(\d{1,15})\D')


def _object_pattern(depth: int) -> bytes:
    """Matches a JSON object that holds objects down to this depth."""
    return rb"\{(?:%b)*+\}" % (_TEXT + b"|" + _object_pattern(depth - 1) if depth else _TEXT)


_ENTRY = re.compile(_object_pattern(MAX_NESTING))


class TrainerStateReader(RowReader):
    title = "a JSON array of rows"

    def __init__(self, path: PurePath) -> None:
        super().__init__(path)
        self._transcoder = Utf8Transcoder()
        self._buffer = b""
        self._line = 1
        self._started = self._ended = self._lost = False
        self._max_steps: float | None = None
        self._last: Row | None = None

    @classmethod
    def has_name(cls, path: str) -> bool:
        return path.endswith(".json")

    @classmethod
    def match(cls, head: FileHead) -> FormatMatch:
        start, named = _HISTORY_START.search(head.text), head.name.endswith(JSON_SUFFIXES)
        if start and b"log_history" in start[0]:
            found = named or head.text.lstrip().startswith(b"{")
        else:
            found = bool(start and named and head.text[start.end() :].lstrip().startswith(b"{"))
        return FormatMatch.CONTENT if found else FormatMatch.NONE

    def records_training(self, head: FileHead) -> bool:
        return head.name == TRAINER_STATE or super().records_training(head)

    def feed(self, data: bytes) -> Iterator[Row]:
        data = self._transcoder.feed(data)
        self._buffer = (self._buffer + data)[:MAX_ENTRY_BYTES] if self._ended else self._buffer + data
        return self._read(final=False)

    def settle(self) -> list[Row]:
        """The last row is held back for `max_steps`, which follows the history."""
        row, self._last = self._last, None
        if self._ended:
            self._note_max_steps(self._buffer)
        if row and self._max_steps:
            row.values["max_steps"] = self._max_steps
        return [row] if row else []

    def finish(self) -> Iterator[Row]:
        yield from self._read(final=True)
        if not self._ended:
            self._lose()
        yield from self.settle()

    def _read(self, *, final: bool) -> Iterator[Row]:
        position = 0 if self._started else self._find_history()
        buffer = self._buffer
        while self._started and not self._ended:
            gap = _BETWEEN_ENTRIES.match(buffer, position)
            position = self._advance(position, gap.end() if gap else position)
            self._ended = buffer.startswith(b"]", position)
            if self._ended or position == len(buffer):
                break
            entry = _ENTRY.match(buffer, position, position + MAX_ENTRY_BYTES)
            if not entry and not final and len(buffer) - position < MAX_ENTRY_BYTES:
                break
            if not entry or (record := object_in(entry[0].decode(errors="replace"))) is None:
                self._lose()
                following = buffer.find(b"{", position + 1)
                position = self._advance(position, following if following >= 0 else len(buffer))
                continue
            if row := row_from(record, self._line):
                yield from [self._last] if self._last else []
                self._last = row
            position, self._lost = self._advance(position, entry.end()), False
        self._buffer = buffer[position:]

    def _find_history(self) -> int:
        start = _HISTORY_START.search(self._buffer)
        if not start:
            return self._advance(0, max(0, len(self._buffer) - MAX_ENTRY_BYTES))
        self._started = True
        self._note_max_steps(self._buffer[: start.start()])
        return self._advance(0, start.end())

    def _note_max_steps(self, text: bytes) -> None:
        if found := _MAX_STEPS.search(text):
            self._max_steps = float(found[1])

    def _advance(self, start: int, end: int) -> int:
        self._line += self._buffer.count(b"\n", start, end)
        return end

    def _lose(self) -> None:
        if not self._lost:
            self._skip(f"line {self._line}")
        self._lost = True
