"""`sidecar runs`."""

import sys
import time
from typing import Annotated

import msgspec
import typer

from sidecar.cli.options import with_settings
from sidecar.model import Report, UserError
from sidecar.record.archive import read_report, run_folders
from sidecar.render import words
from sidecar.settings import Settings

_HEADINGS = ("ID", "NAME", "STATE", "STATUS", "CAUSE", "STEP", "LOSS", "TIME")


@with_settings("state_dir")
def runs(
    settings: Settings, as_json: Annotated[bool, typer.Option("--json", help="Print their reports as JSON.")] = False
) -> None:
    """List the recorded runs, newest first."""
    reports = []
    for folder in run_folders(settings.state_folder):
        try:
            if report := read_report(folder, time.time()):
                reports.append(report)
        except UserError as error:
            print(f"sidecar: {error}", file=sys.stderr)
    if as_json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(reports)) + b"\n")
    elif not reports:
        print(f"No run is recorded in {settings.state_folder}.")
    else:
        rows = [_HEADINGS, *map(_row, reports)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(report: Report) -> tuple[str, ...]:
    step, loss = report.progress.step, report.progress.loss
    cells = (
        report.run_id,
        report.run,
        report.state,
        words.health(report),
        report.root_cause.kind if report.root_cause else None,
        None if step is None else str(step),
        None if loss is None else words.number(loss),
        words.run_time(report),
    )
    return tuple(words.printable(cell or "-") for cell in cells)
