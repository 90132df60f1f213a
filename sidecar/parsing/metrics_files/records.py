"""Binary files of length-prefixed records: cutting them up, finding the way back after damage, grouping by step."""

import os
import struct
from collections.abc import Iterator
from pathlib import PurePath
from typing import ClassVar, NamedTuple

from sidecar.parsing.metrics_files.reader import FileHead, FormatMatch, Row, RowReader
from sidecar.parsing.names import meaning_of
from sidecar.rules.words import WORDS

MAX_HELD_RECORD_BYTES = 1 << 20
"""Larger records are images, graphs and embeddings. They are counted off as they pass."""
MAX_RECORD_BYTES = 1 << 31
MAX_BYTES_AFTER_DAMAGE = 1 << 16
"""After damage only a small record is believed: a false length would swallow all the good ones behind it."""
MAX_TAGS_PER_ROW = 256
MAX_TAG_BYTES = 256
_EXPORT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt")
HF_SUMMARY_TAG = f"train/{WORDS.run_summary_name}"
"""Opens Hugging Face's closing summary, which shares the last step's number but is not a step."""


class Scalar(NamedTuple):
    tag: str
    value: float
    step: int | None
    written_at: float | None
    series: str = ""


class ScalarRows:
    """Writers store each tag's value apart. This joins the values of one step into a row."""

    def __init__(self) -> None:
        self._row: Row | None = None

    def add(self, scalar: Scalar) -> list[Row]:
        """The row that this scalar shows to be complete, if any."""
        tag, row = WORDS.run_summary_name if scalar.tag == HF_SUMMARY_TAG else scalar.tag, self._row
        is_summary = tag == WORDS.run_summary_name
        if not is_summary and meaning_of(tag) is None:
            return []
        has_room = row is not None and len(row.values) < MAX_TAGS_PER_ROW and tag not in row.values
        if row and has_room and (row.step, row.series) == (scalar.step, scalar.series) and not is_summary:
            row.values[tag] = scalar.value
            return []
        self._row = Row(
            values={tag: scalar.value}, step=scalar.step, written_at=scalar.written_at, series=scalar.series
        )
        return [row] if row else []

    def flush(self) -> list[Row]:
        row, self._row = self._row, None
        return [row] if row else []


class RecordReader(RowReader):
    """Cuts a file into records, and joins the scalars of one step into a row.

    A record that does not check out is not trusted to say where it ends: the reader searches for the next start.
    """

    name_mark: ClassVar[str]
    """What the writers put in each file's name."""
    header_bytes: ClassVar[int]
    trailer_bytes: ClassVar[int]
    probe_bytes: ClassVar[int]
    """How much of a record `payload_size` looks at."""

    def __init__(self, path: PurePath) -> None:
        super().__init__(path)
        self.sound_records = 0
        self._buffer = bytearray()
        self._offset = 0
        self._passing = 0
        self._lost = False
        self._rows = ScalarRows()

    @classmethod
    def has_name(cls, path: str) -> bool:
        return cls.name_mark in os.path.basename(path)

    @classmethod
    def match(cls, head: FileHead) -> FormatMatch:
        too_short = len(head.data) < cls.probe_bytes
        if not too_short and cls.payload_size(head.data[: cls.probe_bytes]) is not None:
            return FormatMatch.SIGNATURE
        # An export, such as `events.out.tfevents.1.json`, keeps the mark.
        is_binary = (too_short or b"\0" in head.data) and not head.name.endswith(_EXPORT_SUFFIXES)
        return FormatMatch.NAME if cls.has_name(head.name) and is_binary else FormatMatch.NONE

    def records_training(self, head: FileHead) -> bool:
        return True

    @property
    def awaits_rows(self) -> bool:
        return True

    def why_no_rows(self) -> str | None:
        if self.damaged and not self.sound_records:
            return "it is named like a TensorBoard or VisualDL file, but holds no sound record"
        return None

    @classmethod
    def payload_size(cls, probe: bytes) -> int | None:
        """None if no record starts with these bytes."""
        raise NotImplementedError

    def _next_start(self, data: bytearray, position: int) -> int | None:
        """The next place from `position` on where a record might start."""
        raise NotImplementedError

    def _scalars(self, payload: bytes, trailer: bytes) -> list[Scalar]:
        """Raises ValueError or struct.error for a damaged record."""
        raise NotImplementedError

    def feed(self, data: bytes) -> Iterator[Row]:
        passed = min(self._passing, len(data))
        self._passing -= passed
        self._offset += passed
        self._buffer += memoryview(data)[passed:]
        return self._read(final=False)

    def settle(self) -> list[Row]:
        return self._rows.flush()

    def finish(self) -> Iterator[Row]:
        yield from self._read(final=True)
        if self._buffer or self._passing:
            self._lose(0)
        yield from self.settle()

    def _read(self, *, final: bool) -> Iterator[Row]:
        buffer, position = self._buffer, 0
        while len(buffer) - position >= self.probe_bytes:
            size = self.payload_size(bytes(buffer[position : position + self.probe_bytes]))
            scalars = None
            if size is not None and not (self._lost and size > MAX_BYTES_AFTER_DAMAGE):
                start = position + self.header_bytes
                end = start + size + self.trailer_bytes
                if size > MAX_HELD_RECORD_BYTES:
                    self._passing = max(0, end - len(buffer))
                    position = end - self._passing
                    continue
                if end <= len(buffer):
                    scalars = self._try(bytes(buffer[start : start + size]), bytes(buffer[start + size : end]))
                elif not final:
                    break
            if scalars is None:
                # The length may be the damaged part, or a crash may have cut the record short: do not trust it.
                self._lose(position)
                found = self._next_start(buffer, position + 1)
                position = len(buffer) - self.probe_bytes + 1 if found is None else found
                continue
            position, self._lost = end, False
            self.sound_records += 1
            for scalar in scalars:
                yield from self._rows.add(scalar)
        del buffer[:position]
        self._offset += position

    def _try(self, payload: bytes, trailer: bytes) -> list[Scalar] | None:
        try:
            return self._scalars(payload, trailer)
        except (ValueError, struct.error):
            return None

    def _lose(self, position: int) -> None:
        if not self._lost:
            self._skip(f"byte {self._offset + position}")
        self._lost = True
