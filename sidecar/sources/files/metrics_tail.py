"""Follows one metrics file through appends, rewrites and rotations, so that each row is passed on once."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import PurePath

from sidecar.observations import Reading
from sidecar.parsing.metrics_files.readings import RowHistory, RowInterpreter
from sidecar.parsing.metrics_files.recognise import HEAD_BYTES, reader_for
from sidecar.parsing.metrics_files.records import RecordReader
from sidecar.parsing.metrics_files.rows import Row, RowReader
from sidecar.parsing.metrics_files.text import LineReader
from sidecar.sources.files.cursor import Cursor, Stamp, bytes_at, open_regular, stamp_of, status_of
from sidecar.sources.files.naming import shown, stream_of, unrotated
from sidecar.sources.files.rotation import is_rotation_of, relatives


class MetricsTail:
    """The file is opened only to be read: on NFS, a file that we held open would stop the job removing its folder."""

    def __init__(self, path: str, *, old: Cursor | None = None, since: float = 0, after_step: float = -1) -> None:
        """Rows up to `old`, written before `since` or not after `after_step` are an earlier run's."""
        self.path = path
        self.name = shown(stream_of(path))
        self.reader: RowReader | None = None
        self.error: OSError | None = None
        self.stamp: Stamp | None = None
        self.rows = 0
        self.unsettled = False
        """It grew at the last look, so the rest of a step may still come."""
        self._old, self._since, self._after_step = old, since, after_step
        self._cursor, self._index = Cursor(), 0
        self._read_until_ns = 0
        self._history = RowHistory()
        self._interpreter = RowInterpreter(self.name, PurePath(path))

    def read(self) -> Iterator[Reading]:
        return self._interpreter.readings(self._rows())

    def finish(self) -> Iterator[Reading]:
        return self._interpreter.readings(self._new(self.reader.finish() if self.reader else ()))

    def _rows(self) -> Iterator[Row]:
        was_unsettled, self.unsettled, self.error = self.unsettled, False, None
        try:
            with open_regular(self.path) as file:
                if (stamp := stamp_of(status_of(file))) != self.stamp:
                    self.unsettled = True
                    yield from self._follow(file)
                    self.stamp, self._read_until_ns = stamp, max(self._read_until_ns, stamp[0])
        except OSError as error:
            self.error = error
            if isinstance(error, FileNotFoundError) and self.stamp:
                yield from self._rotated()
        if was_unsettled and not self.unsettled and self.reader:
            yield from self._new(self.reader.settle())

    def _follow(self, file: FileIO) -> Iterator[Row]:
        if not self._cursor.fits(file) or (self._read_until_ns and not self._cursor.offset):
            yield from self._rotated()
        if old := self._old:
            self._old = None
            if old.fits(file):
                self._pass_over(file, old)
        yield from self._new(self._parse(file))

    def _rotated(self) -> Iterator[Row]:
        """Reads what a rotation took away before we saw it, and starts again."""
        continued = not self._cursor.offset
        for relative, file in relatives(self.path, self._read_until_ns):
            with file:
                modified = status_of(file).st_mtime_ns
                if not continued and self._cursor.fits(file):
                    continued = True
                elif not (continued and is_rotation_of(relative, self.path) and modified > self._read_until_ns):
                    continue
                yield from self._new(self._parse(file))
                self._read_until_ns = max(self._read_until_ns, modified)
                yield from self._start_again(carry_line=True)
        yield from self._start_again(carry_line=False)

    def _start_again(self, *, carry_line: bool) -> Iterator[Row]:
        cursor, self._cursor, self.stamp = self._cursor, Cursor(), None
        cut_in_two = carry_line and cursor.mid_line and isinstance(self.reader, LineReader)
        if self.reader and cursor.offset and not cut_in_two:
            yield from self._new(self.reader.settle())
            before, self.reader, self._index = self.reader, self.reader.successor(), 0
            if carry_line:  # a rewritten file shows its damage again
                self.reader.damaged, self.reader.first_damage = before.damaged, before.first_damage

    def _pass_over(self, file: FileIO, old: Cursor) -> None:
        """Text is read all the same, for its header and so that a rewrite cannot bring the old rows back."""
        reader = self._recognise(file)
        if isinstance(reader, RecordReader):
            self._cursor = old
        elif reader:
            deque(self._new(self._parse(file, old.offset)), maxlen=0)
            deque(self._new(reader.settle()), maxlen=0)
            reader.damaged, reader.first_damage = 0, ""

    def _recognise(self, file: FileIO) -> RowReader | None:
        name = PurePath(unrotated(self.path)).name
        self.reader = self.reader or reader_for(name, bytes_at(file, 0, HEAD_BYTES))
        return self.reader

    def _parse(self, file: FileIO, until: int | None = None) -> Iterator[Row]:
        if reader := self._recognise(file):
            for data in self._cursor.read(file, until):
                yield from reader.feed(data)

    def _new(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            self._index += 1
            self.rows += 1
            earlier = (row.written_at or math.inf) < self._since or row.values.get("step", math.inf) <= self._after_step
            if self._history.is_new(self._index - 1, row) and not earlier:
                yield row
