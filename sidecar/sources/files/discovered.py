"""Finds the metrics files that the job writes, and which of their rows are its own."""

import contextlib
import ctypes
import math
import os
import struct
from collections.abc import Sequence

from sidecar.parsing.metrics_files.reader import HEAD_BYTES, SQLITE_SIGNATURE, FileHead
from sidecar.parsing.metrics_files.registry import has_metrics_name, reader_for
from sidecar.sources.files.cursor import STAMP_SLACK, Cursor, bytes_at, end_of, open_regular, stamp_of
from sidecar.sources.files.finding import CpuBudget, FolderWatch
from sidecar.sources.files.metrics_tail import MetricsTail
from sidecar.sources.files.naming import checkpoint_of, is_wandb_extra, stream_of
from sidecar.sources.files.owner import OwnerCheck
from sidecar.system.process_tree import JobTree

MAX_FOLLOWED = 128
MAX_CANDIDATES = 1024

_AT_FDCWD, _STATX_BTIME = -100, 0x800
_STATX_BYTES, _BTIME_OFFSET = 256, 80


def may_hold_metrics(path: str) -> bool:
    """DeiT, DETR and their many descendants write JSON lines to `log.txt`."""
    return (has_metrics_name(path) or os.path.basename(path) == "log.txt") and not is_wandb_extra(path)


def records_training(path: str) -> bool | None:
    """None while the file is too short to tell."""
    with open_regular(path) as file:
        head = FileHead(path, bytes_at(file, 0, HEAD_BYTES))
    reader = reader_for(head)
    if reader and reader.records_training(head):
        return True
    # A database gains its tables one by one.
    return False if len(head.data) == HEAD_BYTES and not head.data.startswith(SQLITE_SIGNATURE) else None


class _Candidate:
    def __init__(self) -> None:
        self.old: Cursor | None = None
        """Where an earlier run's rows end."""
        self.is_metrics: bool | None = None
        self.waiting = False
        """The file has changed since it was last judged."""
        self.doubt = ""
        self.budget = CpuBudget()


