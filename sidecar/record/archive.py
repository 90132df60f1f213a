"""The format of recorded runs, and finding, reading and pruning them."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sidecar.model import History, Incident, Progress, Report, UserError

FORMAT = 1
EVENTS, REPORT, SERIES = "events.jsonl", "report.json", "series.json"
MAX_RUNS = 500
MAX_TOTAL_BYTES = 500 << 20
SILENT_SECONDS = 120.0
"""A live monitor rewrites its report far more often than this."""
_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4,}")

Content = TypeVar("Content")


class Event(Struct, frozen=True, omit_defaults=True):
    format: int
    event: str
    at: float
    incident: Incident | None = None
    report: Report | None = None


class Series(Struct, frozen=True):
    format: int = FORMAT
    steps_total: int | None = None
    progress: Progress = Progress()
    """The progress that `steps_total` belongs to. The report's may be newer."""
    history: History = History()

    def steps_at(self, progress: Progress) -> int | None:
        """`steps_total`, brought forward to a later progress."""
        since = max(0, (progress.step or 0) - (self.progress.step or 0))
        return (self.steps_total or 0) + since or self.steps_total


class _Versioned(Struct):
    format: int


def run_folder(state: Path, run_id: str) -> Path:
    return state / "runs" / run_id


def run_folders(state: Path) -> list[Path]:
    """Newest first."""
    try:
        return _folders_in(state / "runs")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UserError(f"Cannot read the runs in {state}: {error.strerror}.") from None


def find_run(state: Path, wanted: str | None, now: float) -> tuple[Path, Report]:
    """The latest run with that id, name, or beginning or end of an id."""
    folders = run_folders(state)
    for folder in sorted(folders, key=lambda folder: folder.name != wanted):
        report = read_report(folder, now)
        if report and (not wanted or wanted == report.run or _abbreviates(wanted, folder.name)):
            return folder, report
    if wanted and folders:
        raise UserError(f"No run in {state} has the id or name {wanted!r}. `sidecar runs` lists them.")
    raise UserError(f"No run is recorded in {state}. `sidecar watch` and `sidecar attach` record theirs.")


def read_report(folder: Path, now: float) -> Report | None:
    """The run as last recorded, rebuilt from its events if the report is damaged. None if nothing is left."""
    _refuse_newer_format(folder)
    report = _decoded(_bytes_of(folder / REPORT), Report) or _from_events(folder)
    if report and report.state == "running" and not _is_live(folder, now):
        return replace(report, state="unknown")
    return report


def read_series(folder: Path) -> Series:
    return _decoded(_bytes_of(folder / SERIES), Series) or Series()


def prune(runs: Path, now: float) -> None:
    """Removes the oldest runs beyond the caps, but never a live one."""
    total = 0
    for count, folder in enumerate(_folders_in(runs), 1):
        with contextlib.suppress(OSError):  # another monitor may be pruning too
            total += sum(file.stat().st_size for file in folder.iterdir())
            if (count > MAX_RUNS or total > MAX_TOTAL_BYTES) and not _is_live(folder, now):
                shutil.rmtree(folder)


def _folders_in(runs: Path) -> list[Path]:
    """Ids tell the start only to the second; within one, the folder that was written last is the newer."""
    folders = [folder for folder in runs.iterdir() if _RUN_ID.fullmatch(folder.name)]
    return sorted(folders, key=lambda folder: (folder.name.rpartition("-")[0], _written_at(folder)), reverse=True)


def _abbreviates(part: str, run_id: str) -> bool:
    return run_id.startswith(part) or run_id.endswith(f"-{part}")


def _written_at(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except OSError:
        return 0.0


def _is_live(folder: Path, now: float) -> bool:
    return now - _written_at(folder) < SILENT_SECONDS


def _refuse_newer_format(folder: Path) -> None:
    with contextlib.suppress(OSError), (folder / EVENTS).open("rb") as events:
        if (first := _decoded(events.readline(), _Versioned)) and first.format > FORMAT:
            raise UserError(f"Run {folder.name} is recorded in format {first.format}. Upgrade sidecar to read it.")


def _from_events(folder: Path) -> Report | None:
    report = None
    for line in _bytes_of(folder / EVENTS).splitlines():
        event = _decoded(line, Event)
        if event and event.report:
            report = event.report
        elif event and event.incident and report:
            incidents = tuple(({i.id: i for i in report.incidents} | {event.incident.id: event.incident}).values())
            cause = min((i for i in incidents if i.failing), key=lambda i: i.caused_by is not None, default=None)
            report = replace(report, incidents=incidents, root_cause=cause, status="failed" if cause else "degraded")
    return report


def _bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _decoded(data: bytes, kind: type[Content]) -> Content | None:
    try:
        return msgspec.json.decode(data, type=kind)
    except ValueError:
        return None
