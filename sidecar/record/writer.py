"""Writes the files of a run's record, readable by the user alone."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from sidecar.record.archive import EVENTS, LOG, OLDER_LOG, Event
from sidecar.system.files import write_whole

MAX_EVENTS_BYTES = 4 << 20
MAX_LOG_BYTES = 1 << 20
_PRIVATE_FILE, _PRIVATE_FOLDER = 0o600, 0o700


def replace_file(path: Path, data: bytes) -> None:
    _make_folder(path.parent)
    write_whole(path, data, _PRIVATE_FILE)


def append_events(folder: Path, events: deque[Event]) -> None:
    """Takes each event off `events` once it is written. A full file takes only the run's end."""
    if not events:
        return
    with _open_to_append(folder / EVENTS) as file:
        while events:
            if file.tell() < MAX_EVENTS_BYTES or events[0].event == "finished":
                file.write(msgspec.json.encode(events[0]) + b"\n")
                file.flush()
            events.popleft()


def append_log(folder: Path, entries: deque[str]) -> None:
    """Takes each entry off `entries` once it is written. A full log replaces the older one, and a new one begins."""
    while entries:
        with _open_to_append(folder / LOG) as file:
            while entries and file.tell() < MAX_LOG_BYTES:
                file.write(entries[0].encode())
                file.flush()
                entries.popleft()
        if entries and (folder / LOG).stat().st_size >= MAX_LOG_BYTES:
            os.replace(folder / LOG, folder / OLDER_LOG)


def _make_folder(folder: Path) -> None:
    """Makes the state folder, `runs` and the run's own. Done at each write, since the user may remove them."""
    if not folder.is_dir():
        for level in (folder.parent.parent, folder.parent, folder):
            level.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)


@contextlib.contextmanager
def _open_to_append(path: Path) -> Iterator[BinaryIO]:
    _make_folder(path.parent)
    with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, _PRIVATE_FILE)) as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a kill or a full disk cut the last line short
                file.write(b"\n")
        yield file
