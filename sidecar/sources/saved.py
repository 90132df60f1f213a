"""Finished logs and metrics files, for `scan`."""

import contextlib
import gzip
import io
import itertools
import os
import stat
import sys
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import BinaryIO, cast

from sidecar.model import UserError
from sidecar.observations import LogChunk, LogEnd, Observation, SourceStatus
from sidecar.parsing.lines.encoding import Utf8Transcoder
from sidecar.parsing.metrics_files.reader import FileHead, ReadAs, Row, RowReader, quantities_in
from sidecar.parsing.metrics_files.readings import RowHistory, RowInterpreter
from sidecar.parsing.metrics_files.registry import reader_for
from sidecar.parsing.notebook import MAX_NOTEBOOK_BYTES, is_notebook, outputs_of
from sidecar.sources.files.naming import checkpoint_of, shown, summed_up, unrotated
from sidecar.sources.files.run_folder import oldest_first, run_files

CHUNK_BYTES = 1 << 20
STDIN = "-"
MAX_EXPANDED_BYTES, MAX_EXPANSION = 256 << 20, 200
"""An archive that passes both is refused."""
_MOSTLY_NOT_METRICS = (".json", ".db", ".sqlite", ".sqlite3")
_ARCHIVE_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile)
_GZIP_MARK = b"\x1f\x8b"


class _NotUnderstood(Exception):
    """Why not, as the end of a sentence."""


