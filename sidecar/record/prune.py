"""Removes the oldest records. The state folder may be the user's own, so nothing is removed on its name alone."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from sidecar.record.archive import (
    EVENTS,
    FORMAT,
    MAX_FIRST_EVENT_BYTES,
    OUR_FILE,
    REPORT,
    decoded,
    folders_in,
    is_live,
)

MAX_RUNS = 500
"""The nodes of one job count as one."""
MAX_TOTAL_BYTES = 500 << 20
MAX_REPORT_BYTES = 16 << 20

log = logging.getLogger(__name__)


class _JobHead(Struct):
    launch: str


class _ReportHead(Struct):
    schema: int
    run_id: str
    job: _JobHead | None = None


class _EventHead(Struct):
    format: int
    report: _ReportHead | None = None


def prune(runs: Path, now: float) -> None:
    """Removes our files from the oldest records beyond the caps, but never from a live one.

    Only records count towards the caps, and only our files in them. A folder that holds anything else stays.
    """
    total_bytes = 0
    places: dict[str, int] = {}
    for folder in folders_in(runs):
        # Another monitor may be pruning too.
        with contextlib.suppress(OSError), _opened(folder) as descriptor:
            sizes = _our_files(descriptor)
            report = _read_report(descriptor, sizes)
            if _recorded_id(descriptor, sizes, report) != folder.name:
                continue
            place = places.setdefault(report.job.launch if report and report.job else folder.name, len(places))
            total_bytes += sum(sizes.values())
            if (place >= MAX_RUNS or total_bytes > MAX_TOTAL_BYTES) and not is_live(folder, now):
                log.debug("Removing the record of run %s", folder.name)
                # The files that identify the record go last, so that a pruning that is cut short can be finished.
                for name in sorted(sizes, key=lambda name: name in (EVENTS, REPORT)):
                    os.unlink(name, dir_fd=descriptor)
                folder.rmdir()


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    """Refuses a link. All further work goes through the descriptor, so a link put there later is not followed."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _our_files(folder: int) -> dict[str, int]:
    """The sizes of the regular files that have our names."""
    with os.scandir(folder) as entries:
        ours = (entry for entry in entries if OUR_FILE.fullmatch(entry.name) and entry.is_file(follow_symlinks=False))
        return {entry.name: entry.stat(follow_symlinks=False).st_size for entry in ours}


def _read_report(folder: int, files: dict[str, int]) -> _ReportHead | None:
    if REPORT not in files:
        return None
    with _open_in(folder, REPORT) as file:
        return decoded(file.read(MAX_REPORT_BYTES), _ReportHead)


def _recorded_id(folder: int, files: dict[str, int], report: _ReportHead | None) -> str | None:
    """The run id in the first event, or failing that in the report. None for a format whose files we do not know."""
    if EVENTS in files:
        with _open_in(folder, EVENTS) as file:
            event = decoded(file.readline(MAX_FIRST_EVENT_BYTES), _EventHead)
        if event and event.format > FORMAT:
            return None
        if event and event.report:
            return event.report.run_id
    return report.run_id if report else None


def _open_in(folder: int, name: str) -> BinaryIO:
    return open(name, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, dir_fd=folder))
