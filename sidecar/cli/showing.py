"""How `scan` and `report` show a run."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sidecar.model import History, Report, UserError
from sidecar.render.style import Style
from sidecar.render.verdict import report_json, verdict
from sidecar.system.files import write_whole

JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON instead of the verdict.")]
HtmlOption = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write the run as one self-contained page.")
]


def show(report: Report, history: History, *, as_json: bool, html: Path | None) -> None:
    if html:  # first, because a reader of the output may leave early
        from sidecar.render.page import page

        try:
            write_whole(html, page(report, history).encode())
        except OSError as error:
            raise UserError(f"Cannot write {html}: {error.strerror}.") from None
    if as_json:
        sys.stdout.buffer.write(report_json(report))
    else:
        sys.stdout.write(verdict(report, Style.of(sys.stdout)))
