"""Follows files that others go on writing, through rotations and rewrites. Logs and metrics files both use it."""

import contextlib
import itertools
import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from io import FileIO
from typing import NamedTuple

from sidecar.parsing.metrics_files.reader import HEAD_BYTES
from sidecar.sources.files.cursor import (
    Cursor,
    Identity,
    Stamp,
    bytes_at,
    identity_at,
    identity_of,
    open_regular,
    stamp_of,
    status_of,
)
from sidecar.sources.files.naming import COMPRESSED_SUFFIXES, generation, unrotated

logger = logging.getLogger(__name__)

MAX_FOLDER_ENTRIES = 20_000
MAX_RELATIVES = 64

MAX_OPEN_FILES = 256
MAX_ROTATED_FILES = 16
"""Kept open because their writer may not have noticed the rotation."""
MAX_FINISHED = 1024
DELETED_QUIET_SECONDS = 30.0
"""A deleted file that is quiet for this long is closed, so that its disk space comes free."""


class NewBytes(NamedTuple):
    path: str
    data: bytes
    first: bool
    """These bytes open a file."""
    after_rotation: bool
    """A writer that missed the rotation added these bytes to an older file."""


class FileEnd(NamedTuple):
    """The next bytes under this path start another file."""

    path: str
    rotated: bool
    """Another file follows this one. Otherwise the file was rewritten or deleted."""
    mid_line: bool


class RefusedFile(OSError):
    """The file can be read, but is not of a kind that the tailer's user wants."""


Events = Iterator[NewBytes | FileEnd]


class _File:
    def __init__(self, path: str, handle: FileIO, found_as: str | None = None) -> None:
        self.path, self.handle = path, handle
        """The followed name that the file has or had, which its bytes are passed on under."""
        self.found_as = found_as or path
        self.identity = identity_of(status_of(handle))
        self.cursor = Cursor()
        self.stamp: Stamp | None = None
        self.grew_at = 0.0
        self.replaced = self.refused = self.went_missing = False

    def age(self) -> tuple[int, bool, tuple[int, int, str]]:
        status = status_of(self.handle)
        return status.st_mtime_ns, status.st_nlink > 0, generation(self.found_as)


