"""The few kinds of panel that the dashboards are made of."""

from collections.abc import Mapping
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, statetimeline, table, timeseries
from grafana_foundation_sdk.models import common as look
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

TAG = "training-sidecar"
DATASOURCE = look.DataSourceRef(type_val="prometheus", uid="${datasource}")
OWNER = 'namespace=~"$namespace", user=~"$user"'
CHOSEN = f'{OWNER}, job_id=~"$job_id"'
"""Only the sidecar_run_* series, and those recorded from them, carry these labels."""
NODE = "on (job, instance, run)"
STATUSES = {"0": ("Healthy", "green"), "1": ("Degraded", "orange"), "2": ("Failed", "red")}


def board(title: str, uid: str, description: str) -> dashboard.Dashboard:
    siblings = dashboard.DashboardLink("Training").type(model.DashboardLinkType.DASHBOARDS).tags([TAG]).keep_time(True)
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .description(description)
        .tags([TAG])
        .refresh("30s")
        .time("now-6h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(siblings)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(label_variable("namespace", "Namespace", ""))
        .with_variable(label_variable("user", "User", 'namespace=~"$namespace"'))
        .with_variable(label_variable("job_id", "Job", OWNER))
    )


def label_variable(name: str, title: str, among: str, *, several: bool = True) -> dashboard.QueryVariable:
    """`All` also takes the runs without that label, such as those outside Kubernetes for the namespace."""
    variable = (
        dashboard.QueryVariable(name)
        .label(title)
        .datasource(DATASOURCE)
        .query(f"label_values(sidecar_run_info{{{among}}}, {name})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )
    everything = model.VariableOption(text="All", value="$__all")
    return variable.multi(True).include_all(True).all_value(".*").current(everything) if several else variable


def number(title: str, description: str, expr: str, *, unit: str = "none", alarm: str = "") -> stat.Panel:
    """One figure, which takes the colour `alarm` when it is above 0."""
    steps = [model.Threshold(None, "green"), model.Threshold(1e-9, alarm)] if alarm else [model.Threshold(None, "text")]
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .with_target(_query(expr).instant())
        .unit(unit)
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .graph_mode(look.BigValueGraphMode.NONE)
        .span(4)
        .height(4)
    )


def words(title: str, description: str, expr: str, legend: str) -> stat.Panel:
    """A series' labels in place of its value."""
    panel = number(title, description, expr).targets([_query(expr).instant().legend_format(legend)])
    return panel.text_mode(look.BigValueTextMode.NAME)


def graph(title: str, unit: str, queries: Mapping[str, str], *, span: int = 8) -> timeseries.Panel:
    """`queries` are by legend."""
    targets = [
        _query(expr, ref).range().legend_format(legend)
        for ref, (legend, expr) in zip(ascii_uppercase, queries.items(), strict=False)
    ]
    legend = common.VizLegendOptions().show_legend(True).placement(look.LegendPlacement.BOTTOM)
    return (
        timeseries.Panel()
        .title(title)
        .datasource(DATASOURCE)
        .targets([*targets])
        .unit(unit)
        .legend(legend.display_mode(look.LegendDisplayMode.LIST))
        .span(span)
        .height(8)
    )


def timeline(title: str, expr: str, legend: str, states: Mapping[str, tuple[str, str]]) -> statetimeline.Panel:
    return (
        statetimeline.Panel()
        .title(title)
        .datasource(DATASOURCE)
        .with_target(_query(expr).range().legend_format(legend))
        .mappings(named(states))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("text"))
        .merge_values(True)
        .span(24)
        .height(7)
    )


def listing(title: str, description: str, expr: str, columns: Mapping[str, str], *, span: int = 12) -> table.Panel:
    """`columns` gives the headings by label, in order. The series' value is the column `Value`."""
    shown = model.DataTransformerConfig(id_val="filterFieldsByName", options={"include": {"names": list(columns)}})
    order = {label: index for index, label in enumerate(columns)}
    headed = model.DataTransformerConfig(id_val="organize", options={"indexByName": order, "renameByName": columns})
    return (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .with_target(_query(expr).instant().format(PromQueryFormat.TABLE))
        .transformations([shown, headed])
        .no_value("None")
        .span(span)
        .height(8)
    )


def with_culprit(causes: str, window: str) -> str:
    """Gives each of these nodes the labels `culprit_host` and `culprit_rank` of its latest verdict."""
    node = "on (run_id, host)"
    latest = f"topk by (run_id, host) (1, last_over_time(sidecar_run_culprit_timestamp_seconds[{window}]))"
    return f"(({causes}) + {node} group_left (culprit_host, culprit_rank) 0 * {latest} or {node} ({causes}))"


def column(**properties: object) -> list[model.DynamicConfigValue]:
    """Settings for one column of a listing, for `override_by_name`."""
    return [model.DynamicConfigValue(name, value) for name, value in properties.items()]


def named(states: Mapping[str, tuple[str, str]]) -> list[model.ValueMapping]:
    """Shows each value as its word, in its colour."""
    return [model.ValueMap({value: model.ValueMappingResult(*state) for value, state in states.items()})]


def _query(expr: str, ref: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).ref_id(ref).expr(expr)
