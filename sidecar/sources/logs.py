"""Follows the logs that the user names and, under `attach`, those that the job's output goes to."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from io import FileIO

from sidecar.model import BlindSpot
from sidecar.observations import CatchingUp, Observation, SourceStatus
from sidecar.sources.base import Source
from sidecar.sources.files.cursor import Identity, identity_at, open_regular
from sidecar.sources.files.events import FolderEvents
from sidecar.sources.files.job_output import output_files, why_unseen
from sidecar.sources.files.log_files import LogFiles
from sidecar.sources.files.log_health import LogHealth
from sidecar.sources.files.naming import has_log_name, unrotated
from sidecar.sources.files.patterns import Pattern
from sidecar.system.process_tree import JobTree

INTERVAL, INTERVAL_PER_LOG, MAX_INTERVAL = 0.5, 0.02, 2.0
HURRIED_INTERVAL, HURRIED_SECONDS = 0.01, 1.0
"""After a rotation another may follow, and watchdog can hold events back for half a second after a rename."""
OUTPUT_SEARCH_INTERVAL = 5.0
MAX_CAUGHT = 64


class LogSource(Source):
    name = "logs"
    interval = INTERVAL

    def __init__(
        self, patterns: Sequence[str], tree: JobTree, *, find_output: bool, since: float, resume: bool
    ) -> None:
        super().__init__()
        self._patterns = [Pattern(text, has_log_name, since) for text in patterns]
        self._tree, self._find_output, self._resume = tree, find_output, resume
        self._files = LogFiles(time.time() if resume else since)
        self._events = FolderEvents(self._catch)
        self._caught: deque[tuple[str, FileIO]] = deque()
        self._followed: frozenset[str] = frozenset()
        self._health = LogHealth(self._files)
        self._outputs: dict[Identity, str] = {}
        self._root_pid: int | None = None
        self._search_at = 0.0
        self._unseen_output: str | None = None
        self._status: SourceStatus | None = None
        # Under `watch`, the file that the user redirects to holds what the engine has seen already.
        self._echoes = output_files([os.getpid()] if find_output else [os.getpid(), os.getppid()])

    def poll(self) -> Iterator[Observation]:
        return self._look(last=False)

    def last_poll(self) -> Iterator[Observation]:
        try:
            yield from self._look(last=True)
        finally:
            self._events.close()
            self._files.close()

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

    def _look(self, *, last: bool) -> Iterator[Observation]:
        first = self._status is None
        while self._caught:
            with contextlib.suppress(OSError):
                self._files.offer(*self._caught.popleft())
        backlog = self._search_outputs(last) or (first and bool(self._patterns))
        matches = self._matches(urgent=last)
        outputs = [path for path in self._outputs.values() if os.path.isfile(path)]
        paths = dict.fromkeys([*(path for found in matches.values() for path in found), *outputs])
        self._followed = frozenset([*paths, *self._outputs.values()])
        if not last:
            self._events.watch([*(pattern.home for pattern in self._patterns), *map(os.path.dirname, outputs)])
        if backlog:
            yield CatchingUp(source=self.name, catching_up=True)
        yield from self._files.read(paths, held=self._outputs, skip=first and self._resume)
        if backlog:
            yield CatchingUp(source=self.name, catching_up=False)
        hurried = time.monotonic() - self._files.rotated_at < HURRIED_SECONDS
        self.interval = HURRIED_INTERVAL if hurried else min(MAX_INTERVAL, INTERVAL + INTERVAL_PER_LOG * len(paths))
        if (status := self._current_status(matches)) != self._status:
            self._status = status
            yield status

    def _matches(self, *, urgent: bool) -> dict[Pattern, list[str]]:
        """Without our own output, unless it is named outright under `attach`: nohup gives us the job's file."""
        matches = {}
        for pattern in self._patterns:
            paths = pattern.paths(urgent=urgent)
            kept = [path for path in paths if identity_at(path) not in self._echoes] if self._echoes else paths
            if paths != [pattern.path]:
                matches[pattern] = kept
            elif kept or self._find_output:
                matches[pattern] = paths
        return matches

    def _search_outputs(self, last: bool) -> bool:
        """Whether one was found that is new to us."""
        root = self._tree.root if self._find_output else None
        if not root or (root.pid == self._root_pid and time.monotonic() < self._search_at and not last):
            return False
        fresh, self._root_pid = root.pid != self._root_pid, root.pid
        self._search_at = time.monotonic() + OUTPUT_SEARCH_INTERVAL
        pids = [process.pid for process in self._tree.members(fresh=fresh)]
        if root.pid in pids:
            self._unseen_output = why_unseen(root.pid) or (None if output_files([root.pid]) else self._unseen_output)
        known = self._outputs
        current: dict[Identity, str] = {}
        for identity, link in output_files([root.pid] if root.pid in pids else []).items():
            self._follow(identity, link, current)
        for identity, link in output_files(pids).items():
            # A helper's output may be data, as in `cat a b > shard.jsonl`.
            with contextlib.suppress(OSError):
                if identity not in current and has_log_name(os.path.basename(os.readlink(link))):
                    self._follow(identity, link, current)
        self._outputs = current
        return bool(current.keys() - known.keys())

    def _follow(self, identity: Identity, link: str, outputs: dict[Identity, str]) -> None:
        if identity in self._outputs:
            outputs[identity] = self._outputs[identity]
            return
        try:
            path = os.readlink(link).removesuffix(" (deleted)")
            self._files.offer(path, open_regular(link))
            outputs[identity] = path
        except PermissionError:
            self._unseen_output = "The job's output goes to a file that we may not read."
        except OSError:
            return

    def _current_status(self, matches: dict[Pattern, list[str]]) -> SourceStatus:
        up, spots = self._health.assess(matches)
        if self._unseen_output and not self._patterns:
            spots.append(BlindSpot("output_not_visible", f"{self._unseen_output} If it has a log, name it with --log."))
            up = bool(self._outputs)
        return SourceStatus(source=self.name, up=up, blind_spots=tuple(spots))
