"""Turns what the tailer reads of one metrics file into readings, each row once."""

import contextlib
import logging
import math
import os
from collections.abc import Iterable, Iterator
from io import FileIO

from sidecar.observations import Reading
from sidecar.parsing.metrics_files.reader import FileHead, Row, RowReader, UnreadableFile
from sidecar.parsing.metrics_files.readings import RowHistory, RowInterpreter
from sidecar.parsing.metrics_files.registry import reader_for
from sidecar.sources.files.cursor import Cursor, Stamp, open_regular, stamp_of, status_of
from sidecar.sources.files.naming import shown, stream_of, unrotated
from sidecar.sources.files.tailer import FileEnd, RefusedFile, Tailer

logger = logging.getLogger(__name__)

MAX_FAILED_QUERIES = 5
"""A query may fail while the job makes or changes the database."""


class MetricsTail:
    """Follows one metrics file. A rewritten file is read again from its start, and `RowHistory` drops the repeats.

    An earlier run's rows are parsed too, and then dropped: the header is among them, and a rewrite may repeat them.
    """

    def __init__(
        self,
        path: str,
        *,
        old: Cursor | None = None,
        since: float = 0,
        after_step: float = -1,
        watched_since: float = 0,
    ) -> None:
        """Rows up to `old`, written before `since` or not after `after_step` are an earlier run's.

        A database holds every run of a project, so its rows from before `watched_since` are left out as well.
        """
        self.path = path
        """A run's `trainer_state.json` moves with each checkpoint, so the owner of the tail may change this."""
        self.name = shown(stream_of(path))
        self.reader: RowReader | None = None
        self.error: OSError | None = None
        self.stamp: Stamp | None = None
        self._old, self._since, self._after_step = old, since, after_step
        self._old_bytes = 0
        self._query_since = max(since, watched_since, old.modified_at if old else 0)
        self._queried: Stamp | None = None
        self._failed_queries = 0
        self._refusal: UnreadableFile | None = None
        self._tailer: Tailer | None = None
        self._tailed_path = path
        self._has_rows = self._just_changed = False
        self._history = RowHistory()
        self._interpreter = RowInterpreter(self.name)

    @property
    def not_understood(self) -> bool:
        if not self.stamp or not self.stamp[1] or self._has_rows or self._just_changed or self.error:
            return False
        return not (self.reader and self.reader.awaits_rows)

    def read(self) -> Iterator[Reading]:
        return self._interpreter.readings(self._rows())

    def finish(self) -> Iterator[Reading]:
        if self.reader and not self._refusal:
            with contextlib.suppress(UnreadableFile):
                yield from self._interpreter.readings(self._new(self.reader.finish()))

    def _rows(self) -> Iterator[Row]:
        before, self.error = self.stamp, None
        try:
            with open_regular(self.path) as file:
                self.stamp = stamp_of(status_of(file))
                if not self._tailer or self._tailed_path != self.path:
                    before = None
                    yield from self._start_tailer(file)
        except FileNotFoundError as error:  # the tailer looks for the rest under a rotated name
            self.error, self.stamp = error, None
        except OSError as error:
            self.error = error
        if self._refusal:
            self.error = self._refusal
        elif self.reader and self.reader.is_database:
            yield from self._query(self.reader)
        elif self._tailer and self.stamp != before:
            yield from self._follow(self._tailer)
        elif self._just_changed and self.reader:
            yield from self._new(self.reader.settle())
        self._just_changed = self.stamp != before

    def _start_tailer(self, file: FileIO) -> Iterator[Row]:
        yield from self._start_again(rotated=False)
        self._tailer = Tailer(status_of(file).st_mtime_ns + 1, self._recognise, keep_open=False)
        self._tailed_path = self.path
        self._old_bytes = self._old.offset if self._old and self._old.fits(file) else 0
        self._old = None

    def _recognise(self, data: bytes) -> bool:
        if not self.reader and (reader := reader_for(FileHead(unrotated(self.path), data))):
            logger.info("Reading %s as %s", self.name, reader.title)
            self.reader, self._interpreter.held_out = reader, reader.is_held_out()
        return self.reader is not None and not self.reader.is_database

    def _query(self, reader: RowReader) -> Iterator[Row]:
        # With a write-ahead log, rows are added while the file itself stays as it is.
        if not self.stamp or (self.stamp == self._queried and not os.path.exists(f"{self.path}-wal")):
            return
        try:
            yield from reader.query(self._query_since)
            self._queried, self._failed_queries = self.stamp, 0
        except UnreadableFile as error:
            self._failed_queries += 1
            if self._failed_queries > MAX_FAILED_QUERIES:
                self.error = error

    def _follow(self, tailer: Tailer) -> Iterator[Row]:
        try:
            for event in tailer.read([self.path]):
                if not isinstance(event, FileEnd):
                    yield from self._parse(event.data)
                elif not (event.rotated and event.mid_line and self.reader and self.reader.line_based):
                    yield from self._start_again(rotated=event.rotated)
        except UnreadableFile as refusal:
            self.error = self._refusal = refusal
        if self.reader and self.reader.is_database:  # only just recognised
            yield from self._query(self.reader)
        if (error := tailer.errors.get(self.path)) and not isinstance(error, RefusedFile):
            self.error, self.stamp = error, None

    def _parse(self, data: bytes) -> Iterator[Row]:
        assert self.reader, "the tailer passes on only files that were recognised"
        if self._old_bytes:
            old, data = data[: self._old_bytes], data[self._old_bytes :]
            self._old_bytes -= len(old)
            list(self._new(self.reader.feed(old)))
            if not self._old_bytes:
                list(self._new(self.reader.settle()))
            self.reader.damaged, self.reader.first_damage = 0, ""
        yield from self._new(self.reader.feed(data))

    def _start_again(self, *, rotated: bool) -> Iterator[Row]:
        if before := self.reader:
            yield from self._new(before.settle())
            self.reader, self._old_bytes = before.successor(), 0
            self._history.start_again()
            if rotated:  # a rewritten file shows its damage again by itself
                self.reader.damaged, self.reader.first_damage = before.damaged, before.first_damage

    def _new(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            self._has_rows = True
            earlier = (row.written_at or math.inf) < self._since or row.values.get("step", math.inf) <= self._after_step
            if self._history.is_new(row) and not earlier:
                yield row
