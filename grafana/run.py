"""The run dashboard: one job's verdict, losses, pace and resources."""

from grafana_foundation_sdk.builders import dashboard, stat, table, timeseries

from grafana import panels
from grafana.panels import CHOSEN, NODE

UID = "sidecar-run"
RUN = 'run="$run", instance=~"$instance"'
JOB = f"{RUN}, {CHOSEN}"
LEVELS = {"1": ("Warning", "orange"), "2": ("Critical", "red")}
# The nodes of the latest attempt: those that were still there when the last one to start did.
ATTEMPT = (
    f"on (run_id, host) (last_over_time(sidecar_run_last_seen_timestamp_seconds{{{JOB}}}[$__range])"
    f" >= scalar(max(last_over_time(sidecar_run_start_timestamp_seconds{{{JOB}}}[$__range]))))"
)


def build() -> dashboard.Dashboard:
    board = (
        panels.board("Training run", UID, "One training run: its verdict, losses, pace and resources.")
        .with_variable(panels.label_variable("run", "Run", CHOSEN, several=False))
        .with_variable(panels.label_variable("instance", "Node", f'{CHOSEN}, run="$run"'))
        .annotations([_incident_marks("critical", "red"), _incident_marks("warning", "orange")])
    )
    for panel in _verdict():
        board.with_panel(panel)
    board.with_panel(panels.timeline("Incidents", _incident_levels(), "{{kind}}", LEVELS))
    for title, row in (("Training", _training()), ("GPUs", _gpus()), ("Host", _host()), ("Coverage", _coverage())):
        board.with_row(dashboard.Row(title))
        for member in row:
            board.with_panel(member)
    return board


def _series(metric: str) -> str:
    return f"sidecar_{metric}{{{RUN}}}"


def _of_the_job(expr: str) -> str:
    """Two users' runs may have one name, and most metrics do not say whose they are."""
    return f"({expr} and {NODE} sidecar_run_info{{{JOB}}})"


def _now(metric: str) -> str:
    return _of_the_job(_series(metric))


def _rate(metric: str) -> str:
    return _of_the_job(f"rate({_series(metric)}[$__rate_interval])")


def _last(metric: str) -> str:
    """The exporter is gone once the job has ended, but its last word still counts."""
    if metric.startswith("run_"):
        return f"last_over_time(sidecar_{metric}{{{JOB}}}[$__range])"
    return f"last_over_time({_now(metric)}[$__range:])"


def _active(severity: str) -> str:
    return _of_the_job(f'sidecar_incident_active{{{RUN}, severity="{severity}"}} == 1')


def _incident_levels() -> str:
    return f"max by (kind) (({_active('critical')}) * 2 or {_active('warning')})"


def _incident_marks(severity: str, colour: str) -> dashboard.AnnotationQuery:
    """A mark at the moment when each incident began, even if it was over between two scrapes."""
    first_seen = f"last_over_time({_series('incident_first_seen_timestamp_seconds')}[1m])"
    began = f"{first_seen} and {NODE} last_over_time(sidecar_run_info{{{JOB}}}[1m])"
    ever_critical = f'max_over_time(sidecar_incident_active{{{RUN}, severity="critical"}}[$__range] @ end()) == 1'
    operator = "and" if severity == "critical" else "unless"
    return (
        dashboard.AnnotationQuery()
        .name(f"Incidents: {severity}")
        .datasource(panels.DATASOURCE)
        .enable(True)
        .icon_color(colour)
        .expr(f"1000 * ({began} {operator} ignoring (severity) {ever_critical})")
        .step("1m")
        .use_value_for_time(True)
        .title_format("{{kind}}")
        .text_format("{{instance}}")
        .tag_keys("kind")
    )


