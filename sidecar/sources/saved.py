"""Finished logs and metrics files, for `scan`."""

import contextlib
import gzip
import io
import itertools
import os
import re
import stat
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import BinaryIO, cast

from sidecar.model import UserError
from sidecar.observations import LogChunk, LogEnd, Observation, SourceStatus
from sidecar.parsing.metrics_files.json_lines import JsonLinesReader
from sidecar.parsing.metrics_files.readings import RowHistory, RowInterpreter
from sidecar.parsing.metrics_files.recognise import (
    HEAD_BYTES,
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    binary_kind,
    carries_log_messages,
    is_training_record,
    quantities_in,
    reader_for,
)
from sidecar.parsing.metrics_files.records import RecordReader
from sidecar.parsing.metrics_files.rows import Row, RowReader
from sidecar.parsing.metrics_files.table import TableReader
from sidecar.sources.files.naming import checkpoint_of, damage_in, shown, summed_up, unrotated
from sidecar.sources.files.run_folder import oldest_first, run_files

CHUNK_BYTES = 1 << 20
STDIN = "-"
_GZIP_MARK = b"\x1f\x8b"
_FAILURE_WORDS = re.compile(rb"Traceback|Error|Exception|Assertion|Segmentation|Killed|Aborted")


class _NotUnderstood(Exception):
    """Why not, as the end of a sentence."""


class SavedRun:
    def __init__(self, paths: Sequence[str]) -> None:
        self._troubles: defaultdict[str, list[str]] = defaultdict(list)
        self._histories: defaultdict[str, RowHistory] = defaultdict(RowHistory)
        self._files: dict[str, bool] = {}
        """True for those that the user named, which must be understood."""
        self._first_paths: dict[str, str] = {}
        self._folder = ""
        for path in oldest_first(list(paths)):
            self._add(path)
        sizes = [_size(path) for path in self._files]
        self.total_bytes: int | None = None if None in sizes else sum(size or 0 for size in sizes)
        self.read_bytes = 0

    def observations(self) -> Iterator[Observation]:
        understood = 0
        for path, named in self._files.items():
            try:
                yield from self._read(path, named=named)
                understood += 1
            except (OSError, _NotUnderstood) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                if named:
                    raise UserError(f"Cannot read {_name(path)}: {reason}.") from None
                if isinstance(error, OSError) or not path.lower().endswith(".json"):  # those are mostly settings
                    self._troubles["file_skipped"].append(f"Skipped {_name(path)}: {reason}.")
        if not understood:
            reasons = " ".join(self._troubles["file_skipped"][:1])
            raise UserError(f"Found no log or metrics file that can be read in {self._folder}. {reasons}".strip())
        spots = [spot for code, sentences in self._troubles.items() for spot in summed_up(code, sentences)]
        if spots:
            yield SourceStatus(source="files", up=True, blind_spots=tuple(spots))

    def _add(self, path: str) -> None:
        try:
            if path != STDIN and os.path.isdir(path):
                self._add_folder(path)
                return
            if path != STDIN and stat.S_ISREG(os.stat(path).st_mode):
                open(path, "rb").close()
        except OSError as error:
            raise UserError(f"Cannot read {shown(path)}: {error.strerror}.") from None
        self._files[path if path == STDIN else self._known_as(path)] = True

    def _add_folder(self, folder: str) -> None:
        files, whole = run_files(folder)
        self._folder = shown(folder)
        if not files:
            raise UserError(f"Found no log or metrics file in {self._folder}. Name the files to read.")
        if not whole:
            self._troubles["folder_too_large"].append(f"{self._folder} holds too much to search it all.")
        for path in files:
            self._files.setdefault(self._known_as(path), False)

    def _known_as(self, path: str) -> str:
        """A file that is reached by two paths is read once."""
        return self._first_paths.setdefault(os.path.realpath(path), path)

    def _read(self, path: str, *, named: bool) -> Iterator[Observation]:
        name = os.path.basename(unrotated(path)).lower()
        chunks = self._chunks(path)
        first = next(chunks, b"")
        head, chunks = first[:HEAD_BYTES], itertools.chain([first], chunks)
        reader = reader_for(name, head)
        if reader is None and (kind := binary_kind(head)):
            raise _NotUnderstood(f"it is {kind}, not a log or a metrics file")
        if reader is None and name.endswith(".json") and head.strip():
            raise _NotUnderstood("it is neither JSON Lines, a JSON array of rows nor a trainer_state.json")
        if reader is None or (isinstance(reader, JsonLinesReader) and self._is_log(path, name, head, named=named)):
            yield from (LogChunk(source=_name(path), data=data) for data in chunks)
            yield LogEnd(source=_name(path))
        elif isinstance(reader, TableReader) and not name.endswith(TABLE_SUFFIXES):
            yield from _printed_table(path, reader, chunks)
        elif named or is_training_record(name, reader, head):
            yield from self._metrics(path, reader, chunks, head)
        else:
            raise _NotUnderstood("it holds no training loss")

    def _is_log(self, path: str, name: str, head: bytes, *, named: bool) -> bool:
        """JSON lines are read for progress in a log too, so in doubt they are one."""
        if not name.endswith(JSON_SUFFIXES) or _size(path) is None:
            return True
        if not named and not is_training_record(name, JsonLinesReader(), head):
            return carries_log_messages(head) and "log" in name  # or else a data set, which may say anything
        already_read = self.read_bytes
        found = carries_log_messages(head) or any(map(_FAILURE_WORDS.search, self._chunks(path)))
        self.read_bytes = already_read
        return found

    def _metrics(self, path: str, reader: RowReader, chunks: Iterator[bytes], head: bytes) -> Iterator[Observation]:
        rows = _all_rows(reader, chunks)
        first = next((row for row in rows if quantities_in(row.values)), None)
        if first is None and head.strip() and (reason := _why_no_rows(reader)):
            raise _NotUnderstood(reason)
        rows = itertools.chain([first] if first else [], rows)
        if checkpoint := checkpoint_of(path):
            rows = self._histories[checkpoint[0]].new_rows(rows)
        yield from RowInterpreter(_name(path), PurePath(path)).readings(rows)
        self._troubles["corrupt_record"] += damage_in(_name(path), reader)

    def _chunks(self, path: str) -> Iterator[bytes]:
        if path == STDIN and sys.stdin is None:
            raise _NotUnderstood("it is closed")
        with contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as file:
            zipped = cast(io.BufferedReader, file).peek(len(_GZIP_MARK)).startswith(_GZIP_MARK)
            position = file.tell() if file.seekable() else 0
            for data in self._unzipped(path, file) if zipped else iter(lambda: file.read(CHUNK_BYTES), b""):
                reached = file.tell() if file.seekable() else position + len(data)
                self.read_bytes, position = self.read_bytes + reached - position, reached
                yield data

    def _unzipped(self, path: str, file: BinaryIO) -> Iterator[bytes]:
        held = bytearray()
        try:
            with gzip.GzipFile(fileobj=file) as archive:
                # `read` would throw away what it had when it meets the damage.
                while data := archive.read1(CHUNK_BYTES):
                    held += data
                    if len(held) >= CHUNK_BYTES:
                        yield bytes(held)
                        held.clear()
        except (EOFError, zlib.error, gzip.BadGzipFile):
            sentence = f"{_name(path)} is a damaged or truncated archive: it was read as far as it goes."
            if sentence not in self._troubles["corrupt_archive"]:
                self._troubles["corrupt_archive"].append(sentence)
        yield bytes(held)