class DiscoveredMetrics:
    """The metrics files that nobody named.

    Each file with a likely name is a candidate. Once it changes, holds training values and proves to be the job's, it
    gets a tail. What a candidate held before the job wrote to it is an earlier run's, and is left out.
    """

    def __init__(self, tree: JobTree, roots: Sequence[str], *, since: float, watched_since: float) -> None:
        self._since, self._roots = since - STAMP_SLACK, roots
        self.folders = FolderWatch(roots, may_hold_metrics, self._since)
        self._owner = OwnerCheck(tree, roots, watched_since - STAMP_SLACK)
        self._candidates: dict[str, _Candidate] = {}
        self._old_checkpoints: set[tuple[str, int]] = set()
        self._first_poll = True
        self.tails: dict[str, MetricsTail] = {}
        """By `stream_of`."""

    @property
    def doubts(self) -> dict[str, str]:
        doubted = {path: candidate.doubt for path, candidate in self._candidates.items() if candidate.doubt}
        return {path: doubt for path, doubt in doubted.items() if stream_of(path) not in self.tails}

    def update(self, *, thorough: bool, named: set[str]) -> None:
        """`named` are the streams that are followed already."""
        changes = self.folders.changes(thorough=thorough)
        self._owner.nearby.update_cheaply()
        for stream, tail in list(self.tails.items()):
            if stream in named:
                del self.tails[stream]
            else:
                with contextlib.suppress(OSError):
                    self._recheck(stream, tail)
        for path, status in changes:
            stream = stream_of(path)
            if stream not in named and not (stream in self.tails and self.tails[stream].path == path):
                with contextlib.suppress(OSError):
                    self._note(path, status)
        for path, candidate in list(self._candidates.items()):
            if candidate.waiting and candidate.budget.due(urgent=thorough):
                candidate.waiting = False
                with candidate.budget.working(), contextlib.suppress(OSError):
                    self._consider(path, candidate)
        self._first_poll = False

    def _recheck(self, stream: str, tail: MetricsTail) -> None:
        status = os.stat(tail.path)
        if tail.stamp and stamp_of(status) != tail.stamp:
            verdict = self._owner.judge_again(tail.path, status, shrank=0 < status.st_size < tail.stamp[1])
            if not verdict.ours:
                self._give_up(stream).doubt = verdict.doubt or "another process has taken it over"

    def _note(self, path: str, status: os.stat_result) -> None:
        known, candidate = path in self._candidates, self._candidate(path)
        checkpoint = checkpoint_of(path)
        candidate.waiting = status.st_mtime >= self._since and candidate.is_metrics is not False
        if checkpoint:
            if not candidate.waiting and checkpoint[1] and len(self._old_checkpoints) < MAX_CANDIDATES:
                self._old_checkpoints.add((checkpoint[0], checkpoint[1]))
        elif not known and (not candidate.waiting or self._is_older_than_the_job(path)):
            candidate.old = end_of(path)
        elif candidate.old and status.st_size < candidate.old.offset:
            candidate.old = None
        elif known and candidate.is_metrics is not False:
            candidate.waiting = True  # whatever a file server's clock says

    def _is_older_than_the_job(self, path: str) -> bool:
        created = created_at(path)
        return self._first_poll if created is None else created < self._since

    def _consider(self, path: str, candidate: _Candidate) -> None:
        try:
            candidate.is_metrics = candidate.is_metrics or records_training(path)
        except PermissionError:
            candidate.doubt = "we may not read it"
        if not candidate.is_metrics:
            return
        verdict = self._owner.judge(path, os.stat(path))
        candidate.doubt = verdict.doubt
        if verdict.ours:
            del self._candidates[path]
            self._follow(path, candidate.old)
        elif verdict.written_by_other:
            candidate.old = None if checkpoint_of(path) else end_of(path)

    def _follow(self, path: str, old: Cursor | None) -> None:
        stream = stream_of(path)
        if stream in self.tails:
            self.tails[stream].path = path
            return
        if len(self.tails) >= MAX_FOLLOWED:
            self._give_up(min(self.tails, key=lambda other: self.tails[other].stamp or (math.inf, 0)))
        self.tails[stream] = MetricsTail(path, old=old, since=self._since, after_step=self._resumed_from(path))

    def _give_up(self, stream: str) -> _Candidate:
        """Makes a followed file a candidate again. If it is followed later, reading goes on from here."""
        path = self.tails.pop(stream).path
        candidate = self._candidate(path)
        candidate.old = end_of(path)
        return candidate

    def _resumed_from(self, path: str) -> int:
        """A resumed run's `trainer_state.json` starts with the history of the checkpoint that it resumed from."""
        if not (checkpoint := checkpoint_of(path)):
            return -1
        run, first_step = checkpoint
        steps = [
            step
            for folder, step in self._old_checkpoints
            if step < (first_step or math.inf) and (folder == run or f"{folder}/checkpoint-{step}" in self._roots)
        ]
        return max(steps, default=-1)

    def _candidate(self, path: str) -> _Candidate:
        if path not in self._candidates and len(self._candidates) >= MAX_CANDIDATES:
            del self._candidates[min(self._candidates, key=lambda other: self._candidates[other].old is not None)]
        return self._candidates.setdefault(path, _Candidate())


def created_at(path: str) -> float | None:
    """When a file was created, which Linux tells only through `statx`. None where the system does not know."""
    statx = getattr(ctypes.CDLL(None), "statx", None)
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    if not statx or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, answer):
        return None
    (known,), (seconds, nanoseconds) = struct.unpack_from("I", answer), struct.unpack_from("qI", answer, _BTIME_OFFSET)
    return seconds + nanoseconds / 1e9 if known & _STATX_BTIME and seconds else None
