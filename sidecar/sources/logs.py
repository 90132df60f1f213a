"""Follows the logs that the user names and, under `attach`, those that the job's output goes to."""

import contextlib
import os
import stat
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from io import FileIO
from typing import NamedTuple

from sidecar.model import BlindSpot
from sidecar.observations import CatchingUp, LogChunk, LogEnd, Observation, SourceStatus
from sidecar.parsing.metrics_files.reader import binary_kind
from sidecar.sources.base import Source
from sidecar.sources.files.cursor import Identity, identity_at, open_regular
from sidecar.sources.files.events import FolderEvents
from sidecar.sources.files.finding import PathPattern
from sidecar.sources.files.naming import has_log_name, shown, summed_up, unrotated
from sidecar.sources.files.owner import output_files
from sidecar.sources.files.tailer import FileEnd, NewBytes, RefusedFile, Tailer
from sidecar.system import proc
from sidecar.system.process_tree import JobTree

INTERVAL, INTERVAL_PER_LOG, MAX_INTERVAL = 0.5, 0.02, 2.0
HURRIED_INTERVAL, HURRIED_SECONDS = 0.01, 1.0
"""After a rotation another may follow, and watchdog can hold events back for half a second after a rename."""
OUTPUT_SEARCH_INTERVAL = 5.0
MAX_CAUGHT = 64
STREAMS = {1: "standard output", 2: "standard error"}

ROTATION_SECONDS = 0.9
"""A log that is missing for less than this is being rotated."""


class LogSource(Source):
    name = "logs"
    interval = INTERVAL

    def __init__(
        self, patterns: Sequence[str], tree: JobTree, *, find_output: bool, since: float, resume: bool
    ) -> None:
        super().__init__()
        self._patterns = [PathPattern(text, has_log_name, since) for text in patterns]
        self._tree, self._find_output, self._resume = tree, find_output, resume
        self._tailer = Tailer(int((time.time() if resume else since) * 1e9), _is_text, keep_open=True)
        self._events = FolderEvents(self._catch)
        self._caught: deque[tuple[str, FileIO]] = deque()
        self._followed: frozenset[str] = frozenset()
        self._health = LogHealth(self._tailer)
        self._outputs: dict[Identity, str] = {}
        self._root_pid: int | None = None
        self._search_at = 0.0
        self._unseen_output: str | None = None
        self._polled = False
        self._cut_lines: set[str] = set()
        """The logs whose last line a rotation cut in two."""
        # Under `watch`, the file that the user redirects to holds what the engine has seen already.
        self._own_output = output_files([os.getpid()] if find_output else [os.getpid(), os.getppid()])

    def poll(self) -> Iterator[Observation]:
        return self._read(last=False)

    def last_poll(self) -> Iterator[Observation]:
        try:
            yield from self._read(last=True)
        finally:
            self._events.close()
            self._tailer.close()

    def _catch(self, path: str) -> bool:
        """Opens a new generation at once: by the next poll it may have been rotated away and deleted."""
        if unrotated(path) != path and unrotated(path) in self._followed:
            return True
        awaited = path in self._followed
        if awaited or any(pattern.covers(path) for pattern in self._patterns):
            if len(self._caught) < MAX_CAUGHT:
                with contextlib.suppress(OSError):
                    self._caught.append((path, open_regular(path)))
            self.wake.set()
        return awaited

    def _read(self, *, last: bool) -> Iterator[Observation]:
        first = not self._polled
        while self._caught:
            with contextlib.suppress(OSError):
                self._tailer.offer(*self._caught.popleft())
        backlog = self._search_outputs(last) or (first and bool(self._patterns))
        matches = self._matches(urgent=last)
        outputs = [path for path in self._outputs.values() if os.path.isfile(path)]
        paths = dict.fromkeys([*(path for found in matches.values() for path in found), *outputs])
        self._followed = frozenset([*paths, *self._outputs.values()])
        if not last:
            self._events.watch([*(pattern.home for pattern in self._patterns), *map(os.path.dirname, outputs)])
        if backlog:
            yield CatchingUp(source=self.name, catching_up=True)
        for event in self._tailer.read(paths, keep=self._outputs, from_end=first and self._resume):
            yield from self._observations(event)
        if backlog:
            yield CatchingUp(source=self.name, catching_up=False)
        hurried = time.monotonic() - self._tailer.rotated_at < HURRIED_SECONDS
        self.interval = HURRIED_INTERVAL if hurried else min(MAX_INTERVAL, INTERVAL + INTERVAL_PER_LOG * len(paths))
        self._polled = True
        yield self._status(matches)

    def _observations(self, event: NewBytes | FileEnd) -> Iterator[Observation]:
        source = shown(event.path)
        if isinstance(event, FileEnd):
            if event.rotated and event.mid_line:
                self._cut_lines.add(source)
            else:
                self._cut_lines.discard(source)
                yield LogEnd(source=source)
            return
        data = event.data.lstrip(b"\0") if event.first else event.data  # a truncation may leave zeros
        if event.after_rotation:
            source += " (rotated)"
        elif source in self._cut_lines and (end := data.find(b"\n") + 1):
            # The old file ends where the line that was cut does.
            self._cut_lines.remove(source)
            yield LogChunk(source=source, data=data[:end])
            yield LogEnd(source=source)
            data = data[end:]
        if data:
            yield LogChunk(source=source, data=data)

    def _matches(self, *, urgent: bool) -> dict[PathPattern, list[str]]:
        """Without our own output, unless it is named outright under `attach`: nohup gives us the job's file."""
        matches = {}
        for pattern in self._patterns:
            paths = pattern.paths(urgent=urgent)
            kept = [path for path in paths if identity_at(path) not in self._own_output] if self._own_output else paths
            if paths != [pattern.path]:
                matches[pattern] = kept
            elif kept or self._find_output:
                matches[pattern] = paths
        return matches

    def _search_outputs(self, last: bool) -> bool:
        """Looks for the files that the job's output goes to. True if a new one was found."""
        root = self._tree.root if self._find_output else None
        if not root or (root.pid == self._root_pid and time.monotonic() < self._search_at and not last):
            return False
        fresh, self._root_pid = root.pid != self._root_pid, root.pid
        self._search_at = time.monotonic() + OUTPUT_SEARCH_INTERVAL
        pids = [process.pid for process in self._tree.members(fresh=fresh)]
        if root.pid in pids:
            self._unseen_output = _why_unseen(root.pid) or (None if output_files([root.pid]) else self._unseen_output)
        known = self._outputs
        current: dict[Identity, str] = {}
        for identity, link in output_files([root.pid] if root.pid in pids else []).items():
            self._follow(identity, link, current)
        for identity, link in output_files(pids).items():
            # A helper's output may be data, as in `cat a b > shard.jsonl`.
            with contextlib.suppress(OSError):
                if identity not in current and has_log_name(os.readlink(link)):
                    self._follow(identity, link, current)
        self._outputs = current
        return bool(current.keys() - known.keys())

    def _follow(self, identity: Identity, link: str, outputs: dict[Identity, str]) -> None:
        if identity in self._outputs:
            outputs[identity] = self._outputs[identity]
            return
        try:
            path = os.readlink(link).removesuffix(" (deleted)")
            self._tailer.offer(path, open_regular(link))
            outputs[identity] = path
        except PermissionError:
            self._unseen_output = "The job's output goes to a file that we may not read."
        except OSError:
            return

    def _status(self, matches: dict[PathPattern, list[str]]) -> SourceStatus:
        up, spots = self._health.assess(matches)
        if self._unseen_output and not self._patterns:
            spots.append(BlindSpot("output_not_visible", f"{self._unseen_output} If it has a log, name it with --log."))
            up = bool(self._outputs)
        return SourceStatus(source=self.name, up=up, blind_spots=tuple(spots))


