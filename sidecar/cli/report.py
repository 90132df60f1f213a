"""`sidecar report`."""

import time
from typing import Annotated

import typer

from sidecar.cli.options import with_settings
from sidecar.cli.showing import HtmlOption, JsonOption, show
from sidecar.record.archive import find_run, read_series
from sidecar.settings import Settings
from sidecar.text import from_system

RunArgument = Annotated[
    str | None, typer.Argument(metavar="RUN", help="A run's name, its id or the id's end. Default: the latest run.")
]


@with_settings("state_dir")
def report(settings: Settings, run: RunArgument = None, as_json: JsonOption = False, html: HtmlOption = None) -> None:
    """Show a recorded run."""
    folder, recorded = find_run(settings.state_folder, run and from_system(run), time.time())
    show(recorded, read_series(folder).history, as_json=as_json, html=html)
