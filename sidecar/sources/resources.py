"""What the job can run out of: memory, shared memory and disk space. Also the kernel's count of OOM kills."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

import psutil

from sidecar.model import BlindSpot
from sidecar.observations import Observation, SourceStatus
from sidecar.observations.hardware import Capacity, OomKills
from sidecar.sources.base import REST_SECONDS, Source
from sidecar.system.cgroup import Cgroup, CgroupFiles, find_cgroup, host_oom_kills, membership, tightest_memory
from sidecar.system.disks import Disks, measure
from sidecar.system.process_tree import JobTree

USUAL_SECONDS = 2.0
BUSY_SECONDS = 0.5
"""Between the first polls, and while something is filling fast."""
FAST_SHARE = 0.02
"""Of what is left, gone between two polls."""
EAGER_POLLS = 4
POLLS_PER_SURVEY = 5
MAX_WEIGHED_PROCESSES = 16
DISK_WAIT_SECONDS = 1.0
STUCK_POLLS = 5

DYING_SECONDS = 0.2
"""The counter rises just before the victim is signalled."""


class ResourceSource(Source):
    name = "resources"
    interval = BUSY_SECONDS

    def __init__(self, tree: JobTree, folders: Sequence[Path]) -> None:
        super().__init__()
        self._tree, self._disks, self._oom = tree, Disks(folders), OomCounters(tree)
        self._trainer: psutil.Process | None = None
        self._membership: tuple[CgroupFiles, str] | None = None
        self._cgroup: Cgroup | None = None
        self._disk_reader: _DiskReader | None = None
        self._free: dict[str, int] = {}
        self._polls = self._stuck_polls = 0

    @property
    def calm_interval(self) -> float:
        return REST_SECONDS if self.interval == USUAL_SECONDS else 0.0

    def poll(self) -> Iterator[Observation]:
        self._polls += 1
        kills = self._oom.new_kills()
        if kills.in_cgroup or kills.on_host or self._polls == EAGER_POLLS:
            yield kills
        due = self._polls <= EAGER_POLLS or self._polls % POLLS_PER_SURVEY == 0 or self._trainer is None
        surveyed = self._survey() if due else []
        memory = tightest_memory(self._cgroup)
        capacities = [*([memory] if memory else []), *self._read_disks(surveyed)]
        yield from capacities
        yield SourceStatus(source=self.name, up=bool(capacities), blind_spots=tuple(self._blind_spots(memory)))
        before, self._free = self._free, {c.resource + c.place: c.free_bytes for c in capacities}
        filling = any(free < before.get(key, 0) * (1 - FAST_SHARE) for key, free in self._free.items())
        self.interval = BUSY_SECONDS if filling or self._polls < EAGER_POLLS else USUAL_SECONDS

    def last_poll(self) -> Iterator[Observation]:
        yield self._oom.new_kills()
        # What a job that died of a bus error left there may explain it.
        if shared_memory := measure(self._disks.shared_memory):
            yield shared_memory

    def _survey(self) -> list[int]:
        """Finds the job's cgroup. Returns the processes whose files to look at: the trainer, and the others in turn."""
        members = self._tree.members(fresh=self._polls <= EAGER_POLLS)
        if not members:
            return []
        turn = members[self._polls // POLLS_PER_SURVEY % len(members)]
        # The largest process stands for the job: a launcher may put it in another cgroup or container than its own.
        candidates = [*members[:MAX_WEIGHED_PROCESSES], turn, self._trainer or turn]
        trainer = max(candidates, key=resident_bytes)
        member, cgroup = membership(trainer.pid), self._cgroup
        if trainer != self._trainer or member != self._membership:
            cgroup = find_cgroup(trainer.pid)
        if not resident_bytes(trainer):
            return []
        self._trainer, self._membership, self._cgroup = trainer, member, cgroup
        self._oom.follow(cgroup)
        return list(dict.fromkeys((trainer.pid, turn.pid)))

    def _read_disks(self, surveyed: list[int]) -> list[Capacity]:
        self._disk_reader = self._disk_reader or _DiskReader(self._disks)
        capacities = self._disk_reader.read(surveyed if surveyed or self._trainer is None else None)
        self._stuck_polls = self._stuck_polls + 1 if capacities is None else 0
        return capacities or []

    def _blind_spots(self, memory: Capacity | None) -> Iterator[BlindSpot]:
        if memory is None:
            yield BlindSpot("no_memory_limit", "/proc/meminfo cannot be read, so memory is not watched.")
        elif self._trainer is None and self._polls > EAGER_POLLS:
            message = "The job's process is not known, so only the host's memory is watched. Give --pid or --match."
            yield BlindSpot("no_memory_limit", message)
        elif self._cgroup is None and self._membership and self._membership[1] != "/":
            message = "The job's cgroup cannot be read, so only the host's memory is watched. Run as the job's user."
            yield BlindSpot("no_memory_limit", message)
        if self._stuck_polls >= STUCK_POLLS:
            message = f"The file system of {self._disks.touching} does not answer, so disk space is not watched."
            yield BlindSpot("disk_unresponsive", message)


class _DiskReader:
    """Has a thread of its own, so that a network file system that hangs does not hide memory and the OOM counter."""

    def __init__(self, disks: Disks) -> None:
        self._disks, self._is_busy = disks, False
        self._requests: SimpleQueue[list[int] | None] = SimpleQueue()
        self._replies: SimpleQueue[list[Capacity] | Exception] = SimpleQueue()
        Thread(target=self._serve, name="disks", daemon=True).start()

    def read(self, survey: list[int] | None) -> list[Capacity] | None:
        """Given pids, it first looks for more places. None while a file system does not answer."""
        was_busy, self._is_busy = self._is_busy, True
        if not was_busy:
            self._requests.put(survey)
        try:
            reply = self._replies.get(timeout=0 if was_busy else DISK_WAIT_SECONDS)
        except Empty:
            return None
        self._is_busy = False
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _serve(self) -> None:
        while True:
            survey = self._requests.get()
            try:
                if survey is not None:
                    self._disks.survey(survey)
                self._replies.put(self._disks.capacities())
            except Exception as error:
                self._replies.put(error)


def resident_bytes(process: psutil.Process) -> int:
    """0 for a process that has ended, or is giving its memory back, which can take many seconds."""
    try:
        return process.memory_info().rss
    except (psutil.Error, OSError):
        return 0


def _rise(before: int | None, now: int | None) -> int | None:
    return None if before is None or now is None else max(0, now - before)


def _is_our_helper(process: psutil.Process) -> bool:
    """Our helpers are bare interpreters (`python -S`), started by the monitor or the relay."""
    if process.ppid() not in (os.getpid(), os.getppid()):
        return False
    return any(word.startswith("-") and "S" in word for word in process.cmdline()[1:3])


class OomCounters:
    """Follows the kernel's OOM counters, and notes which of the job's processes died when they rose."""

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
        self._shared = cgroup is None or self._has_other_processes(cgroup)

    def new_kills(self) -> OomKills:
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

    def _has_other_processes(self, cgroup: Cgroup) -> bool:
        """Whether the job shares its cgroup. Our own processes, and whatever started the job or us, do not count."""
        with contextlib.suppress(psutil.Error, OSError):
            if self._ancestors is None:
                self._ancestors = {p.pid for child in (psutil.Process(), *self._members[:1]) for p in child.parents()}
            strangers = set(cgroup.pids()) - self._ancestors - {os.getpid(), *(p.pid for p in self._members)}
            return not all(_is_our_helper(psutil.Process(pid)) for pid in strangers)
        return True
