"""Follows a changing set of log files through rotations, so that each byte is passed on once and in order."""

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Container, Iterable, Iterator
from io import FileIO

from sidecar.observations import LogChunk, LogEnd, Observation
from sidecar.parsing.metrics_files.recognise import binary_kind
from sidecar.sources.files.cursor import (
    Cursor,
    Identity,
    Stamp,
    identity_at,
    identity_of,
    open_regular,
    stamp_of,
    status_of,
)
from sidecar.sources.files.naming import COMPRESSED_SUFFIXES, generation, shown, unrotated
from sidecar.sources.files.rotation import is_rotation_of, relatives

MAX_OPEN_LOGS = 256
MAX_ROTATED_LOGS = 16
"""Kept open because their writer may not have noticed the rotation."""
MAX_DISMISSED = 1024
DELETED_PATIENCE = 30.0
"""A deleted log that is quiet for this long is closed, so that its disk space comes free."""


class NotALog(OSError):
    """It can be read, but makes no sense as lines."""


class _Log:
    """One file, known by its inode: it stays the same log under any name."""

    def __init__(self, path: str, file: FileIO, found_as: str | None = None) -> None:
        self.path, self.file = path, file
        self.found_as = found_as or path
        self.identity = identity_of(status_of(file))
        self.cursor = Cursor()
        self.stamp: Stamp | None = None
        self.grew_at = 0.0
        self.replaced = self.binary = self.went_missing = False

    def age(self) -> tuple[int, bool, tuple[int, int, str]]:
        status = status_of(self.file)
        return status.st_mtime_ns, status.st_nlink > 0, generation(self.found_as)


