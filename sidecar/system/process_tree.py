"""The job's processes."""

import contextlib
import math
import os
import threading
import time
from collections import defaultdict

import psutil

from sidecar.system import proc

MAX_REMEMBERED_PIDS = 20_000
SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ash"})
SHARED_LIST_SECONDS = 0.5
UNCHANGED_LIST_SECONDS = 10.0
"""The kernel's counters can miss a process that is starting just as another ends."""


class ProcessList:
    """The machine's processes, as `proc.list_processes` gives them. Shared between threads.

    Several sources want this list every second or two, and making it is the dearest thing that they do.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listed: dict[int, int] = {}
        self._listed_at = -math.inf
        self._counters: tuple[int, int] | None = None

    def get(self, *, fresh: bool) -> dict[int, int]:
        """Unless `fresh`, the last list will do if it is very recent, or if no process has started or ended since."""
        with self._lock:
            age = time.monotonic() - self._listed_at
            if fresh or age > SHARED_LIST_SECONDS:
                counters = proc.task_counters()
                if fresh or not counters or counters != self._counters or age > UNCHANGED_LIST_SECONDS:
                    self._listed, self._listed_at, self._counters = proc.list_processes(), time.monotonic(), counters
            return self._listed


class JobTree:
    """The job's process and all that it started. Shared between threads.

    A process that was once a member stays one until it ends, whoever its parent or session is by then.
    """

    def __init__(self, pid: int | None = None) -> None:
        self.root: psutil.Process | None = None
        self.named = False
        """Whether a pid was given, even if that process had already ended."""
        self.machine = ProcessList()
        self._lock = threading.Lock()
        self._members: dict[int, psutil.Process] = {}
        self._listed: dict[int, int] = {}
        self._past_members: dict[int, None] = {}
        if pid is not None:
            self.adopt(pid)

    def adopt(self, pid: int) -> None:
        """Names the job's process, once it is known."""
        with self._lock:
            self.named = True
            self._remember(pid)
            try:
                self.root = psutil.Process(pid)
            except psutil.Error:
                self.root = None
                return
            self._members[pid] = self.root
            self._listed = {}
        self.sweep()

    def members(self, *, fresh: bool = False) -> list[psutil.Process]:
        """The live processes as of the last sweep (or now, if `fresh`), orphans that were seen before included."""
        if fresh:
            return [process for process in self.sweep() if _is_alive(process)]
        with self._lock:
            return list(self._members.values())

    def was_member(self, pid: int) -> bool:
        with self._lock:
            return pid in self._past_members

    def sweep(self, *, fresh: bool = True) -> list[psutil.Process]:
        """The members now, parents first, zombies included. Only processes that are new on the machine are read."""
        with self._lock:
            if not self._members:
                return []
            listed = self.machine.get(fresh=fresh)
            if listed == self._listed:
                return list(self._members.values())
            new = {pid for pid, identity in listed.items() if self._listed.get(pid) != identity}
            self._listed = listed
            ended = {
                pid for pid, p in self._members.items() if pid not in listed or (pid in new and not p.is_running())
            }
            for pid in ended:
                del self._members[pid]
            self._admit(new - self._members.keys(), ended - listed.keys())
            return list(self._members.values())

    def _admit(self, newcomers: set[int], ended: set[int]) -> None:
        """Takes in the members' descendants, and orphans in a session that a member leads or led until just now."""
        dependants: defaultdict[int, list[int]] = defaultdict(list)
        ours = {os.getpid()}  # under `attach`, the job may be what started us
        for pid in sorted(newcomers - ours):
            self._past_members.pop(pid, None)
            with contextlib.suppress(psutil.Error, OSError):
                parent, session = proc.parent_of(pid), os.getsid(pid)
                if parent in ours:
                    ours.add(pid)
                    continue
                dependants[parent].append(pid)
                if parent not in newcomers and session != os.getsid(0):
                    dependants[session].append(pid)
        heads = [*self._members, *ended]
        for head in heads:
            for pid in dependants.pop(head, ()):
                if pid not in self._members:
                    self._remember(pid)
                    heads.append(pid)
                    with contextlib.suppress(psutil.Error, OSError):
                        self._members[pid] = psutil.Process(pid)

    def _remember(self, pid: int) -> None:
        self._past_members[pid] = None
        if len(self._past_members) > MAX_REMEMBERED_PIDS:
            del self._past_members[next(old for old in self._past_members if old not in self._members)]


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose first thread has ended shows as a zombie while its other threads run on.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