def _printed_table(path: str, reader: TableReader, chunks: Iterator[bytes]) -> Iterator[Observation]:
    """A table under another name may be what a job printed, with a traceback below it: it is read as both."""
    interpreter = RowInterpreter(_name(path), PurePath(path))
    for data in chunks:
        yield from interpreter.readings(reader.feed(data))
        yield LogChunk(source=_name(path), data=data)
    yield from interpreter.readings(reader.finish())
    yield LogEnd(source=_name(path))


def _all_rows(reader: RowReader, chunks: Iterator[bytes]) -> Iterator[Row]:
    for data in chunks:
        yield from reader.feed(data)
    yield from reader.finish()


def _why_no_rows(reader: RowReader) -> str | None:
    """None for a sound file that has no rows yet."""
    if isinstance(reader, TableReader) and not reader.header:
        return "no row of it is a header with a column for the loss, the step or the epoch"
    if isinstance(reader, JsonLinesReader):
        return "none of its records has a number for the loss, the step or the epoch"
    if reader.damaged and not isinstance(reader, RecordReader):
        return f"it has no row that can be read (the first bad one is at {reader.first_damage})"
    if isinstance(reader, RecordReader) and reader.damaged and not reader.sound_records:
        return "it is named like a TensorBoard or VisualDL file, but holds no sound record"
    return None


def _name(path: str) -> str:
    return "stdin" if path == STDIN else shown(path)


def _size(path: str) -> int | None:
    """None for a stream."""
    with contextlib.suppress(OSError):
        if path != STDIN and stat.S_ISREG((status := os.stat(path)).st_mode):
            return status.st_size
    return None