class _CountedFile:
    """Counts what is read, since a pipe cannot tell its position."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.read_bytes = file, 0

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.read_bytes += len(data)
        return data


class SavedRun:
    """Reads files and folders as one run. A named file must be understood; one found in a folder may be skipped."""

    def __init__(self, paths: Sequence[str], *, has_checkpoints: bool = False) -> None:
        """A folder with checkpoints need hold nothing else."""
        self._has_checkpoints = has_checkpoints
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
                if isinstance(error, OSError) or not path.lower().endswith(_MOSTLY_NOT_METRICS):
                    self._troubles["file_skipped"].append(f"Skipped {_name(path)}: {reason}.")
        if not understood and not self._has_checkpoints:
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
        if not files and not self._has_checkpoints:
            raise UserError(f"Found no log or metrics file in {self._folder}. Name the files to read.")
        if not whole:
            self._troubles["folder_too_large"].append(f"{self._folder} holds too much to search it all.")
        for path in files:
            self._files.setdefault(self._known_as(path), False)

    def _known_as(self, path: str) -> str:
        """A file that is reached by two paths is read once."""
        return self._first_paths.setdefault(os.path.realpath(path), path)

    def _read(self, path: str, *, named: bool) -> Iterator[Observation]:
        chunks = self._chunks(path)
        first = next(chunks, b"")
        head, chunks = FileHead(os.path.abspath(unrotated(path)), first), itertools.chain([first], chunks)
        if is_notebook(head.name, head.text):
            yield from _log(path, _notebook_outputs(chunks), None)
            return
        reader = reader_for(head)
        if reader is None and head.binary_kind:
            raise _NotUnderstood(f"it is {head.binary_kind}, not a log or a metrics file")
        if reader is None and head.name.endswith(".json") and head.data.strip():
            raise _NotUnderstood(
                "it is neither JSON Lines, a JSON array of rows, a history of lists nor a trainer_state.json"
            )
        read_again = None if _size(path) is None else lambda: self._chunks(path, counted=False)
        read_as = reader.read_as(head, read_again, named=named) if reader else ReadAs.LOG
        if reader is None or ReadAs.LOG in read_as:
            yield from _log(path, chunks, reader if ReadAs.ROWS in read_as else None)
        elif named or reader.records_training(head):
            yield from self._metrics(path, reader, chunks, head)
        else:
            raise _NotUnderstood("it holds no training loss")

    def _metrics(self, path: str, reader: RowReader, chunks: Iterator[bytes], head: FileHead) -> Iterator[Observation]:
        if reader.is_database and _size(path) is None:
            raise _NotUnderstood("it is a database, which can only be read from a file")
        rows = iter(reader.query(0)) if reader.is_database else _all_rows(reader, chunks)
        first = next((row for row in rows if quantities_in(row.values)), None)
        if first is None and head.data.strip() and (reason := reader.why_no_rows()):
            raise _NotUnderstood(reason)
        rows = itertools.chain([first] if first else [], rows)
        if checkpoint := checkpoint_of(path):
            rows = self._histories[checkpoint[0]].new_rows(rows)
        yield from RowInterpreter(_name(path), held_out=reader.is_held_out()).readings(rows)
        self._troubles["corrupt_record"] += reader.damage_report(_name(path))

    def _chunks(self, path: str, *, counted: bool = True) -> Iterator[bytes]:
        if path == STDIN and sys.stdin is None:
            raise _NotUnderstood("it is closed")
        with contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as file:
            zipped = cast(io.BufferedReader, file).peek(len(_GZIP_MARK)).startswith(_GZIP_MARK)
            position = file.tell() if file.seekable() else 0
            for data in self._unzipped(path, file) if zipped else iter(lambda: file.read(CHUNK_BYTES), b""):
                reached = file.tell() if file.seekable() else position + len(data)
                if counted:
                    self.read_bytes += reached - position
                position = reached
                yield data

    def _unzipped(self, path: str, file: BinaryIO) -> Iterator[bytes]:
        if file.seekable():  # a trial on the start of the archive refuses it before the engine has spent time on it
            start = file.tell()
            with contextlib.suppress(*_ARCHIVE_DAMAGE):
                deque(_inflated(io.BytesIO(file.read(2 * MAX_EXPANDED_BYTES // MAX_EXPANSION))), maxlen=0)
            file.seek(start)
        held = bytearray()
        try:
            for data in _inflated(file):
                held += data
                if len(held) >= CHUNK_BYTES:
                    yield bytes(held)
                    held.clear()
        except _ARCHIVE_DAMAGE:
            sentence = f"{_name(path)} is a damaged or truncated archive: it was read as far as it goes."
            if sentence not in self._troubles["corrupt_archive"]:
                self._troubles["corrupt_archive"].append(sentence)
        yield bytes(held)


def _inflated(file: BinaryIO) -> Iterator[bytes]:
    packed, expanded = _CountedFile(file), 0
    with gzip.GzipFile(fileobj=cast(BinaryIO, packed)) as archive:
        # `read` would throw away what it had when it meets the damage.
        while data := archive.read1(CHUNK_BYTES):
            expanded += len(data)
            if expanded > max(MAX_EXPANDED_BYTES, MAX_EXPANSION * packed.read_bytes):
                raise _NotUnderstood(
                    f"it expands to over {MAX_EXPANDED_BYTES >> 20} MB, more than {MAX_EXPANSION} times its size; "
                    "if it really is a log, unpack it and scan that"
                )
            yield data


def _log(path: str, chunks: Iterator[bytes], reader: RowReader | None) -> Iterator[Observation]:
    """With a reader, the log's rows are passed on too."""
    name = _name(path)
    interpreter = RowInterpreter(name, held_out=bool(reader and reader.is_held_out()))
    for data in chunks:
        yield from interpreter.readings(reader.feed(data) if reader else ())
        yield LogChunk(source=name, data=data)
    yield from interpreter.readings(reader.finish() if reader else ())
    yield LogEnd(source=name)


def _notebook_outputs(chunks: Iterator[bytes]) -> Iterator[bytes]:
    notebook, transcoder = bytearray(), Utf8Transcoder()
    for data in chunks:
        notebook += transcoder.feed(data)
        if len(notebook) > MAX_NOTEBOOK_BYTES:
            raise _NotUnderstood(f"it is a notebook of over {MAX_NOTEBOOK_BYTES >> 20} MB")
    try:
        outputs = outputs_of(bytes(notebook))
    except ValueError as error:
        raise _NotUnderstood(error) from None
    return (outputs[start : start + CHUNK_BYTES] for start in range(0, len(outputs), CHUNK_BYTES))


def _all_rows(reader: RowReader, chunks: Iterator[bytes]) -> Iterator[Row]:
    for data in chunks:
        yield from reader.feed(data)
    yield from reader.finish()


def _name(path: str) -> str:
    return "stdin" if path == STDIN else shown(path)


def _size(path: str) -> int | None:
    """None for a stream."""
    with contextlib.suppress(OSError):
        if path != STDIN and stat.S_ISREG((status := os.stat(path)).st_mode):
            return status.st_size
    return None
