"""The fleet dashboard: which runs are failing and why, and what the stuck ones cost."""

from grafana_foundation_sdk.builders import dashboard, stat, statetimeline, table, timeseries

from grafana import panels, run
from grafana.panels import CHOSEN, NODE

NAMED = 'run=~"$run"'
RUNS = f"{NAMED}, {CHOSEN}"
JOB = "run, job_id, user, namespace"
JOB_COLUMNS = {"run": "Run", "job_id": "Job", "user": "User", "namespace": "Namespace"}
JOB_LEGEND = "{{run}} {{job_id}} {{user}}"
LIVE = f"sidecar:node_live{{{RUNS}}}"
CAUSES = f"sidecar:run_cause{{{RUNS}}}"
STATUS = f"(sidecar_run_status{{{RUNS}}} and {NODE} {LIVE})"
WARNINGS = f"(sidecar_run_warning{{{RUNS}}} == 1 and {NODE} {LIVE})"
GPUS = f"(sidecar_gpu_info{{{NAMED}}} and {NODE} {LIVE})"
# A failed job that still runs holds its GPUs on every node, whichever node the cause is on.
# LIVE is 0, so adding to it gives a value the run's labels.
HELD_GPUS = (
    f"sum by ({JOB}) (({LIVE} and on ({JOB}) {CAUSES})"
    f" + {NODE} group_left () count by (job, instance, run) (sidecar_gpu_info))"
)
HELD_SINCE = (
    f"min by ({JOB}) ({LIVE} + {NODE} group_left () max by (job, instance, run)"
    " (sidecar_incident_first_seen_timestamp_seconds and sidecar_root_cause == 1))"
)
HELD_GPU_HOURS = f"{HELD_GPUS} * (time() - {HELD_SINCE}) / 3600"
LAST_SEEN = f"last_over_time(sidecar_run_last_seen_timestamp_seconds{{{RUNS}}}[$__range])"


def build() -> dashboard.Dashboard:
    board = panels.board("Training fleet", "sidecar-fleet", "Which training runs are failing, and why.")
    board.with_variable(panels.label_variable("run", "Run", CHOSEN))
    for panel in (*_figures(), *map(_linked, _listings()), *_history()):
        board.with_panel(panel)
    return board


def _figures() -> list[stat.Panel]:
    failed = f'sidecar:run_cause{{{RUNS}, kind!="terminated"}}'
    return [
        panels.number("Running", "Runs with a live sidecar.", _runs(LIVE)),
        panels.number("Failed", "Failing now, or in the last 30 minutes.", _runs(failed), alarm="red"),
        panels.number(
            "Degraded", "Running, with a warning or after a recovery.", _runs(f"{STATUS} == 1"), alarm="orange"
        ),
        panels.number("GPUs in use", "GPUs of running jobs.", f"count({GPUS}) or vector(0)"),
        panels.number(
            "GPUs held by stuck runs",
            "GPUs of jobs that have failed but not ended: hung, stalled or training on NaN.",
            f"sum({HELD_GPUS}) or vector(0)",
            alarm="red",
        ),
        panels.number(
            "GPU hours held by stuck runs",
            "Those GPUs, times the time since the failure was detected.",
            f"sum({HELD_GPU_HOURS}) or vector(0)",
            alarm="red",
        ).decimals(1),
    ]


def _listings() -> list[table.Panel]:
    return [
        panels.listing(
            "Failing runs, and why",
            "One row for each job: the cause, as in the alert, and the node and rank where it arose.",
            f"1000 * ({panels.with_culprit(CAUSES, '2h')} * 0 + ignoring (kind, culprit_host, culprit_rank)"
            " group_left () last_over_time(sidecar_run_start_timestamp_seconds[2h]))",
            {
                **JOB_COLUMNS,
                "kind": "Cause",
                "culprit_host": "Node at fault",
                "culprit_rank": "Rank",
                "host": "Reported by",
                "run_id": "Run ID",
                "Value": "Started",
            },
            span=16,
        ).override_by_name("Started", panels.column(unit="dateTimeFromNow")),
        panels.listing(
            "Stuck runs",
            "Failed but still holding GPUs.",
            f"sort_desc({HELD_GPU_HOURS})",
            {**JOB_COLUMNS, "Value": "GPU hours held"},
            span=8,
        ).decimals(1),
        panels.listing(
            "Running now",
            "The worst status among each run's nodes.",
            f"sort_desc(max by ({JOB}) ({STATUS}))",
            {**JOB_COLUMNS, "Value": "Status"},
            span=8,
        ).override_by_name(
            "Status",
            panels.column(mappings=panels.named(panels.STATUSES), **{"custom.cellOptions": {"type": "color-text"}}),
        ),
        panels.listing(
            "Failed nodes in this time range",
            "Each node's own verdict, consequences included.",
            f"sort_desc(1000 * ((last_over_time(sidecar_run_cause_score{{{RUNS}}}[$__range]) > 0) * 0"
            f" + ignoring (kind) group_left () {LAST_SEEN}) > 1000 * (time() - $__range_s))",
            {**JOB_COLUMNS, "kind": "Verdict", "host": "Node", "run_id": "Run ID", "Value": "Last seen"},
            span=16,
        ).override_by_name("Last seen", panels.column(unit="dateTimeFromNow")),
        panels.listing(
            "Open warnings",
            "Runs that go on but may be wasted or slowed, as by a divergence, a loss that never moves or a straggler.",
            WARNINGS,
            {**JOB_COLUMNS, "kind": "Warning", "host": "Node"},
            span=16,
        ),
        panels.listing(
            "Work at risk",
            "The age of each running job's last checkpoint, oldest first. A job that has saved none is not listed.",
            f"sort_desc(time() - {_by_job('max', 'sidecar_checkpoint_last_saved_timestamp_seconds')})",
            {**JOB_COLUMNS, "Value": "Since last checkpoint"},
            span=8,
        ).override_by_name("Since last checkpoint", panels.column(unit="s")),
    ]


def _history() -> list[statetimeline.Panel | timeseries.Panel]:
    utilization = _by_job("avg", "sidecar_gpu_utilization_ratio")
    quiet = f"time() - {_by_job('max', 'sidecar_training_last_progress_timestamp_seconds')}"
    return [
        panels.timeline("Status", f"max by ({JOB}) ({STATUS} or {CAUSES} * 0 + 2)", JOB_LEGEND, panels.STATUSES),
        panels.graph("Failed runs by cause", "none", {"{{kind}}": f"count by (kind) ({CAUSES})"}).min(0).decimals(0),
        panels.graph("Time without progress", "s", {JOB_LEGEND: quiet}),
        panels.graph("GPU utilisation", "percentunit", {JOB_LEGEND: utilization}).min(0).max(1),
    ]


def _by_job(aggregate: str, metric: str) -> str:
    """For a metric that does not say which job it is of."""
    by_node = f"{aggregate} by (job, instance, run) ({metric}{{{NAMED}}})"
    return f"{aggregate} by ({JOB}) ({LIVE} + {NODE} group_left () {by_node})"


def _runs(nodes: str) -> str:
    return f"count(count by ({JOB}) ({nodes})) or vector(0)"


def _linked(listing: table.Panel) -> table.Panel:
    row = "var-job_id=${__data.fields.Job:percentencode}&var-user=${__data.fields.User:percentencode}"
    kept = "${namespace:queryparam}&${datasource:queryparam}&${__url_time_range}"
    url = f"/d/{run.UID}?var-run=${{__value.raw:percentencode}}&{row}&{kept}"
    return listing.override_by_name("Run", panels.column(links=[{"title": "Open this run", "url": url}]))
