"""The format of recorded runs, and finding and reading them."""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sidecar.incidents.causes import diagnose
from sidecar.model import History, Incident, Progress, Report, UserError

FORMAT = 1
EVENTS, REPORT, SERIES = "events.jsonl", "report.json", "series.json"
LOG, OLDER_LOG = "sidecar.log", "sidecar.log.1"
MAX_FIRST_EVENT_BYTES = 1 << 20
SILENT_SECONDS = 120.0
"""A live monitor rewrites its report far more often than this."""
_OUTBOX = r"outbox-[a-z]+-\d+\.json"
_FILE = "|".join([*map(re.escape, (EVENTS, REPORT, SERIES, LOG, OLDER_LOG)), _OUTBOX])
OUR_FILE = re.compile(rf"{_FILE}|\.(?:{_FILE})\.[0-9a-f]+\.tmp")
"""The names of all that we write in a run's folder, with the drafts that a kill can leave."""
RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4,}")
_RECORD_FOLDER = re.compile(r"/runs/\d{8}-\d{6}-[0-9a-f]{12}$")

Content = TypeVar("Content")


class Event(Struct, frozen=True, omit_defaults=True):
    """One line of events.jsonl."""

    format: int
    event: str
    at: float
    incident: Incident | None = None
    report: Report | None = None
    command: str = ""
    """With `started`: the job's command line, masked. It is not in the report, which leaves the machine."""


class StoredSeries(Struct, frozen=True):
    """The content of series.json."""

    format: int = FORMAT
    steps_total: int | None = None
    progress: Progress = Progress()
    """The progress that `steps_total` belongs to. The report's may be newer."""
    history: History = History()

    def steps_at(self, progress: Progress) -> int | None:
        """`steps_total`, brought forward to a later progress."""
        steps_since = (progress.step or 0) - (self.progress.step or 0)
        return (self.steps_total or 0) + steps_since if steps_since > 0 else self.steps_total


class _Versioned(Struct):
    format: int


def new_run_id() -> str:
    """With 48 random bits, a thousand nodes that start in one second collide twice in a billion times."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(6).hex()}"


def is_named_like_a_record(folder: str) -> bool:
    """Stricter than `RUN_ID`, which a user's own `runs/DATE-TIME-PID` matches too."""
    return _RECORD_FOLDER.search(folder) is not None


def outbox_name(option: str, number: int) -> str:
    """The file for a destination's waiting messages. The URL is not used: it may hold a secret."""
    return f"outbox-{option}-{number}.json"


def run_folder(state: Path, run_id: str) -> Path:
    return state / "runs" / run_id


def run_folders(state: Path) -> list[Path]:
    """Newest first."""
    try:
        return folders_in(state / "runs")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UserError(f"Cannot read the runs in {state}: {error.strerror}.") from None


def read_report(folder: Path, now: float) -> Report | None:
    """The run as last recorded, rebuilt from its events if the report is damaged. None if nothing is left."""
    _refuse_newer_format(folder)
    report = read_json(folder / REPORT, Report) or _from_events(folder)
    if report and report.state == "running" and not is_live(folder, now):
        return replace(report, state="unknown")
    return report


def read_command(folder: Path) -> str:
    first = decoded(_first_event(folder), Event)
    return first.command if first else ""


def read_series(folder: Path) -> StoredSeries:
    return read_json(folder / SERIES, StoredSeries) or StoredSeries()


def read_json(path: Path, kind: type[Content]) -> Content | None:
    """None if the file is missing or damaged."""
    return decoded(_bytes_of(path), kind)


def folders_in(runs: Path) -> list[Path]:
    """Ids tell the start only to the second; within one, the folder that was written last is the newer."""
    folders = [folder for folder in runs.iterdir() if RUN_ID.fullmatch(folder.name)]
    return sorted(folders, key=lambda folder: (folder.name.rpartition("-")[0], _written_at(folder)), reverse=True)


def _written_at(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except OSError:
        return 0.0


def is_live(folder: Path, now: float) -> bool:
    """Replacing the report renews the folder's time."""
    return now - _written_at(folder) < SILENT_SECONDS


def _refuse_newer_format(folder: Path) -> None:
    if (first := decoded(_first_event(folder), _Versioned)) and first.format > FORMAT:
        raise UserError(f"Run {folder.name} is recorded in format {first.format}. Upgrade sidecar to read it.")


def _first_event(folder: Path) -> bytes:
    with contextlib.suppress(OSError), (folder / EVENTS).open("rb") as events:
        return events.readline(MAX_FIRST_EVENT_BYTES)
    return b""


def _from_events(folder: Path) -> Report | None:
    """The last report among the events, brought up to date with the incidents after it."""
    report = None
    for line in _bytes_of(folder / EVENTS).splitlines():
        event = decoded(line, Event)
        if event and event.report:
            report = event.report
        elif event and event.incident and report:
            incidents = tuple(({i.id: i for i in report.incidents} | {event.incident.id: event.incident}).values())
            cause, incidents = diagnose(incidents)
            report = replace(report, incidents=incidents, root_cause=cause, status="failed" if cause else "degraded")
    return report


def _bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def decoded(data: bytes, kind: type[Content]) -> Content | None:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError):
        return None
