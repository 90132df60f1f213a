"""`sidecar scan`."""

import gc
import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from sidecar.cli.checkpoints import progress_bar
from sidecar.cli.options import with_settings
from sidecar.cli.report import HtmlOption, JsonOption, show
from sidecar.engine import Engine
from sidecar.incidents.announcer import changes_between
from sidecar.model import Identity
from sidecar.monitor.log import log_changes, log_verdict, print_log
from sidecar.monitor.rule_cache import load_signatures
from sidecar.observations import Observation
from sidecar.render.explain import Explainer
from sidecar.settings import Settings
from sidecar.sources.checkpoints.saved import SavedCheckpoints
from sidecar.sources.saved import SavedRun
from sidecar.text import from_system

PROGRESS_BAR_AFTER_SECONDS = 0.5

log = logging.getLogger(__name__)


@with_settings("name", "rules", "debug")
def scan(
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help="Files, run folders, or - for standard input.")],
    settings: Settings,
    as_json: JsonOption = False,
    html: HtmlOption = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say what was read from each line, and by which rule.")
    ] = False,
) -> None:
    """Diagnose finished logs and metrics files as one run.

    Exits 1 for a failed run, 0 otherwise, and 2 if the input cannot be read.
    """
    checkpoints = SavedCheckpoints(paths)
    _prepare_for_bulk()
    saved = SavedRun(paths, has_checkpoints=bool(checkpoints.found))
    identity = Identity(settings.name or _name_of(paths))
    # With --json, standard output holds the report alone.
    explainer = Explainer(sys.stderr if as_json else sys.stdout, lambda text: engine.redactor.text(text))
    engine: Engine = Engine(
        identity,
        load_signatures(settings.rule_paths),
        keep_history=html is not None,
        explain=explainer if explain else None,
    )
    print_log(engine.redactor.text, debug=settings.debug)
    log.debug("Scanning %s", ", ".join(paths))
    for observation in _with_progress_bar(saved) if sys.stderr.isatty() and not explain else saved.observations():
        engine.observe(observation)
    engine.finish()
    if checkpoints.found:
        with progress_bar(None) as advance:
            for observation in checkpoints.observations(engine.job.checkpoints.request, advance):
                engine.observe(observation)
    report = engine.snapshot().report
    log_changes(changes_between((), report.incidents))
    log_verdict(report)
    show(report, engine.history(), as_json=as_json, html=html)
    raise typer.Exit(int(report.status == "failed"))


def _prepare_for_bulk() -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread for each core, and use none
    # Once it has freed a large buffer, glibc stops returning each chunk's memory to the kernel, which is slow.
    bytes(16 << 20)
    gc.freeze()  # the collector would go through all that was imported again and again
    gc.set_threshold(20_000)


def _name_of(paths: list[str]) -> str:
    first = "standard input" if paths[0] == "-" else os.path.basename(os.path.abspath(paths[0]))
    name = from_system(first)
    return name if len(paths) == 1 else f"{name} and {len(paths) - 1} more"


def _with_progress_bar(saved: SavedRun) -> Iterator[Observation]:
    observations, due = saved.observations(), time.monotonic() + PROGRESS_BAR_AFTER_SECONDS
    for observation in observations:
        yield observation
        if time.monotonic() > due:
            break
    else:
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = "Scanning", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("scan", total=saved.total_bytes)
        for observation in observations:
            bar.update(task, completed=saved.read_bytes)
            yield observation
