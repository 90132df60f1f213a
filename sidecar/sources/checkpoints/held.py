"""Keeps the newest checkpoints' files open for `--keep-checkpoint`.

The first bad sign often comes in the same second as the save that rotates the last good checkpoint away. A file that
is open can still be copied after it has been removed.
"""

import contextlib
import os
import re
import threading
import time
from collections.abc import Collection

import psutil
from cachetools import FIFOCache
from msgspec.structs import replace

from sidecar.sources.checkpoints.layout import StoredCheckpoint

NEWEST_HELD = 3
HELD_AFTER_REMOVAL_SECONDS = 10.0
MAX_DESCRIPTORS = 400
ROOM_FACTOR = 3
"""A removed file takes up its space while it is open, so there must be room for this many more."""
_KEEPS_OPEN_FILES_IN_PLACE = re.compile(r"nfs\d*|fuse.*|cifs|smb\w*|afs|virtiofs")
"""On these, a folder cannot be removed while a file in it is open."""


class HeldFiles:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[str, StoredCheckpoint] = {}
        self._removed_at: dict[str, float] = {}
        self._safe_devices: FIFOCache[int, bool] = FIFOCache(16)

    def __contains__(self, path: str) -> bool:
        return path in self._held

    def has_all_of(self, checkpoint: StoredCheckpoint) -> bool:
        held = self._held.get(checkpoint.path)
        return held is not None and set(checkpoint.files) <= set(held.files)

    def hold(self, checkpoint: StoredCheckpoint) -> None:
        self.release(checkpoint.path)
        in_use = sum(len(other.files) for other in self._held.values())
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            if in_use + len(checkpoint.files) > MAX_DESCRIPTORS or not self._is_safe(checkpoint.folder):
                return
            descriptors = []
            for file in checkpoint.files:
                descriptors.append(checkpoint.open(file))
                opened.callback(os.close, descriptors[-1])
            held = replace(checkpoint, descriptors=tuple(descriptors))
            if _has_room(held):
                opened.pop_all()
                with self._lock:
                    self._held[checkpoint.path] = held

    def lend(self, path: str) -> StoredCheckpoint | None:
        """For any thread. The caller closes the descriptors."""
        with self._lock:
            held = self._held.get(path)
            return held and replace(held, descriptors=tuple(map(os.dup, held.descriptors)))

    def release_unneeded(self, existing: Collection[str], *, hold_all: bool) -> list[str]:
        """Returns the removed checkpoints that are now gone for good."""
        now, released = time.monotonic(), []
        newest = sorted((p for p in self._held if p in existing), key=lambda p: -self._held[p].saved_at)[:NEWEST_HELD]
        for path, held in list(self._held.items()):
            if path in existing:
                if path not in newest and not hold_all:
                    self.release(path)
            elif not _has_room(held) or (
                now - self._removed_at.setdefault(path, now) > HELD_AFTER_REMOVAL_SECONDS and not hold_all
            ):
                self.release(path)
                released.append(path)
        return released

    def release(self, path: str) -> None:
        with self._lock:
            held = self._held.pop(path, None)
        self._removed_at.pop(path, None)
        for descriptor in held.descriptors if held else ():
            os.close(descriptor)

    def _is_safe(self, folder: str) -> bool:
        if (device := os.stat(folder).st_dev) not in self._safe_devices:
            above = [
                m for m in psutil.disk_partitions(all=True) if f"{folder}/".startswith(os.path.join(m.mountpoint, ""))
            ]
            mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
            self._safe_devices[device] = mount is not None and not _KEEPS_OPEN_FILES_IN_PLACE.fullmatch(mount.fstype)
        return self._safe_devices[device]


def _has_room(held: StoredCheckpoint) -> bool:
    disk = os.fstatvfs(held.descriptors[0])
    return disk.f_bavail * disk.f_frsize >= ROOM_FACTOR * held.size
