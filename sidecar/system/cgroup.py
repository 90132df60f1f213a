"""The memory that a process may use, under cgroup v1 or v2 and on the host, and the kernel's count of OOM kills."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sidecar.observations.hardware import HOST, Capacity
from sidecar.system.proc import ROOT, number_after, read_file

MAX_LISTED_PROCESSES = 4096


class CgroupFiles(NamedTuple):
    """The names of one cgroup version's files and counters."""

    version: int
    limit: str
    usage: str
    swap_limit: str
    swap_usage: str
    events: str
    reclaimable: tuple[str, ...]


V1 = CgroupFiles(
    1,
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "memory.memsw.limit_in_bytes",
    "memory.memsw.usage_in_bytes",
    "memory.oom_control",
    ("total_active_file", "total_inactive_file"),
)
V2 = CgroupFiles(
    2,
    "memory.max",
    "memory.current",
    "memory.swap.max",
    "memory.swap.current",
    "memory.events",
    ("active_file", "inactive_file", "slab_reclaimable"),
)


def _number(folder: Path, name: str) -> int | None:
    text = read_file(folder / name).strip()
    return int(text) if text.isdecimal() else None


def host_memory(proc: Path = ROOT) -> Capacity | None:
    text = read_file(proc / "meminfo")
    total, available, swap = (number_after(text, name) for name in ("MemTotal:", "MemAvailable:", "SwapFree:"))
    if not total or available is None:
        return None
    used, limit = (total - available) * 1024, total * 1024
    return Capacity(
        resource="memory", place=HOST, used_bytes=used, limit_bytes=limit, swap_free_bytes=(swap or 0) << 10
    )


def host_oom_kills(proc: Path = ROOT) -> int | None:
    return number_after(read_file(proc / "vmstat"), "oom_kill")


class Cgroup(NamedTuple):
    layout: CgroupFiles
    name: str
    levels: tuple[Path, ...]
    """The cgroup's folder, then those of its ancestors as far as we can see them."""

    def oom_kills(self) -> int | None:
        return number_after(read_file(self.levels[0] / self.layout.events), "oom_kill")

    def pids(self) -> list[int]:
        return list(map(int, read_file(self.levels[0] / "cgroup.procs").split()[:MAX_LISTED_PROCESSES]))

    def capacities(self, host: Capacity) -> Iterator[Capacity]:
        """One for each level with a limit: Slurm and Kubernetes set theirs above the process's own cgroup."""
        layout = self.layout
        for height, folder in enumerate(self.levels):
            limit = _number(folder, layout.limit)
            if layout is V1 and folder is self.levels[-1] and self.name.count("/") > height:
                # A container's view ends below its Pod, but v1 tells the tightest limit above.
                limit = number_after(read_file(folder / "memory.stat"), "hierarchical_memory_limit") or limit
            if not limit or limit >= host.limit_bytes or (usage := _number(folder, layout.usage)) is None:
                continue
            stat = read_file(folder / "memory.stat")
            reclaimable = sum(number_after(stat, name) or 0 for name in layout.reclaimable)
            if layout is V1:
                # v1 does not say how much of this is reclaimable, and a job that opens millions of files fills it.
                reclaimable += _number(folder, "memory.kmem.usage_in_bytes") or 0
            yield Capacity(
                resource="memory",
                place=f"cgroup {self.name.rsplit('/', height)[0] or '/'}",
                used_bytes=max(0, usage - reclaimable),
                limit_bytes=limit,
                swap_free_bytes=self._swap_free(folder, limit - usage, host.swap_free_bytes),
            )

    def _swap_free(self, folder: Path, memory_free: int, on_host: int) -> int:
        if not on_host:
            return 0
        limit, usage = _number(folder, self.layout.swap_limit), _number(folder, self.layout.swap_usage)
        if limit is None or usage is None:
            return on_host
        # v1 limits memory and swap together.
        return max(0, min(on_host, limit - usage - (memory_free if self.layout is V1 else 0)))


def tightest_memory(cgroup: Cgroup | None, proc: Path = ROOT) -> Capacity | None:
    """The limit that the process would reach first."""
    if (host := host_memory(proc)) is None:
        return None
    return min([*(cgroup.capacities(host) if cgroup else ()), host], key=lambda capacity: capacity.free_bytes)


def membership(pid: int, proc: Path = ROOT) -> tuple[CgroupFiles, str] | None:
    """The version and name of the process's memory cgroup. A machine with both keeps memory under v1."""
    entries = [line.split(":", 2) for line in read_file(f"{proc}/{pid}/cgroup").splitlines() if line.count(":") >= 2]
    in_v1 = [(V1, name) for _, controllers, name in entries if "memory" in controllers.split(",")]
    return next(iter(in_v1 + [(V2, name) for _, controllers, name in entries if not controllers]), None)


def find_cgroup(pid: int, proc: Path = ROOT) -> Cgroup | None:
    """Through our own mounts, or else the process's: another container's cgroup is only mounted there."""
    if (member := membership(pid, proc)) is None:
        return None
    layout, name = member
    for viewer, prefix in (("self", ""), (str(pid), f"{proc}/{pid}/root")):
        for root, mount in _mounts(read_file(proc / viewer / "mountinfo"), layout):
            if not PurePosixPath(name).is_relative_to(root):
                continue
            below = PurePosixPath(name).relative_to(root).parts
            levels = [Path(prefix + mount, *below[:depth]) for depth in range(len(below), -1, -1)]
            if ".." in below or not os.path.exists(levels[0]):
                continue
            # Under v2 a cgroup without the memory controller is accounted to the nearest ancestor that has it.
            for height, folder in enumerate(levels):
                if os.path.exists(folder / layout.usage):
                    return Cgroup(layout, name.rsplit("/", height)[0] or "/", tuple(levels[height:]))
    return None


def _mounts(mountinfo: str, layout: CgroupFiles) -> Iterator[tuple[str, str]]:
    for line in mountinfo.splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if kind == "cgroup2" if layout is V2 else kind == "cgroup" and "memory" in options:
            root, point = (re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), w) for w in mount.split(" ")[3:5])
            yield root, point
