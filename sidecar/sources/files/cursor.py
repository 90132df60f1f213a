"""Tells whether a file is still the same one, and keeps a place in it."""

import errno
import os
import stat
from collections.abc import Iterator
from io import FileIO

CHUNK_BYTES = 1 << 18
FINGERPRINT_BYTES = 256
STAMP_SLACK = 0.02
"""The clock that stamps files lags by a tick."""

Identity = tuple[int, int]
"""A file's device and inode."""
Stamp = tuple[int, int]
"""A file's modification time and size."""


def identity_of(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def identity_at(path: str) -> Identity | None:
    try:
        return identity_of(os.stat(path))
    except OSError:
        return None


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_mtime_ns, status.st_size


def status_of(file: FileIO) -> os.stat_result:
    return os.fstat(file.fileno())


def bytes_at(file: FileIO, offset: int, count: int) -> bytes:
    return os.pread(file.fileno(), count, offset)


def open_regular(path: str) -> FileIO:
    """Refuses a pipe or a terminal: its real reader would not get the bytes that we took."""
    refusal = OSError(errno.EINVAL, "it is not a regular file")
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise refusal
    file = FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY))
    if not stat.S_ISREG(status_of(file).st_mode):
        file.close()
        raise refusal
    return file


class Cursor:
    """A place in a file, with the file's first bytes and the last that were read, to tell that it is the same file.

    Size and inode prove nothing: a file can be rewritten in place and outgrow its old self between two polls.
    """

    def __init__(self) -> None:
        self.offset = 0
        self.modified_at = 0.0
        """For a cursor from `at_end`: when the file had last been written."""
        self._first = self._last = b""

    @classmethod
    def at_end(cls, file: FileIO) -> "Cursor":
        cursor, status = cls(), status_of(file)
        size, cursor.modified_at = status.st_size, status.st_mtime
        start = max(0, size - FINGERPRINT_BYTES)
        cursor._first = bytes_at(file, 0, size - start)
        cursor._last = bytes_at(file, start, size - start)
        cursor.offset = start + len(cursor._last)
        return cursor

    @property
    def mid_line(self) -> bool:
        return bool(self._last) and not self._last.endswith((b"\n", b"\n\0"))

    def starts_like(self, file: FileIO) -> bool:
        return bytes_at(file, 0, len(self._first)) == self._first

    def fits(self, file: FileIO) -> bool:
        """Whether this file holds what was read so far."""
        return self.starts_like(file) and bytes_at(file, self.offset - len(self._last), len(self._last)) == self._last

    def read(self, file: FileIO) -> Iterator[bytes]:
        """Up to the file's present end, so that a flood cannot starve other files. Stops if the file is rewritten."""
        end = status_of(file).st_size
        while self.offset < end:
            overlap = len(self._last)
            data = bytes_at(file, self.offset - overlap, overlap + min(CHUNK_BYTES, end - self.offset))
            if len(data) <= overlap or not data.startswith(self._last):
                return
            if self.offset < FINGERPRINT_BYTES:
                self._first = data[:FINGERPRINT_BYTES]
            self.offset += len(data) - overlap
            self._last = data[-FINGERPRINT_BYTES:]
            yield data[overlap:]

    def skip_hole(self, file: FileIO) -> None:
        """After a copy-truncate, a writer that did not open for appending carries on behind a run of zeros."""
        try:
            offset = os.lseek(file.fileno(), 0, os.SEEK_DATA)
        except OSError:
            return
        if offset and not self.offset:
            self.offset = offset


def end_of(path: str) -> Cursor | None:
    try:
        with open_regular(path) as file:
            return Cursor.at_end(file)
    except OSError:
        return None
