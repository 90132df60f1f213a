"""The run as one self-contained HTML page."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jinja2

from sidecar import __version__
from sidecar.incidents.resume import without_resume_advice
from sidecar.model import STALL_KINDS, WARNING_ONLY_KINDS, History, Incident, Kind, Number, Report
from sidecar.parsing.names import main_loss
from sidecar.render import pace, words
from sidecar.render.run_charts import RunCharts
from sidecar.render.verdict import outcome_of_job
from sidecar.text import elapsed, step_time

MAX_CHECKPOINTS_OPEN = 6
MAX_ATTEMPTS_OPEN = 12
MAX_NODE_TILES = 8
_KINDS_OF_TIME = STALL_KINDS | {Kind.SLOWDOWN}


class KeyFigure(NamedTuple):
    name: str
    value: str
    note: str = ""
    bad: bool = False


class NodeTile(NamedTuple):
    host: str
    condition: str
    tone: str
    is_culprit: bool
    is_this: bool


def page(report: Report, history: History, *, refresh: bool = False) -> str:
    """The top of the page tells of one incident: the job's root cause, else this node's, else an open warning."""
    cause = report.root_cause
    job_cause = report.job.root_cause if report.job else None
    warnings = [incident for incident in report.incidents if not incident.resolved]
    own_lead = cause or min(warnings, key=lambda warning: warning.kind in WARNING_ONLY_KINDS, default=None)
    lead = job_cause or cause or (None if words.trials(report) else own_lead)
    elsewhere = job_cause is not None and not any(_is_same(job_cause, own) for own in report.incidents)
    charts = RunCharts(report, history)
    by_steps, by_time = charts.by_steps(), charts.by_time()
    is_about_time = lead is not None and lead.kind in _KINDS_OF_TIME and bool(history.positions_by_time)
    return _template().render(
        report=report,
        history=history,
        outcome=outcome_of_job(report),
        elsewhere=elsewhere,
        nodes=_node_tiles(report),
        health=words.job_health(report),
        lead=lead and without_resume_advice(lead, report),
        own_lead=own_lead,
        figures=list(_key_figures(report, history)),
        chain=list(_chain(cause, report.incidents)) if cause else [],
        incidents=sorted(report.incidents, key=lambda incident: (not cause or incident.id != cause.id, incident.id)),
        main_chart=by_time.pop(0) if is_about_time and by_time else by_steps.pop(0) if by_steps else None,
        step_charts=by_steps,
        time_charts=by_time,
        refresh=refresh,
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sidecar.render", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
    )
    limits = {"checkpoints": MAX_CHECKPOINTS_OPEN, "attempts": MAX_ATTEMPTS_OPEN, "nodes": MAX_NODE_TILES}
    environment.globals.update(words=words, limits=limits, version=__version__)
    return environment.get_template("page.html")


def _chain(cause: Incident, incidents: tuple[Incident, ...]) -> Iterator[Incident]:
    """The cause, then what it led to, nearest first."""
    reached = [cause]
    for link in reached:
        yield link
        reached += [incident for incident in incidents if incident.caused_by == link.id and incident not in reached]


def _is_same(one: Incident, other: Incident) -> bool:
    return (one.run_id, one.id, one.key) == (other.run_id, other.id, other.key)


def _node_tiles(report: Report) -> list[NodeTile]:
    """The culprit first."""
    if not (job := report.job):
        return []
    cause, tiles = job.root_cause, []
    for node in job.nodes:
        is_culprit = cause is not None and cause.host is not None and node.run_id == cause.run_id
        state = {"unknown": "not answering", "exited": "ended"}.get(node.state, node.state)
        if cause and is_culprit:
            condition, tone = f"the cause: {cause.kind}" + ("" if state == "running" else f", {state}"), "failed"
        elif node.waiting and node.state == "running":
            condition, tone = "waiting for another node", "degraded" if cause else "healthy"
        elif node.status == "failed":
            condition, tone = f"{node.kind or 'failed'}, {state}", "degraded" if cause and cause.host else "failed"
        elif node.status == "degraded":
            condition, tone = f"{state}, with warnings", "degraded"
        else:
            condition, tone = state, "unknown" if cause or node.state == "unknown" else "healthy"
        tiles.append(NodeTile(node.host or node.run_id, condition, tone, is_culprit, node.run_id == report.run_id))
    return sorted(tiles, key=lambda tile: (not tile.is_culprit, tile.tone == "healthy"))


def _key_figures(report: Report, history: History) -> Iterator[KeyFigure]:
    progress = report.progress
    epoch = "" if progress.epoch is None else f"epoch {progress.epoch:g}"
    if progress.step is not None:
        total = f"of {progress.total_steps:,}" if progress.total_steps else ""
        yield KeyFigure("Step", f"{progress.step:,}", ", ".join(filter(None, [total, epoch])))
    elif epoch:
        yield KeyFigure("Epoch", f"{progress.epoch:g}")
    if progress.loss is not None:
        yield _loss_figure("Loss", progress.loss)
    if validation := {name: curve for name, curve in history.validation_losses.items() if curve}:
        values = [value for _, value in validation[main_loss(validation)]]
        best = min((float(value) for value in values if math.isfinite(float(value))), default=None)
        is_news = best is not None and best != values[-1]
        yield _loss_figure("Validation loss", values[-1], f"best {words.number(best or 0)}" if is_news else "")
    if seconds := pace.step_seconds(history):
        yield KeyFigure("Pace", step_time(seconds), "a step" if progress.step is not None else "a reading")
    stalled = any(incident.kind in STALL_KINDS and not incident.resolved for incident in report.incidents)
    silence = pace.silence(history, pace.watched_seconds(report, history))
    if silence and (stalled or report.state == "running"):
        yield KeyFigure("No step for", elapsed(silence), bad=stalled)
    elif left := pace.time_left(report, history):
        yield KeyFigure("Time left", f"~{left[0]}", left[1])
    if ran := words.run_time(report):
        yield KeyFigure("Ran for", ran, words.ending(report))
    elif report.state == "running" and history.seconds:
        yield KeyFigure("Running for", elapsed(history.seconds))
    elif ending := words.ending(report):
        yield KeyFigure("Ended", ending)


def _loss_figure(name: str, value: Number, note: str = "") -> KeyFigure:
    return KeyFigure(name, words.number(value).replace("nan", "NaN"), note, bad=not math.isfinite(float(value)))