class LogFiles:
    def __init__(self, since: float) -> None:
        self._since_ns = int(since * 1e9)
        self._logs: dict[Identity, _Log] = {}
        self._arrivals: dict[Identity, _Log] = {}
        self._current: dict[str, _Log] = {}
        """By path: the log whose bytes go under that name."""
        self._unfinished: set[str] = set()
        self._dismissed: deque[tuple[Identity, Stamp]] = deque(maxlen=MAX_DISMISSED)
        self.rotated_at = -math.inf
        self.errors: dict[str, OSError] = {}
        """By path, as of the last `read`."""

    def grew_at(self, path: str) -> float:
        return self._current[path].grew_at if path in self._current else 0.0

    def offer(self, path: str, file: FileIO, found_as: str | None = None) -> Identity:
        """Takes over an open file that is, or was a moment ago, at `path`."""
        status = status_of(file)
        identity = identity_of(status)
        if known := self._logs.get(identity) or self._arrivals.get(identity):
            # The fresh descriptor is kept: opening is what makes a network file system look at the server again.
            known.file.close()
            known.file, known.found_as = file, found_as or path
        elif (identity, stamp_of(status)) in self._dismissed:
            file.close()
        elif len(self._logs) + len(self._arrivals) >= MAX_OPEN_LOGS:
            file.close()
            raise OSError(0, f"only {MAX_OPEN_LOGS} logs can be followed")
        else:
            self._arrivals[identity] = _Log(path, file, found_as)
        return identity

    def read(self, paths: Iterable[str], *, held: Container[Identity], skip: bool = False) -> Iterator[Observation]:
        """What is new. `held` files are never given up; with `skip`, files not seen before start at their ends."""
        self.errors = {}
        named = {self._open(path) for path in paths}
        rotated = {log.path for log in self._arrivals.values()}
        for log in list(self._logs.values()):
            yield from self._guarded(log, self._catch_up(log, rotated))
        for path in [] if skip else rotated:
            self._offer_missed(path)
        for log in self._take_arrivals(rotated):
            if skip:
                log.cursor, self._current[log.path] = Cursor.at_end(log.file), log
            yield from self._guarded(log, self._begin(log))
        yield from self._let_go(named, held)

    def close(self) -> None:
        for log in [*self._logs.values(), *self._arrivals.values()]:
            log.file.close()
        self._logs, self._arrivals, self._current = {}, {}, {}

    def _open(self, path: str) -> Identity | None:
        try:
            if path.endswith(COMPRESSED_SUFFIXES) and os.path.exists(path):
                raise NotALog(0, "it is compressed")
            return self.offer(path, open_regular(path))
        except OSError as error:
            # Permissions are checked on opening: what is open already can still be read.
            if isinstance(error, PermissionError) and (identity := identity_at(path)) in self._logs:
                return identity
            self.errors[path] = error
            return None

    def _guarded(self, log: _Log, observations: Iterator[Observation]) -> Iterator[Observation]:
        try:
            yield from observations
        except OSError as error:
            log.stamp = None
            if log.replaced:
                self._drop(log)
            else:
                self.errors[log.path] = error

    def _catch_up(self, log: _Log, rotated: set[str]) -> Iterator[Observation]:
        previous, log.stamp = log.stamp, stamp_of(status_of(log.file))
        if log.stamp == previous:
            return
        if log.cursor.fits(log.file):
            if not log.cursor.offset:  # a whole generation may have come and gone
                self._offer_missed(log.path, live=log)
                if any(other.path == log.path for other in self._arrivals.values()):
                    self._arrivals[log.identity] = self._logs.pop(log.identity)  # to be sorted among them
                    return
            yield from self._drain(log)
            return
        if log.replaced:  # the next copy-truncate has written over it
            self._drop(log)
            return
        del self._logs[log.identity]
        truncated = self._arrivals[log.identity] = _Log(log.path, log.file)
        truncated.cursor.skip_hole(log.file)
        rotated.add(log.path)
        if self._move_to_copy(log, previous[0] if previous else 0):
            yield from self._drain(log)
        elif self._current.get(log.path) is log:
            del self._current[log.path]
            yield LogEnd(source=shown(log.path))

    def _move_to_copy(self, log: _Log, not_before_ns: int) -> bool:
        """After a copy-truncate, the lines that we had not read yet are in the copy."""
        for relative, file in relatives(log.path, not_before_ns):
            status = status_of(file)
            identity, other = identity_of(status), self._logs.get(identity_of(status))
            if other and other.replaced and not other.cursor.fits(file):
                self._drop(other)
            shorter = is_rotation_of(relative, log.path) and status.st_size < log.cursor.offset
            if identity in self._logs or not (log.cursor.starts_like(file) if shorter else log.cursor.fits(file)):
                file.close()
                continue
            if twin := self._arrivals.pop(identity, None):
                twin.file.close()
            log.file, log.identity, log.stamp = file, identity, stamp_of(status)
            log.cursor = Cursor.at_end(file) if shorter else log.cursor
            self._logs[identity] = log
            return True
        return False

    def _offer_missed(self, path: str, live: _Log | None = None) -> None:
        """Generations that were written and rotated away between two looks."""
        for relative, file in relatives(path, self._since_ns):
            if not is_rotation_of(relative, path) or (live and self._is_copy(file, live)):
                file.close()
                continue
            with contextlib.suppress(OSError):
                if arrival := self._arrivals.get(self.offer(path, file, found_as=relative)):
                    arrival.path = path

    def _is_copy(self, file: FileIO, original: _Log) -> bool:
        """A copy-truncate, half done: the original still holds all that the copy does."""
        status = status_of(file)
        if identity_of(status) in self._logs or not Cursor.at_end(file).fits(original.file):
            return False
        self._dismissed.append((identity_of(status), stamp_of(status)))
        return True

    def _take_arrivals(self, rotated: set[str]) -> list[_Log]:
        arrivals, self._arrivals = sorted(self._arrivals.values(), key=_Log.age), {}
        taken = []
        for log in arrivals:
            base = unrotated(log.path)
            original = self._current.get(base) if base != log.path and base not in rotated else None
            if original and self._is_copy(log.file, original):
                log.file.close()
            else:
                self._logs[log.identity] = log
                taken.append(log)
        return taken

    def _begin(self, log: _Log) -> Iterator[Observation]:
        log.stamp = stamp_of(status_of(log.file))
        before = self._current.get(log.path)
        if before and before is not log and before.cursor.offset and self._was_swapped(before, log):
            log.cursor, self._current[log.path] = before.cursor, log
            self._drop(before)
        yield from self._drain(log)

    def _was_swapped(self, before: _Log, log: _Log) -> bool:
        """rsync and editors put a longer copy in a file's place."""
        if (
            before.went_missing
            or log.found_as != log.path
            or status_of(before.file).st_nlink
            or not before.cursor.fits(log.file)
        ):
            return False
        return not any(other.path == log.path and other not in (before, log) for other in self._logs.values())

    def _drain(self, log: _Log) -> Iterator[Observation]:
        fresh = not log.cursor.offset or self._current.get(log.path) is not log
        for data in () if log.binary else log.cursor.read(log.file):
            if fresh and not log.replaced:
                log.binary = log.cursor.offset == len(data) and binary_kind(data) is not None
                if log.binary:
                    break
                yield from self._take_name(log)
                data, fresh = data.lstrip(b"\0"), False
            log.grew_at = time.monotonic()
            yield from self._pass_on(log, data)
        if log.binary:
            log.stamp = None
            raise NotALog(0, "it is not text")

    def _take_name(self, log: _Log) -> Iterator[Observation]:
        before = self._current.get(log.path)
        if before and before is not log:
            with contextlib.suppress(OSError):
                yield from self._drain(before)
            before.replaced, self.rotated_at = True, time.monotonic()
            if before.cursor.mid_line:
                self._unfinished.add(log.path)
            else:
                self._unfinished.discard(log.path)
                yield LogEnd(source=shown(log.path))
        self._current[log.path] = log

    def _pass_on(self, log: _Log, data: bytes) -> Iterator[Observation]:
        source = shown(log.path)
        if log.replaced:
            source += " (rotated)"
        elif log.path in self._unfinished and (end := data.find(b"\n") + 1):
            # The rotation cut a line in two: the old file ends where that line does.
            self._unfinished.remove(log.path)
            yield LogChunk(source=source, data=data[:end])
            yield LogEnd(source=source)
            data = data[end:]
        if data:
            yield LogChunk(source=source, data=data)

    def _let_go(self, named: Container[Identity | None], held: Container[Identity]) -> Iterator[Observation]:
        spare = [log for log in self._logs.values() if log.identity not in named and log.identity not in held]
        surplus = [log for log in spare if log.replaced][:-MAX_ROTATED_LOGS]
        for log in spare:
            log.went_missing = True
            with contextlib.suppress(OSError):
                status = status_of(log.file)
                quiet = log.replaced or time.monotonic() - log.grew_at > DELETED_PATIENCE
                drained = log.binary or log.cursor.offset >= status.st_size
                if log in surplus or (quiet and drained and not status.st_nlink):
                    self._dismissed.append((log.identity, stamp_of(status)))
                    self._drop(log)
                    if self._current.get(log.path) is log:
                        del self._current[log.path]
                        yield LogEnd(source=shown(log.path))

    def _drop(self, log: _Log) -> None:
        self._logs.pop(log.identity, None)
        log.file.close()
