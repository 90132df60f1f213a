"""`sidecar runs`."""

import os
import shutil
import sys
import time
from enum import StrEnum, auto
from typing import Annotated

import msgspec
import typer

from sidecar.cli.options import with_settings
from sidecar.model import Report, UserError
from sidecar.record.archive import read_report, run_folders
from sidecar.record.jobs import RecordedRun, one_for_each_job
from sidecar.record.names import distinct_names
from sidecar.render import words
from sidecar.render.table import Narrowing, table
from sidecar.settings import Settings

_HEADINGS = ("ID", "NAME", "STATE", "STATUS", "CAUSE", "STEP", "LOSS", "TIME", "JOB", "FOLDER")
_SHORT_ID_CHARS = 8
"""`report` takes the end of an id too."""
_NARROWINGS = (
    Narrowing("FOLDER", 20),
    Narrowing("NAME", 32),
    Narrowing("FOLDER", 0),
    Narrowing("JOB", 16),
    Narrowing("NAME", 16),
    *(Narrowing(heading, 0) for heading in ("JOB", "TIME", "LOSS", "STEP", "STATE")),
)


class StatusFilter(StrEnum):
    HEALTHY = auto()
    DEGRADED = auto()
    FAILED = auto()
    UNKNOWN = auto()
    RUNNING = auto()


@with_settings("state_dir")
def runs(
    settings: Settings,
    as_json: Annotated[bool, typer.Option("--json", help="Print their reports as JSON.")] = False,
    nodes: Annotated[bool, typer.Option("--nodes", help="List each node of a job, not the job as one.")] = False,
    status: Annotated[list[StatusFilter] | None, typer.Option(help="List only those. May be repeated.")] = None,
) -> None:
    """List the recorded runs, newest first."""
    recorded = []
    for folder in run_folders(settings.state_folder):
        try:
            if report := read_report(folder, time.time()):
                recorded.append(RecordedRun(folder, report))
        except UserError as error:
            print(f"sidecar: {error}", file=sys.stderr)
    listed = recorded if nodes else one_for_each_job(recorded)
    named = [
        (report, name)
        for (_, report), name in zip(listed, distinct_names(listed), strict=True)
        if not status
        or _health(report, as_job=not nodes) in status
        or (report.state == "running" and "running" in status)
    ]
    reports = [report for report, _ in named]
    if as_json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(reports)) + b"\n")
    elif not reports:
        which = f"{' or '.join(status)} " if status else ""
        print(f"No {which}run is recorded in {settings.state_folder}.")
    else:
        rows = [_HEADINGS, *(_row(report, name, as_job=not nodes) for report, name in named)]
        print(*_lines(rows, shutil.get_terminal_size().columns if sys.stdout.isatty() else None), sep="\n")


def _lines(rows: list[tuple[str, ...]], room: int | None) -> list[str]:
    """Files and pipes get every cell whole."""
    whole = table(rows, None, ())
    if table(rows, room, ()) == whole:
        return whole
    return table([(run_id[-_SHORT_ID_CHARS:], *rest) for run_id, *rest in rows], room, _NARROWINGS)


def _row(report: Report, name: str, *, as_job: bool) -> tuple[str, ...]:
    job = report.job if as_job else None
    cause = job.root_cause if job else report.root_cause
    step, loss = report.progress.step, report.progress.loss
    cells = (
        report.run_id,
        name,
        report.state,
        _health(report, as_job=as_job),
        cause.kind if cause else None,
        None if step is None else str(step),
        None if loss is None else words.number(loss),
        words.run_time(report),
        _job(report, as_job=as_job),
        _from_home(report.working_dir or ""),
    )
    return tuple(words.printable(cell or "-") for cell in cells)


def _health(report: Report, *, as_job: bool) -> str:
    return words.job_health(report) if as_job else words.health(report)


def _from_home(folder: str) -> str:
    home = os.path.expanduser("~")
    return "~" + folder.removeprefix(home) if f"{folder}/".startswith(f"{home}/") else folder


def _job(report: Report, *, as_job: bool) -> str:
    """The job's id, unless the row shows that already, and its size."""
    job_id = report.labels.get("job_id")
    parts = [job_id] if job_id and job_id not in (report.run, report.run_id) else []
    if report.job:
        parts.append(f"on {report.job.node_count} nodes" if as_job else f"on {report.host}")
    return " ".join(parts)
