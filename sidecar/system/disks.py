"""The file systems that the job writes to, shared memory among them, and how full they are."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sidecar.observations.hardware import Capacity, Resource
from sidecar.system import proc

SHARED_MEMORY = "/dev/shm"
MAX_FILESYSTEMS = 16
MAX_DESCRIPTORS = 256
"""Looked at in one process, in one survey."""


class Place(NamedTuple):
    resource: Resource
    folder: str
    """As the job knows it."""
    prefix: str = ""
    """How we reach the folder, when the job has mounts of its own."""


def measure(place: Place) -> Capacity | None:
    try:
        usage = os.statvfs(place.prefix + place.folder)
    except OSError:
        return None
    # Blocks that are kept for root count as neither used nor free, as in df.
    used, free = (usage.f_blocks - usage.f_bfree) * usage.f_frsize, usage.f_bavail * usage.f_frsize
    if used + free <= 0 or usage.f_flag & os.ST_RDONLY:
        return None
    return Capacity(
        resource=place.resource,
        place=place.folder,
        used_bytes=used,
        limit_bytes=used + free,
        free_inodes=usage.f_favail if usage.f_files else None,
    )


def _view_of(pid: int) -> str:
    """The prefix through which we reach the process's paths, if it has mounts of its own."""
    return proc.path_of(pid, "root") if proc.link(pid, "ns/mnt") not in ("", proc.link("self", "ns/mnt")) else ""


def _folders_written_by(pid: int) -> Iterator[str]:
    for path, _ in proc.written_files(pid, MAX_DESCRIPTORS):
        if path.startswith("/") and not path.startswith(("/memfd:", "/proc/")):
            yield os.path.dirname(path)


class Disks:
    """One place for each file system. Any of these calls can block on a network file system."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = [os.path.abspath(folder) for folder in folders]
        self._places: dict[int, Place] = {}
        self.shared_memory = Place("shm", SHARED_MEMORY)
        self.touching = ""
        """The folder of the latest call."""

    def survey(self, pids: Sequence[int]) -> None:
        """Looks for more places. The first process stands for the job; those found earlier are kept."""
        prefix = _view_of(pids[0]) if pids else ""
        found: dict[int, Place] = {}
        self.shared_memory = Place("shm", SHARED_MEMORY, prefix)
        self._add(found, self.shared_memory)
        folders = [(folder, "") for folder in self._folders]
        if pids and (working_folder := proc.folder_of(pids[0])):
            folders.append((working_folder, prefix))
        for folder, view in folders:
            self.touching = folder
            # An output folder may not exist yet. One that we may not write to holds the job's input.
            while folder != os.path.dirname(folder) and not os.path.isdir(view + folder):
                folder = os.path.dirname(folder)
            if os.access(view + folder, os.W_OK):
                self._add(found, Place("disk", folder, view))
        for pid in pids:
            for folder in set(_folders_written_by(pid)):
                self._add(found, Place("disk", folder, _view_of(pid)))
        # A file system keeps its first name. Only the job's own shared memory counts, once the job is known.
        kept = {device: place for device, place in self._places.items() if place.resource == "disk"}
        self._places = dict(itertools.islice((found | kept).items(), MAX_FILESYSTEMS))

    def _add(self, found: dict[int, Place], place: Place) -> None:
        self.touching = place.folder
        with contextlib.suppress(OSError):
            found.setdefault(os.stat(place.prefix + place.folder).st_dev, place)

    def capacities(self) -> list[Capacity]:
        capacities = []
        for device, place in list(self._places.items()):
            self.touching = place.folder
            if capacity := measure(place):
                capacities.append(capacity)
            else:
                del self._places[device]
        return capacities
