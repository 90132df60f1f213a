"""Learns of new files at once. Only a shortcut: network file systems say nothing, so everything is also polled."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable

from watchdog.events import DirCreatedEvent, FileCreatedEvent, FileMovedEvent, FileSystemEvent, FileSystemEventHandler
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver, ObservedWatch

MAX_WATCHES = 4
MAX_EVENTS, EVENT_WINDOW = 200, 20.0
"""A folder with more events than this in so many seconds is left to polling for `REST_SECONDS`."""
REST_SECONDS = 300.0
# Reads and writes are left out of the kernel's mask, so that a job that works through a data set costs us nothing.
_WANTED: list[type[FileSystemEvent]] = [FileCreatedEvent, DirCreatedEvent, FileMovedEvent]


class _WatchedFolder(FileSystemEventHandler):
    def __init__(self, on_arrival: Callable[[str], bool]) -> None:
        self._on_arrival = on_arrival
        self._window_ends, self._events = 0.0, 0
        self.resting_until = 0.0
        self.watch: ObservedWatch | None = None

    def dispatch(self, event: FileSystemEvent) -> None:
        now = time.monotonic()
        if now < self.resting_until or self._on_arrival(os.fsdecode(event.dest_path or event.src_path)):
            return
        if now > self._window_ends:
            self._window_ends, self._events = now + EVENT_WINDOW, 0
        self._events += 1
        if self._events > MAX_EVENTS:
            self.resting_until = now + REST_SECONDS


class FolderEvents:
    def __init__(self, on_arrival: Callable[[str], bool]) -> None:
        """`on_arrival` is called in another thread with each new path, and says whether it was awaited."""
        self._on_arrival = on_arrival
        self._observer: BaseObserver | None = None
        self._folders: dict[str, _WatchedFolder] = {}

    def watch(self, folders: Iterable[str]) -> None:
        """Watches the first few of these that exist, without their subfolders, and no others."""
        wanted = [folder for folder in dict.fromkeys(folders) if folder in self._folders or os.path.isdir(folder)]
        wanted, now = wanted[:MAX_WATCHES], time.monotonic()
        for path in self._folders.keys() - set(wanted):
            self._stop(self._folders.pop(path))
        for path in wanted:
            folder = self._folders.setdefault(path, _WatchedFolder(self._on_arrival))
            if now < folder.resting_until:
                self._stop(folder)
            elif not folder.watch:
                self._start(path, folder)

    def close(self) -> None:
        if self._observer:
            self._observer.stop()
        self._observer, self._folders = None, {}

    def _start(self, path: str, folder: _WatchedFolder) -> None:
        try:
            if not self._observer:
                observer = Observer()
                observer.start()
                self._observer = observer
            folder.watch = self._observer.schedule(folder, path, event_filter=_WANTED)
        except (OSError, RuntimeError):  # no watches or threads are left
            folder.resting_until = time.monotonic() + REST_SECONDS

    def _stop(self, folder: _WatchedFolder) -> None:
        if self._observer and folder.watch:
            with contextlib.suppress(KeyError, OSError):
                self._observer.unschedule(folder.watch)
        folder.watch = None
