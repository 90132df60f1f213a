"""Follows the checkpoints that a live job saves. It only lists files; `worker` reads them."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cachetools import FIFOCache
from msgspec.structs import replace

from sidecar.observations import Observation, SourceStatus
from sidecar.observations.checkpoints import CheckpointGone, CheckpointMentioned, CheckpointSeen
from sidecar.parsing.checkpoints import names
from sidecar.sources.base import REST_SECONDS, Source
from sidecar.sources.checkpoints import layout
from sidecar.sources.checkpoints.held import HeldFiles
from sidecar.sources.checkpoints.layout import StoredCheckpoint
from sidecar.sources.checkpoints.places import CheckpointPlaces
from sidecar.sources.files.finding import folders_of_process
from sidecar.sources.files.naming import shown, summed_up
from sidecar.system import proc
from sidecar.system.process_tree import JobTree

CALM_INTERVAL, URGENT_INTERVAL, KEEPING_INTERVAL = 2.5, 1.0, 0.2
QUIET_SECONDS = 0.9
"""A checkpoint whose files have not changed for this long is taken to be complete."""
MAX_FOLLOWED = 1000
RECHECKED_NEWEST, RECHECKED_IN_TURN = 4, 4
MAX_DOUBTS = 16

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Followed:
    stored: StoredCheckpoint
    changed_at: float
    settled: bool = False


class CheckpointSource(Source):
    """Reports each checkpoint when it appears or changes, again once it has settled, and when it is gone."""

    name = "checkpoints"

    def __init__(self, tree: JobTree, *, discover_in: Sequence[Path], since: float, keep_in: str | None) -> None:
        """With no folders to start from, those of the job are taken once it is found."""
        super().__init__()
        self.interval = KEEPING_INTERVAL if keep_in else CALM_INTERVAL
        self.keep_in = keep_in
        self.mentions: Sequence[CheckpointMentioned] = ()
        self.resumed_within = range(0)
        self.hold_all = False
        self.copies: tuple[str, ...] = ()
        """What we have written ourselves. The monitor sets this and the three above."""
        self._tree, self._since = tree, since
        self._roots = [os.path.realpath(folder) for folder in discover_in]
        self._places: CheckpointPlaces | None = None
        self._followed: dict[str, _Followed] = {}
        """The most recently changed last."""
        self._held = HeldFiles()
        self._doubts: FIFOCache[str, tuple[str, str]] = FIFOCache(MAX_DOUBTS)
        self._turn = 0

    @property
    def searching(self) -> bool:
        return self._places is not None and not self._doubts

    @property
    def calm_interval(self) -> float:
        is_saving = not all(followed.settled for followed in list(self._followed.values()))
        return REST_SECONDS if self.interval == CALM_INTERVAL and not is_saving else 0.0

    def set_urgent(self, urgent: bool) -> None:
        """A healthy run is looked at seldom, and one in trouble at once."""
        if self.keep_in:
            return
        if urgent and self.interval != URGENT_INTERVAL:
            self.wake.set()
        self.interval = URGENT_INTERVAL if urgent else CALM_INTERVAL

    def poll(self) -> Iterator[Observation]:
        return self._look(last=False)

    def last_poll(self) -> Iterator[Observation]:
        return self._look(last=True)

    def files_of(self, path: str) -> StoredCheckpoint | None:
        """For any thread, and without touching the disk. The caller closes the descriptors, if there are any."""
        followed = self._followed.get(path)
        stored = self._held.lend(path) or (followed.stored if followed else None)
        series = names.series_of(path)
        siblings = [f.stored for f in list(self._followed.values()) if names.series_of(f.stored.path) == series]
        siblings.sort(key=lambda sibling: sibling.saved_at)
        if stored and len(siblings) > 1 and siblings[-1].path == path:
            return replace(stored, expected=layout.lacking(stored, siblings[-2]))
        return stored

    def _look(self, *, last: bool) -> Iterator[Observation]:
        if not (places := self._places or self._start()):
            return
        places.learn_resumed(self.resumed_within)
        changed = places.changed_files(self.mentions, thorough=last or bool(self.keep_in))
        due = self._due(everything=last)
        files = changed + [os.path.join(f.stored.folder, f.stored.main_file.name) for f in due]
        found = {stored.path: stored for stored in layout.checkpoints_with(files, names.is_checkpoint_file)}
        for stored in sorted(found.values(), key=lambda stored: stored.saved_at):
            with contextlib.suppress(OSError):
                yield from self._take(stored, places)
        for path in [f.stored.path for f in due if f.stored.path not in found]:
            yield self._forget(path)
        yield from self._settle(last=last)
        for path in self._held.release_unneeded(self._followed.keys(), hold_all=self.hold_all):
            yield CheckpointGone(path=path)
        doubts = [f"{shown(path)} is not counted as this job's, because {why}." for path, why in self._doubts.values()]
        yield SourceStatus(source=self.name, up=True, blind_spots=tuple(summed_up("checkpoint_owner_unknown", doubts)))

    def _start(self) -> CheckpointPlaces | None:
        since = watched_since = self._since
        if not self._roots and (job := self._tree.root) and (stat := proc.stat_of(job.pid)):
            self._roots, since, watched_since = folders_of_process(job.pid), stat.started_at, time.time()
        if self._roots:
            self._places = CheckpointPlaces(self._tree, self._roots, since=since, watched_since=watched_since)
        return self._places

    def _due(self, *, everything: bool) -> list[_Followed]:
        """Those to list again: any that is unsettled, and any whose main file is found changed."""
        followed = list(self._followed.values())
        self._turn = self._turn + RECHECKED_IN_TURN if self._turn + RECHECKED_IN_TURN < len(followed) else 0
        looked_at = followed[-RECHECKED_NEWEST:] + followed[self._turn : self._turn + RECHECKED_IN_TURN]
        due = [f for f in (followed if everything else looked_at) if not _is_unchanged(f.stored)]
        due += [f for f in followed if not f.settled] + (followed[-RECHECKED_NEWEST:] if everything else [])
        return list({f.stored.path: f for f in due}.values())

    def _take(self, stored: StoredCheckpoint, places: CheckpointPlaces) -> Iterator[Observation]:
        path, before = stored.path, self._followed.get(stored.path)
        if (before and before.stored.files == stored.files) or names.is_temporary(path) or self._is_our_copy(path):
            return
        if before and set(stored.files) < set(before.stored.files) and path in self._held:
            yield self._forget(path)  # caught in the middle of its removal
            return
        if not before:
            if self._held.has_all_of(stored):
                return
            verdict = places.judge(stored)
            self._doubts.pop(names.series_of(path), None)
            if not verdict.ours:
                if verdict.doubt:
                    self._doubts[names.series_of(path)] = path, verdict.doubt
                return
            logger.info("Found the checkpoint %s", path)
        # A file that is overwritten again and again may never be quiet, but is whole when it has its old size.
        is_whole_again = before is not None and before.stored.size == stored.size and len(stored.files) == 1
        is_quiet = QUIET_SECONDS <= time.time() - stored.saved_at <= 2 * CALM_INTERVAL  # more may be a server's clock
        self._followed.pop(path, None)
        self._followed[path] = _Followed(stored, time.monotonic(), is_whole_again or is_quiet)
        if len(self._followed) > MAX_FOLLOWED:
            del self._followed[next(iter(self._followed))]
        if self.keep_in and (path in self._held or not self.hold_all):
            self._held.hold(stored)
        yield _seen(self._followed[path])

    def _settle(self, *, last: bool) -> Iterator[Observation]:
        """A job that has begun the next checkpoint of a series has finished the one before."""
        unsettled = [followed for followed in self._followed.values() if not followed.settled]
        newest = {names.series_of(followed.stored.path): followed for followed in unsettled}.values()
        for followed in unsettled:
            if last or followed not in newest or time.monotonic() - followed.changed_at >= QUIET_SECONDS:
                followed.settled = True
                yield _seen(followed)

    def _forget(self, path: str) -> Observation:
        del self._followed[path]
        return CheckpointGone(path=path, held=path in self._held)

    def _is_our_copy(self, path: str) -> bool:
        return path in self.copies or "/.partial-" in path


def _seen(followed: _Followed) -> CheckpointSeen:
    stored = followed.stored
    return CheckpointSeen(path=stored.path, version=stored.version, saved_at=stored.saved_at, settled=followed.settled)


def _is_unchanged(stored: StoredCheckpoint) -> bool:
    file = stored.main_file
    try:
        return file.matches(os.stat(os.path.join(stored.folder, file.name)))
    except OSError:
        return False
