"""Follows the metrics files that the user names, and those that the job is found to write."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from cachetools import LRUCache

from sidecar.observations import CatchingUp, Observation, SourceStatus
from sidecar.sources.base import REST_SECONDS, Source
from sidecar.sources.files.cursor import Identity, Stamp, end_of, identity_of, stamp_of
from sidecar.sources.files.discovered import DiscoveredMetrics, may_hold_metrics, records_training
from sidecar.sources.files.events import FolderEvents
from sidecar.sources.files.finding import PathPattern, folders_of_process
from sidecar.sources.files.metrics_tail import MetricsTail
from sidecar.sources.files.naming import checkpoint_of, shown, stream_of, summed_up, unrotated
from sidecar.system import proc
from sidecar.system.process_tree import JobTree

INTERVAL = 1.0
ALERT_SECONDS = 10.0
"""After a new folder or file has appeared, in which rows may follow."""

MAX_NAMED = 128
MAX_REMEMBERED = 1024


class MetricsSource(Source):
    name = "metrics"
    interval = INTERVAL

    def __init__(
        self,
        patterns: Sequence[str],
        tree: JobTree,
        *,
        discover_in: Sequence[Path],
        since: float,
        resume: bool,
        attached: bool,
    ) -> None:
        super().__init__()
        self._tree, self._resume, self._attached = tree, resume, attached
        self._since = time.time() if resume else since
        self._named = NamedMetrics(patterns, self._since)
        self._roots = [os.path.realpath(folder) for folder in discover_in]
        self._discovered: DiscoveredMetrics | None = None
        self._events = FolderEvents(self._on_new_path)
        self._followed: frozenset[str] = frozenset()
        self._polled = False
        self._alert_until = 0.0

    @property
    def calm_interval(self) -> float:
        """Only the search for files can wait. The rows of a known one may be the first sign of a fault."""
        is_needed = self._followed or self._named.patterns or time.monotonic() < self._alert_until
        return 0.0 if is_needed else REST_SECONDS

    def poll(self) -> Iterator[Observation]:
        yield from self._read(last=False)
        homes = [pattern.home for pattern in self._named.patterns]
        self._events.watch([*self._roots[:1], *homes, *map(os.path.dirname, sorted(self._followed))])
        yield self._status()

    def last_poll(self) -> Iterator[Observation]:
        yield from self._read(last=True)
        for tail in self._tails():
            yield from tail.finish()
        yield self._status()
        self._events.close()

    def _on_new_path(self, path: str) -> bool:
        if self._discovered and (may_hold_metrics(path) or os.path.isdir(path)):
            self._discovered.folders.note_new_path(path)
            was_resting, self._alert_until = self.calm_interval, time.monotonic() + ALERT_SECONDS
            if was_resting:
                self.wake.set()
        if path in self._followed:
            self.wake.set()
        return path in self._followed

    def _tails(self) -> list[MetricsTail]:
        return [*self._named.tails.values(), *(self._discovered.tails.values() if self._discovered else ())]

    def _read(self, *, last: bool) -> Iterator[Observation]:
        first, known = not self._polled, set(self._tails())
        self._named.update(urgent=last, skip=first and self._resume)
        # Before the search for other files, which in a huge folder takes a while the first time.
        yield from self._readings(list(self._named.tails.values()), backlog=first)
        if discovered := self._discovered or self._start_discovery():
            discovered.update(thorough=last, named={os.path.realpath(stream) for stream in self._named.tails})
            tails = list(discovered.tails.values())
            yield from self._readings(tails, backlog=self._attached and not known.issuperset(tails))
        self._followed = frozenset(tail.path for tail in self._tails())
        self._polled = True

    def _readings(self, tails: list[MetricsTail], *, backlog: bool) -> Iterator[Observation]:
        if backlog and tails:
            yield CatchingUp(source=self.name, catching_up=True)
        for tail in tails:
            yield from tail.read()
        if backlog and tails:
            for tail in tails:
                yield from tail.read()  # settles the last step, which may be the one that resolves an incident
            yield CatchingUp(source=self.name, catching_up=False)

    def _start_discovery(self) -> DiscoveredMetrics | None:
        since = watched_since = self._since
        if self._attached:
            if not (root := self._tree.root) or not (stat := proc.stat_of(root.pid)):
                return None
            self._roots = [*folders_of_process(root.pid), *self._roots]
            since, watched_since = since if self._resume else stat.started_at, time.time()
        if self._roots:
            self._discovered = DiscoveredMetrics(self._tree, self._roots, since=since, watched_since=watched_since)
        return self._discovered

    def _status(self) -> SourceStatus:
        tails = self._tails()
        failing = [tail for tail in tails if tail.error and not checkpoint_of(tail.path)]
        gone = [tail for tail in failing if isinstance(tail.error, FileNotFoundError)]
        doubts = self._discovered.doubts if self._discovered else {}
        troubles = {
            "metrics_missing": self._named.missing(),
            "metrics_not_understood": self._named.not_understood(),
            "metrics_lost": [f"The metrics file {tail.name} was deleted or moved away." for tail in gone],
            "metrics_unreadable": [
                f"Cannot read {tail.name}: {tail.error.strerror}."
                for tail in failing
                if tail.error and tail not in gone
            ],
            "metrics_owner_unknown": [
                f"{shown(path)} is not read, because {doubt}. If it is this job's, name it with --metrics."
                for path, doubt in doubts.items()
            ],
            "corrupt_record": [text for tail in tails if tail.reader for text in tail.reader.damage_report(tail.name)],
        }
        spots = tuple(spot for code, sentences in troubles.items() for spot in summed_up(code, sentences))
        return SourceStatus(source=self.name, up=not tails or len(failing) < len(tails), blind_spots=spots)


class NamedMetrics:
    """The files that `--metrics` names. They are taken to be the job's, and are read from their start."""

    def __init__(self, patterns: Sequence[str], since: float) -> None:
        self.patterns = [PathPattern(text, may_hold_metrics, since) for text in patterns]
        self._since = since
        self.tails: dict[str, MetricsTail] = {}
        """By `stream_of`."""
        self._matched: set[PathPattern] = set()
        self._left_out = 0
        self._not_metrics: LRUCache[str, Stamp] = LRUCache(MAX_REMEMBERED)
        self._identities: LRUCache[Identity, MetricsTail] = LRUCache(MAX_REMEMBERED)

    def update(self, *, urgent: bool, skip: bool) -> None:
        """With `skip`, files not seen before start at their ends."""
        newest: dict[str, tuple[str, os.stat_result]] = {}
        for pattern in self.patterns:
            for path in pattern.paths(urgent=urgent):
                with contextlib.suppress(OSError):
                    status, stream = os.stat(path), stream_of(path)
                    if stream in self.tails or not pattern.is_folder or self._is_metrics(path, status):
                        self._matched.add(pattern)
                        if stream not in newest or status.st_mtime_ns > newest[stream][1].st_mtime_ns:
                            newest[stream] = path, status
        self._left_out, following = 0, set(self.tails)
        for stream, (path, status) in sorted(newest.items(), key=lambda item: item[1][1].st_mtime_ns):
            if stream in self.tails:
                self.tails[stream].path = path
            elif unrotated(path) in following or self._was_renamed(path, status):
                continue  # the tail that followed it under its old name reads the rest
            elif len(self.tails) >= MAX_NAMED:
                self._left_out += 1
                continue
            else:
                self.tails[stream] = MetricsTail(path, old=end_of(path) if skip else None, watched_since=self._since)
            self._identities[identity_of(status)] = self.tails[stream]

    def missing(self) -> list[str]:
        unmatched = [pattern for pattern in self.patterns if pattern not in self._matched]
        sentences = [f"No metrics file has appeared at {shown(pattern.text)}." for pattern in unmatched]
        if self._left_out:
            sentences.append(f"Only {MAX_NAMED} metrics files can be followed: {self._left_out} are not.")
        return sentences

    def not_understood(self) -> list[str]:
        return [
            f"{tail.name} is in no known format, or has no column for the loss, the step or the epoch."
            for tail in self.tails.values()
            if tail.not_understood
        ]

    def _was_renamed(self, path: str, status: os.stat_result) -> bool:
        """Inodes are reused, so the name must be akin too."""
        tail = self._identities.get(identity_of(status))
        return tail is not None and path.startswith(os.path.splitext(tail.path)[0])

    def _is_metrics(self, path: str, status: os.stat_result) -> bool:
        if self._not_metrics.get(path) != stamp_of(status):
            if records_training(path):
                return True
            self._not_metrics[path] = stamp_of(status)
        return False
