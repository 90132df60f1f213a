"""Follows the metrics files that the user names, and those that the job is found to write."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from sidecar.observations import CatchingUp, Observation, SourceStatus
from sidecar.sources.base import Source
from sidecar.sources.discovery import folders_named_by
from sidecar.sources.files import processes
from sidecar.sources.files.claims import Claims, may_hold_metrics
from sidecar.sources.files.events import FolderEvents
from sidecar.sources.files.metrics_tail import MetricsTail
from sidecar.sources.files.named_metrics import NamedMetrics
from sidecar.sources.files.naming import checkpoint_of, damage_in, shown, summed_up
from sidecar.system.process_tree import JobTree

INTERVAL = 1.0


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
        self._claims: Claims | None = None
        self._events = FolderEvents(self._heard_of)
        self._followed: frozenset[str] = frozenset()
        self._status: SourceStatus | None = None

    def poll(self) -> Iterator[Observation]:
        yield from self._read(last=False)
        homes = [pattern.home for pattern in self._named.patterns]
        self._events.watch([*self._roots[:1], *homes, *map(os.path.dirname, sorted(self._followed))])
        yield from self._changed_status()

    def last_poll(self) -> Iterator[Observation]:
        yield from self._read(last=True)
        for tail in self._tails():
            yield from tail.finish()
        yield from self._changed_status()
        self._events.close()

    def _heard_of(self, path: str) -> bool:
        if self._claims and (may_hold_metrics(os.path.basename(path)) or os.path.isdir(path)):
            self._claims.folders.hear_of(path)
        if path in self._followed:
            self.wake.set()
        return path in self._followed

    def _tails(self) -> list[MetricsTail]:
        return [*self._named.tails.values(), *(self._claims.tails.values() if self._claims else ())]

    def _read(self, *, last: bool) -> Iterator[Observation]:
        first, known = self._status is None, set(self._tails())
        self._named.update(urgent=last, skip=first and self._resume)
        # Before the search for other files, which in a huge folder takes a while the first time.
        yield from self._readings(list(self._named.tails.values()), backlog=first)
        if claims := self._claims or self._start_discovery():
            claims.update(thorough=last, named={os.path.realpath(stream) for stream in self._named.tails})
            tails = list(claims.tails.values())
            yield from self._readings(tails, backlog=self._attached and not known.issuperset(tails))
        self._followed = frozenset(tail.path for tail in self._tails())

    def _readings(self, tails: list[MetricsTail], *, backlog: bool) -> Iterator[Observation]:
        if backlog and tails:
            yield CatchingUp(source=self.name, catching_up=True)
        for tail in tails:
            yield from tail.read()
        if backlog and tails:
            for tail in tails:
                yield from tail.read()  # settles the last step, which may be the one that resolves an incident
            yield CatchingUp(source=self.name, catching_up=False)

    def _start_discovery(self) -> Claims | None:
        since = watched_since = self._since
        if self._attached:
            if not (root := self._tree.root) or not (lineage := processes.lineage_of(root.pid)):
                return None
            self._roots = [*_folders_of(root.pid), *self._roots]
            since, watched_since = since if self._resume else lineage.started_at, time.time()
        if self._roots:
            self._claims = Claims(self._tree, self._roots, since=since, watched_since=watched_since)
        return self._claims

    def _changed_status(self) -> Iterator[SourceStatus]:
        tails = self._tails()
        failing = [tail for tail in tails if tail.error and not checkpoint_of(tail.path)]
        gone = [tail for tail in failing if isinstance(tail.error, FileNotFoundError)]
        doubts = self._claims.doubts if self._claims else {}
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
            "corrupt_record": [text for tail in tails if tail.reader for text in damage_in(tail.name, tail.reader)],
        }
        spots = tuple(spot for code, sentences in troubles.items() for spot in summed_up(code, sentences))
        status = SourceStatus(source=self.name, up=not tails or len(failing) < len(tails), blind_spots=spots)
        if status != self._status:
            self._status = status
            yield status


def _folders_of(pid: int) -> list[str]:
    folder = processes.folder_of(pid)
    named = [str(path) for path in folders_named_by(processes.command_of(pid), Path(folder or "/"))]
    with contextlib.suppress(OSError):
        # In another container the same path may be another folder.
        if folder and os.path.samefile(folder, f"/proc/{pid}/cwd"):
            return [folder, *named]
    return named