class _LastSeen(NamedTuple):
    at: float
    paths: list[str]
    missed_at: float | None = None


class LogHealth:
    """Whether each named log can still be seen, in the words of the report."""

    def __init__(self, tailer: Tailer) -> None:
        self._tailer = tailer
        self._last_seen: dict[PathPattern, _LastSeen] = {}

    def assess(self, matches: Mapping[PathPattern, list[str]]) -> tuple[bool, list[BlindSpot]]:
        """After a read: whether silence in the logs means silence from the job, and what cannot be seen."""
        now, errors = time.monotonic(), self._tailer.errors
        up, lost, unreadable, missing = True, [], [], []
        for pattern, paths in matches.items():
            there = [path for path in paths if not isinstance(errors.get(path), FileNotFoundError)]
            refused = [path for path in there if path in errors]
            if len(refused) < len(there):  # a glob takes in archives and checkpoints too
                refused = [path for path in refused if not isinstance(errors[path], RefusedFile)]
            elif refused:
                up = False
            unreadable += [f"Cannot read {shown(path)}: {errors[path].strerror}." for path in refused]
            if there:
                self._last_seen[pattern] = _LastSeen(now, there)
            elif not (last := self._last_seen.get(pattern)):
                missing.append(f"No log has appeared at {shown(pattern.text)}.")
            else:
                missed_at = last.missed_at or now
                self._last_seen[pattern] = last._replace(missed_at=missed_at)
                if now - last.at > ROTATION_SECONDS:
                    heard = any(self._tailer.grew_at(path) > missed_at for path in last.paths)
                    up = up and heard
                    meaning = "Its writer is followed while it goes on" if heard else "Silence now proves nothing"
                    lost.append(f"The log {shown(pattern.text)} was deleted or moved away. {meaning}.")
        spots = [*summed_up("log_lost", lost), *summed_up("log_unreadable", unreadable)]
        return up, spots + summed_up("log_missing", missing)


def _is_text(head: bytes) -> bool:
    return binary_kind(head) is None


def _why_unseen(pid: int) -> str | None:
    """In words, which of a process's streams cannot be read from outside."""
    places: dict[str, list[str]] = {}
    for number, stream in STREAMS.items():
        link = proc.path_of(pid, f"fd/{number}")
        try:
            mode, target = os.stat(link).st_mode, os.readlink(link)
        except PermissionError:
            return f"Process {pid} belongs to another user, so we may not see where its output goes."
        except OSError:
            continue
        if not stat.S_ISREG(mode):
            terminal = target.startswith(("/dev/pts", "/dev/tty"))
            place = "a pipe" if stat.S_ISFIFO(mode) else "a socket" if stat.S_ISSOCK(mode) else target
            places.setdefault("a terminal" if terminal else place, []).append(stream)
    clauses = [f"{'output' if len(streams) > 1 else streams[0]} goes to {place}" for place, streams in places.items()]
    return f"The job's {' and its '.join(clauses)}, which cannot be read from outside." if clauses else None
