"""Follows the kernel's OOM counters, and notes who died when they rose."""

import contextlib
import os
import time

import psutil

from sidecar.observations.hardware import OomKills
from sidecar.system.cgroup import Cgroup, host_oom_kills
from sidecar.system.process_tree import JobTree

DYING_SECONDS = 0.2
"""The counter rises just before the victim is signalled."""


def resident_bytes(process: psutil.Process) -> int:
    """0 for one that has ended, or is giving its memory back, which can take a large one many seconds."""
    try:
        return process.memory_info().rss
    except (psutil.Error, OSError):
        return 0


def _rise(before: int | None, now: int | None) -> int | None:
    return None if before is None or now is None else max(0, now - before)


def _is_our_helper(process: psutil.Process) -> bool:
    """They are bare interpreters (`python -S`), started by the monitor or the relay."""
    if process.ppid() not in (os.getpid(), os.getppid()):
        return False
    return any(word.startswith("-") and "S" in word for word in process.cmdline()[1:3])


class OomCounters:
    def __init__(self, tree: JobTree) -> None:
        self._tree = tree
        self._cgroup: Cgroup | None = None
        self._in_cgroup: int | None = None
        self._on_host: int | None = None
        self._shared = True
        self._ancestors: set[int] | None = None
        self._members: list[psutil.Process] = []

    def follow(self, cgroup: Cgroup | None) -> None:
        """Called while the job lives. Counting only starts then: a first look after its death proves nothing."""
        if self._on_host is None:
            self._on_host = host_oom_kills()
        if cgroup != self._cgroup:
            self._cgroup, self._in_cgroup = cgroup, cgroup.oom_kills() if cgroup else None
        self._members = self._tree.members()
        self._shared = cgroup is None or self._has_neighbours(cgroup)

    def look(self) -> OomKills:
        in_cgroup = self._cgroup.oom_kills() if self._cgroup else None
        on_host = None if self._on_host is None else host_oom_kills()
        rises = _rise(self._in_cgroup, in_cgroup), _rise(self._on_host, on_host)
        self._in_cgroup, self._on_host = in_cgroup, on_host
        before, self._members = self._members, self._tree.members()
        root, lost = self._tree.root, set()
        if any(rises):
            time.sleep(DYING_SECONDS)
            lost = {process.pid for process in (*before, *self._members) if not resident_bytes(process)}
        return OomKills(
            in_cgroup=rises[0],
            on_host=rises[1],
            cgroup=self._cgroup.name if self._cgroup else None,
            shared=self._shared,
            lost_pids=tuple(sorted(lost - {root.pid if root else 0})),
            job_gone=any(rises) and root is not None and not resident_bytes(root),
        )

    def _has_neighbours(self, cgroup: Cgroup) -> bool:
        """Whatever started the job or us is no neighbour, and nor are our helpers."""
        with contextlib.suppress(psutil.Error, OSError):
            if self._ancestors is None:
                self._ancestors = {p.pid for child in (psutil.Process(), *self._members[:1]) for p in child.parents()}
            strangers = set(cgroup.pids()) - self._ancestors - {os.getpid(), *(p.pid for p in self._members)}
            return not all(_is_our_helper(psutil.Process(pid)) for pid in strangers)
        return True
