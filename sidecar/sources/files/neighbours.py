"""The other processes that work in the job's folders, and so might be the writer of a file there."""

import os
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from sidecar.sources.discovery import folders_named_by
from sidecar.sources.files import processes
from sidecar.sources.files.cursor import STAMP_SLACK
from sidecar.sources.files.pace import Pace
from sidecar.system.process_tree import JobTree

MAX_NEIGHBOURS = 256
REMEMBERED_SECONDS = 120.0
ACTIVE_SECONDS = 3.0


class Neighbour:
    def __init__(self, pid: int, command: list[str], folder: str | None, started_at: float) -> None:
        self.pid, self.command, self.folder, self.started_at = pid, command, folder, started_at
        self.gone_at: float | None = None
        self._first_seen_at = time.time()
        self._written = processes.bytes_written_by(pid)
        self.wrote_at = 0.0

    @cached_property
    def named(self) -> list[str]:
        return [str(path) for path in folders_named_by(self.command, Path(self.folder or "/"))]

    def look(self) -> None:
        written = processes.bytes_written_by(self.pid)
        if written != self._written:
            self._written, self.wrote_at = written, time.time()

    def may_have_written(self, moment: float) -> bool:
        """False if it was not there then, or has not written a byte to anything since before then."""
        if self.started_at > moment + STAMP_SLACK or (self.gone_at and self.gone_at < moment - STAMP_SLACK):
            return False
        if self.gone_at or self._written is None:
            return True
        unobserved = self._written > 0 and self._first_seen_at > moment - STAMP_SLACK
        return unobserved or self.wrote_at >= min(moment, time.time() - ACTIVE_SECONDS)


class Neighbours:
    def __init__(self, tree: JobTree, roots: Sequence[str]) -> None:
        self._tree, self._roots = tree, roots
        self._examined: set[int] = set()
        self._young: set[int] = set()
        self._newest: int | None = None
        self._pace = Pace()
        self._found: dict[int, Neighbour] = {}
        self._above = set(processes.ancestors_of(os.getpid()))
        self._above.update(processes.ancestors_of(tree.root.pid) if tree.root else ())

    def all(self) -> list[Neighbour]:
        return [neighbour for pid, neighbour in self._found.items() if not self._tree.ever_held(pid)]

    def keep_track(self) -> None:
        """Cheap and regular, because a job that writes its file as it exits is gone by the time we ask."""
        if not self._pace.due():
            return
        with self._pace.working():
            newest = processes.newest_pid()
            if newest and newest == self._newest:
                pids = self._examined - {pid for pid in self._found if not os.path.exists(f"/proc/{pid}")}
            else:
                pids, self._newest = processes.all_pids(), newest
        # A second look at the new ones: they may have been caught before their `exec` or `cd`.
        again, self._young = self._young & pids, pids - self._examined
        self._update(pids, self._young | again)

    def look_afresh(self) -> None:
        pids = processes.all_pids()
        self._update(pids, pids)

    def _update(self, pids: set[int], to_examine: set[int]) -> None:
        now, self._examined = time.time(), pids
        for pid, neighbour in list(self._found.items()):
            if pid in pids and not neighbour.gone_at:
                neighbour.look()
            elif now - (gone_at := neighbour.gone_at or now) > REMEMBERED_SECONDS or pid in pids:
                del self._found[pid]
            else:
                neighbour.gone_at = gone_at
        for pid in to_examine - self._above:
            self._examine(pid)

    def _examine(self, pid: int) -> None:
        folder, command = processes.folder_of(pid), processes.command_of(pid)
        known = self._found.get(pid)
        if not command or (known and (known.folder, known.command) == (folder, command)):
            return
        self._found.pop(pid, None)
        if (
            not self._is_near(folder, command)
            or processes.is_onlooker(command)
            or not (lineage := processes.lineage_of(pid))
        ):
            return
        ours = {os.getpid(), self._tree.root.pid if self._tree.root else None}
        if ours.isdisjoint([pid, *processes.ancestors_of(pid)]):
            if len(self._found) >= MAX_NEIGHBOURS:
                del self._found[min(self._found, key=lambda other: self._found[other].gone_at or float("inf"))]
            self._found[pid] = Neighbour(pid, command, folder, lineage.started_at)

    def _is_near(self, folder: str | None, command: list[str]) -> bool:
        line = " ".join(command)
        if any(root in line for root in self._roots) or (folder and ".." in line):
            return True
        if folder is None or folder == "/":
            return folder in self._roots
        return any(is_within(folder, root) or is_within(root, folder) for root in self._roots)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))
