"""`sidecar report`, and how it and `scan` show a run."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from sidecar.cli.options import with_settings
from sidecar.model import History, Report, UserError
from sidecar.record.jobs import find_run, history_of
from sidecar.render.style import Style
from sidecar.render.verdict import report_json, verdict
from sidecar.settings import Settings
from sidecar.system.files import write_whole
from sidecar.text import from_system

JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON instead of the verdict.")]
HtmlOption = Annotated[
    str | None, typer.Option("--html", metavar="FILE", help="Also write the run as one self-contained page.")
]
RunArgument = Annotated[
    str | None, typer.Argument(metavar="RUN", help="A name, a job id, a run's id or its end. Default: the latest run.")
]


@with_settings("state_dir")
def report(settings: Settings, run: RunArgument = None, as_json: JsonOption = False, html: HtmlOption = None) -> None:
    """Show a recorded run."""
    found = find_run(settings.state_folder, run and from_system(run), time.time())
    history = history_of(found, settings.state_folder, time.time()) if html else History()
    show(found.report, history, as_json=as_json, html=html)


def show(report: Report, history: History, *, as_json: bool, html: str | None) -> None:
    if html:  # first, because a reader of the output may leave early
        from sidecar.render.page import page

        try:
            write_whole(Path(html), page(report, history).encode())
        except OSError as error:
            raise UserError(f"Cannot write {html}: {error.strerror}.") from None
    if as_json:
        sys.stdout.buffer.write(report_json(report))
    else:
        sys.stdout.write(verdict(report, Style.of(sys.stdout)))