class Tailer:
    """Follows a changing set of paths, so that each byte is passed on once and in order.

    A file is known by its inode, so it stays the same file when it is renamed. Each `read` first finishes the known
    files, then starts the new ones, oldest first. A new file under a followed path means a rotation, so the folder
    is searched for generations that came and went unseen. A file that no longer holds what was read from it was
    truncated or rewritten: if a file beside it does hold those bytes, the rest is read from that copy.

    Without `keep_open`, files are closed after each `read` and found again by their content in the same way. That
    loses a deleted file's last bytes, but on NFS an open file stops the job from removing its folder.
    """

    def __init__(self, since_ns: int, accepts: Callable[[bytes], bool], *, keep_open: bool) -> None:
        """Generations older than `since_ns` are not looked for. `accepts` judges each file by its first bytes."""
        self._since_ns, self._accepts, self._keep_open = since_ns, accepts, keep_open
        self._known: dict[Identity, _File] = {}
        self._new: dict[Identity, _File] = {}
        self._current: dict[str, _File] = {}
        """By path: the latest file that gave bytes under that name."""
        self._finished: deque[tuple[Identity, Stamp]] = deque(maxlen=MAX_FINISHED)
        self.rotated_at = -math.inf
        self.errors: dict[str, OSError] = {}
        """By path, as of the last `read`."""

    def grew_at(self, path: str) -> float:
        return self._current[path].grew_at if path in self._current else 0.0

    def offer(self, path: str, handle: FileIO, found_as: str | None = None) -> Identity:
        """Takes over an open file that is, or was a moment ago, at `path`."""
        status = status_of(handle)
        identity = identity_of(status)
        if file := self._known.get(identity) or self._new.get(identity):
            # The fresh descriptor is kept: opening is what makes a network file system look at the server again.
            file.handle.close()
            file.handle, file.found_as = handle, found_as or path
        elif (identity, stamp_of(status)) in self._finished:
            handle.close()
        elif len(self._known) + len(self._new) >= MAX_OPEN_FILES:
            handle.close()
            raise OSError(0, f"only {MAX_OPEN_FILES} logs can be followed")
        else:
            self._new[identity] = _File(path, handle, found_as)
        return identity

    def read(self, paths: Iterable[str], *, keep: Container[Identity] = (), from_end: bool = False) -> Events:
        """What is new. Files in `keep` are followed even without a name. With `from_end`, new files are skipped."""
        self.errors = {}
        try:
            for file in [file for file in self._current.values() if file.handle.closed]:
                if not self._reopen(file):
                    yield from self._end(file)
            named = {self._open(path) for path in paths}
            rotated = {file.path for file in self._new.values()}
            for file in list(self._known.values()):
                yield from self._noting_errors(file, self._continue(file, rotated))
            for path in [] if from_end else rotated:
                self._offer_missed(path)
            for file in self._take_new(rotated):
                if from_end:
                    file.cursor, self._current[file.path] = Cursor.at_end(file.handle), file
                yield from self._noting_errors(file, self._start(file))
            yield from self._close_unused(named, keep)
        finally:
            if not self._keep_open:
                self.close()

    def close(self) -> None:
        for file in [*self._known.values(), *self._new.values()]:
            if file.replaced and file.stamp:
                self._finished.append((file.identity, file.stamp))
            file.handle.close()
        self._known, self._new = {}, {}

    def _open(self, path: str) -> Identity | None:
        try:
            if path.endswith(COMPRESSED_SUFFIXES) and os.path.exists(path):
                raise RefusedFile(0, "it is compressed")
            return self.offer(path, open_regular(path))
        except OSError as error:
            # Permissions are checked on opening: what is open already can still be read.
            if isinstance(error, PermissionError) and (identity := identity_at(path)) in self._known:
                return identity
            self.errors[path] = error
            return None

    def _reopen(self, file: _File) -> bool:
        """Finds a closed file again, under its path or beside it."""
        with contextlib.suppress(OSError):
            handle = open_regular(file.path)
            if file.cursor.fits(handle):
                self._move(file, handle)
                return True
            handle.close()
        return self._move_to_copy(file, file.stamp)

    def _noting_errors(self, file: _File, events: Events) -> Events:
        try:
            yield from events
        except OSError as error:
            file.stamp = None
            if file.replaced:
                self._drop(file)
            else:
                self.errors[file.path] = error
        if file.refused:
            self.errors[file.path] = RefusedFile(0, "it is not text")

    def _continue(self, file: _File, rotated: set[str]) -> Events:
        """Reads what a known file has gained. If the file was truncated, its path is added to `rotated`."""
        previous, file.stamp = file.stamp, stamp_of(status_of(file.handle))
        if file.stamp == previous:
            return
        if file.cursor.fits(file.handle):
            if not file.cursor.offset:  # a whole generation may have come and gone
                self._offer_missed(file.path, live=file)
                if any(other.path == file.path for other in self._new.values()):
                    self._new[file.identity] = self._known.pop(file.identity)  # to be sorted among them
                    return
            yield from self._read_to_end(file)
        elif file.replaced:  # the next copy-truncate has written over this copy
            self._drop(file)
        else:
            del self._known[file.identity]
            truncated = self._new[file.identity] = _File(file.path, file.handle)
            truncated.cursor.skip_hole(file.handle)
            rotated.add(file.path)
            yield from self._read_to_end(file) if self._move_to_copy(file, previous) else self._end(file)

    def _move_to_copy(self, file: _File, last_seen: Stamp | None) -> bool:
        """Looks beside the file's path for another file that holds what was read, and carries on in that one."""
        for relative, handle in _relatives(file.path, last_seen[0] if last_seen else 0):
            status = status_of(handle)
            other = self._known.get(identity_of(status))
            if other and other.replaced and not other.cursor.fits(handle):
                self._drop(other)
            # Bytes that were written between the copy and the truncation are in no file any more.
            shorter = _is_rotation_of(relative, file.path) and status.st_size < file.cursor.offset
            matches = file.cursor.starts_like(handle) if shorter else file.cursor.fits(handle)
            if identity_of(status) in self._known or not matches:
                handle.close()
                continue
            if twin := self._new.pop(identity_of(status), None):
                twin.handle.close()
            self._move(file, handle)
            if shorter:
                file.cursor = Cursor.at_end(handle)
            return True
        return False

    def _move(self, file: _File, handle: FileIO) -> None:
        file.handle, file.identity = handle, identity_of(status_of(handle))
        self._known[file.identity] = file

    def _offer_missed(self, path: str, live: _File | None = None) -> None:
        """Adds the generations that were written and rotated away between two polls."""
        for relative, handle in _relatives(path, self._since_ns):
            if not _is_rotation_of(relative, path) or (live and self._is_copy(handle, live)):
                handle.close()
                continue
            with contextlib.suppress(OSError):
                if file := self._new.get(self.offer(path, handle, found_as=relative)):
                    file.path = path

    def _is_copy(self, handle: FileIO, original: _File) -> bool:
        """True for a copy-truncate that is half done: the original still holds all that the copy does."""
        status = status_of(handle)
        if identity_of(status) in self._known or not Cursor.at_end(handle).fits(original.handle):
            return False
        self._finished.append((identity_of(status), stamp_of(status)))
        return True

    def _take_new(self, rotated: set[str]) -> list[_File]:
        new, self._new = sorted(self._new.values(), key=_File.age), {}
        taken = []
        for file in new:
            base = unrotated(file.path)
            original = self._current.get(base) if base != file.path and base not in rotated else None
            if original and self._is_copy(file.handle, original):
                file.handle.close()
            else:
                self._known[file.identity] = file
                taken.append(file)
        return taken

    def _start(self, file: _File) -> Events:
        before = self._current.get(file.path)
        if before and before is not file and self._is_longer_copy(file, before):
            file.cursor, self._current[file.path] = before.cursor, file
            self._drop(before)
        yield from self._read_to_end(file)

    def _is_longer_copy(self, file: _File, before: _File) -> bool:
        """rsync and editors put a longer copy in a file's place."""
        if before.went_missing or not before.cursor.offset or file.found_as != file.path:
            return False
        if status_of(before.handle).st_nlink or not before.cursor.fits(file.handle):
            return False
        return not any(other.path == file.path and other not in (before, file) for other in self._known.values())

    def _read_to_end(self, file: _File) -> Events:
        file.stamp = stamp_of(status_of(file.handle))
        first = not file.replaced and (not file.cursor.offset or self._current.get(file.path) is not file)
        if first and (head := bytes_at(file.handle, file.cursor.offset, HEAD_BYTES)):
            file.refused = not self._accepts(head)
        for data in () if file.refused else file.cursor.read(file.handle):
            if first:
                yield from self._make_current(file)
            file.grew_at = time.monotonic()
            yield NewBytes(file.path, data, first, after_rotation=file.replaced)
            first = False

    def _make_current(self, file: _File) -> Events:
        before = self._current.get(file.path)
        if before and before is not file:
            with contextlib.suppress(OSError):
                yield from self._read_to_end(before)
            before.replaced, self.rotated_at = True, time.monotonic()
            logger.debug("%s was rotated", file.path)
            yield FileEnd(file.path, rotated=True, mid_line=before.cursor.mid_line)
        self._current[file.path] = file

    def _close_unused(self, named: Container[Identity | None], keep: Container[Identity]) -> Events:
        unnamed = [file for file in self._known.values() if file.identity not in named and file.identity not in keep]
        too_old = [file for file in unnamed if file.replaced][:-MAX_ROTATED_FILES]
        for file in unnamed:
            file.went_missing = True
            with contextlib.suppress(OSError):
                status = status_of(file.handle)
                quiet = file.replaced or time.monotonic() - file.grew_at > DELETED_QUIET_SECONDS
                all_read = file.refused or file.cursor.offset >= status.st_size
                if file in too_old or (quiet and all_read and not status.st_nlink):
                    self._finished.append((file.identity, stamp_of(status)))
                    self._drop(file)
                    yield from self._end(file)

    def _end(self, file: _File) -> Events:
        if self._current.get(file.path) is file:
            del self._current[file.path]
            yield FileEnd(file.path, rotated=False, mid_line=file.cursor.mid_line)

    def _drop(self, file: _File) -> None:
        self._known.pop(file.identity, None)
        file.handle.close()


def _relatives(path: str, not_before_ns: int) -> Iterator[tuple[str, FileIO]]:
    """Recent files named after this one (`train.log.1`, `train.1`), oldest first. The caller closes them."""
    folder, name = os.path.split(path)
    stem = os.path.splitext(name)[0]
    beginnings = (f"{stem}.", f"{stem}-", f"{stem}_", name)
    found = []
    with contextlib.suppress(OSError), os.scandir(folder or ".") as entries:
        for entry in itertools.islice(entries, MAX_FOLDER_ENTRIES):
            if (
                entry.name.startswith(beginnings)
                and entry.name != name
                and not entry.name.endswith(COMPRESSED_SUFFIXES)
            ):
                with contextlib.suppress(OSError):
                    if (modified := entry.stat().st_mtime_ns) >= not_before_ns:
                        found.append((modified, generation(entry.name), os.path.join(folder, entry.name)))
    for *_, relative in sorted(found)[-MAX_RELATIVES:]:
        try:
            file = open_regular(relative)
        except OSError:
            continue
        yield relative, file


def _is_rotation_of(relative: str, path: str) -> bool:
    return relative != path and unrotated(relative) == path