def _verdict() -> list[stat.Panel]:
    status = f"max({_last('run_status')} and {ATTEMPT})"
    cause = f"topk(1, {_last('run_cause_score')} > 0 and {ATTEMPT})"
    live = f"count(sidecar:node_live{{{JOB}}}) or vector(0)"
    quiet = f"time() - max({_last('training_last_progress_timestamp_seconds')})"
    culprit = panels.with_culprit(cause, "$__range")
    unsaved = f"time() - max({_last('checkpoint_last_saved_timestamp_seconds')})"
    return [
        panels.number("Status", "The worst among the nodes of the latest attempt.", status)
        .mappings(panels.named(panels.STATUSES))
        .span(3),
        panels.words("Root cause", "For the whole job.", cause, "{{kind}}").no_value("None").span(4),
        panels.words(
            "At fault", "The node and rank where it arose.", culprit, "{{culprit_host}}, rank {{culprit_rank}}"
        )
        .no_value("None")
        .span(4),
        panels.number("Nodes running", "Nodes with a live sidecar.", live).span(2),
        panels.number("Step", "As the job last printed it.", f"max({_last('training_step')})").span(3),
        panels.number("Epoch", "As the job last printed it.", f"max({_last('training_epoch')})").span(2),
        panels.number("Since last progress", "Time since any node moved on.", quiet, unit="s").span(3),
        panels.number("Since last checkpoint", "Time since any node saved one.", unsaved, unit="s")
        .no_value("None seen")
        .span(3),
    ]


def _training() -> list[timeseries.Panel]:
    pace = _rate("training_steps_total")
    quiet = f"time() - {_now('training_last_progress_timestamp_seconds')}"
    unsaved = f"time() - {_now('checkpoint_last_saved_timestamp_seconds')}"
    return [
        panels.graph("Losses", "none", {"{{name}} {{instance}}": _now("training_loss")}, span=12).description(
            "The last value at each scrape. A NaN or infinite loss is a gap."
        ),
        panels.graph("Validation losses", "none", {"{{name}} {{instance}}": _now("validation_loss")}, span=12),
        panels.graph("Learning rate", "sci", {"{{instance}}": _now("training_learning_rate")}),
        panels.graph("Gradient norm", "none", {"{{instance}}": _now("training_gradient_norm")}),
        panels.graph("Pace", "suffix: steps/s", {"{{instance}}": pace}).min(0),
        panels.graph("Time without progress", "s", {"{{instance}}": quiet}, span=12),
        panels.graph("Age of the last checkpoint", "s", {"{{instance}}": unsaved}, span=12).min(0),
    ]


def _gpus() -> list[timeseries.Panel]:
    gpu = "GPU {{gpu}} {{instance}}"
    memory = {gpu: _now("gpu_memory_used_bytes"), "Installed": f"min({_now('gpu_memory_total_bytes')})"}
    xids = {"Xid {{xid}} " + gpu: f"{_now('gpu_xid_errors_total')} > 0"}
    return [
        panels.graph("Utilisation", "percentunit", {gpu: _now("gpu_utilization_ratio")}, span=12).min(0).max(1),
        panels.graph("GPU memory", "bytes", memory, span=12).min(0),
        panels.graph("Power", "watt", {gpu: _now("gpu_power_watts")}).min(0),
        panels.graph("Temperature", "celsius", {gpu: _now("gpu_temperature_celsius")}),
        panels.graph("Xid errors so far", "none", xids).no_value("None").min(0).decimals(0),
    ]


def _host() -> list[timeseries.Panel]:
    cpu = _rate("job_cpu_seconds_total")
    memory = {"{{instance}}": _now("job_memory_bytes"), "Limit {{instance}}": _now("job_memory_limit_bytes")}
    return [
        panels.graph("Memory", "bytes", memory, span=12).min(0),
        panels.graph("CPU", "suffix: cores", {"{{instance}}": cpu}, span=12).min(0),
    ]


def _coverage() -> list[table.Panel]:
    return [
        panels.listing(
            "Sources",
            "Where observations come from.",
            _last("source_up"),
            {"source": "Source", "instance": "Node", "Value": "State"},
        ).override_by_name("State", panels.column(mappings=panels.named({"0": ("Down", "red"), "1": ("Up", "green")}))),
        panels.listing(
            "Blind spots",
            "What cannot be observed, so that silence is not taken for health. `sidecar doctor` says more.",
            _now("blind_spot"),
            {"code": "Blind spot", "instance": "Node"},
        ),
    ]
