"""The run as one self-contained HTML page."""

import functools
from collections.abc import Iterator

import jinja2

from sidecar import __version__
from sidecar.model import History, Incident, Mark, Report
from sidecar.render import chart, words
from sidecar.render.verdict import outcome
from sidecar.text import elapsed, size

_MEASURES: dict[str, tuple[str, chart.Label]] = {
    "memory_bytes": ("Memory", size),
    "gpu_utilization_ratio": ("GPU utilisation", lambda ratio: f"{ratio:.0%}"),
    "gpu_memory_bytes": ("GPU memory", size),
}


def page(report: Report, history: History, *, refresh: bool = False) -> str:
    cause = report.root_cause
    return _template().render(
        report=report,
        outcome=outcome(report),
        chain=list(_chain(cause, report.incidents)) if cause else [],
        incidents=sorted(report.incidents, key=lambda incident: (not cause or incident.id != cause.id, incident.id)),
        loss_charts=list(_loss_charts(report, history)),
        resource_charts=list(_resource_charts(report, history)),
        marks=history.marks,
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
    environment.globals.update(words=words, canvas=chart, version=__version__)
    return environment.get_template("page.html")


def _chain(cause: Incident, incidents: tuple[Incident, ...]) -> Iterator[Incident]:
    """The cause, then what it led to, nearest first."""
    reached = [cause]
    for link in reached:
        yield link
        reached += [incident for incident in incidents if incident.caused_by == link.id and incident not in reached]


def _marked(report: Report, history: History) -> list[tuple[Mark, Incident]]:
    """Causes last, so that where marks overlap they are on top."""
    incidents = sorted(report.incidents, key=lambda incident: (incident.failing, incident.caused_by is None))
    return [(history.marks[incident.id], incident) for incident in incidents if incident.id in history.marks]


def _loss_charts(report: Report, history: History) -> Iterator[chart.Chart]:
    marks = [(mark.position, incident) for mark, incident in _marked(report, history)]
    for name, curve in history.losses.items():
        yield chart.chart(name, {name: curve}, marks, lambda steps: f"{steps:,.0f}", lambda loss: f"{loss:.3g}")


def _resource_charts(report: Report, history: History) -> Iterator[chart.Chart]:
    marks = [(mark.seconds, incident) for mark, incident in _marked(report, history)]
    for measure, (title, label) in _MEASURES.items():
        parts = ((*name.partition(":"), curve) for name, curve in history.resources.items())
        if curves := {f"GPU {gpu}" if gpu else title: curve for name, _, gpu, curve in parts if name == measure}:
            yield chart.chart(title, curves, marks, elapsed, label, from_zero=True)
