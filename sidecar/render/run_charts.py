"""Decides which charts a run's page has, and places its incidents, attempts and checkpoints on them."""

from collections.abc import Iterator
from itertools import pairwise

from msgspec.structs import replace

from sidecar.model import Attempt, Checkpoint, Curve, History, Incident, Report
from sidecar.parsing.names import main_loss
from sidecar.render import pace, words
from sidecar.render.axis import Axis, round_values
from sidecar.render.chart import Across, Band, Chart, Label, NamedCurve, chart
from sidecar.text import size

STEP_TICKS = 5
LEAST_TICK_DISTANCE = 12
"""In percent of the width: what a label needs on a phone."""
CHECKPOINT_MARGIN = 0.1
"""A checkpoint may lie this share of the curve beyond its ends, as the one that the run loaded does."""
_TIME_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))
_MEASURES: dict[str, tuple[str, Label, float]] = {
    "memory_bytes": ("Memory", size, 2**30),
    "gpu_utilization_ratio": ("GPU utilisation", lambda ratio: f"{ratio:.0%}", 1),
    "gpu_memory_bytes": ("GPU memory", size, 2**30),
}


class RunCharts:
    def __init__(self, report: Report, history: History) -> None:
        self._report, self._history = report, history
        self._spans = [(a, history.attempts[a.number]) for a in report.attempts if a.number in history.attempts]
        self._in_turns = any(before.end > after.start for (_, before), (_, after) in pairwise(self._spans))
        """Trials ran side by side, so the run's own curves mix them."""
        # The more an incident matters, the later it comes, so that where marks overlap it is on top.
        incidents = sorted(
            report.incidents,
            key=lambda i: (i.failing, not i.resolved, i.caused_by is None, i == report.root_cause, -i.id),
        )
        self._marks = [(history.marks[i.id], i) for i in incidents if i.id in history.marks]

    def by_steps(self) -> list[Chart]:
        """The main one first."""
        trials = list(self._trial_charts())
        if self._in_turns and trials:
            return trials
        charts = list(self._training_charts())
        return charts[:1] + trials + charts[1:]

    def by_time(self) -> list[Chart]:
        """The pace first, if it is known."""
        history, report = self._history, self._report
        ends = [curve[-1][0] for curve in (history.positions_by_time, *history.resources.values()) if curve]
        end = max([pace.watched_seconds(report, history), *ends, *(mark.seconds for mark, _ in self._marks)])
        across, charts = self._time_axis(end), []
        if rates := pace.steps_per_second(history, end):
            fastest = max(float(rate) for _, rate in rates)
            seconds, unit = (1, "second") if fastest >= 1 else (60, "minute") if fastest >= 1 / 60 else (3600, "hour")
            curve = NamedCurve("pace", [(at, float(rate) * seconds) for at, rate in rates])
            charts.append(chart(f"Pace, in steps per {unit}", [curve], across, _value, from_zero=True))
        for measure, (title, label, round_unit) in _MEASURES.items():
            parts = ((*name.partition(":"), points) for name, points in history.resources.items())
            if curves := [
                NamedCurve(f"GPU {gpu}" if gpu else title, c) for name, _, gpu, c in parts if name == measure
            ]:
                charts.append(chart(title, curves, across, label, from_zero=True, unit=round_unit))
        return charts

    def _training_charts(self) -> Iterator[Chart]:
        history = self._history
        losses = [replace(curve, main=True) for curve in _main_first(history.losses)]
        validation = [
            replace(curve, name=f"{curve.name} (validation)") if curve.name in history.losses else curve
            for curve in _main_first(history.validation_losses)
        ]
        curves = [history.grad_norm, history.learning_rate, *(curve.points for curve in losses + validation)]
        if not (positions := [x for curve in curves for x, _ in curve]):
            return
        across = self._step_axis(min(positions), max(positions))
        if losses or validation:
            yield chart("Loss", losses[:1] + validation[:1], across, _value)
        if history.grad_norm:
            yield chart("Gradient norm", [NamedCurve("gradient norm", history.grad_norm, main=True)], across, _value)
        if history.learning_rate:
            rate = NamedCurve("learning rate", history.learning_rate)
            yield chart("Learning rate", [rate], across, _value, from_zero=True)
        for term in losses[1:]:
            yield chart(term.name, [term], across, _value)
        if validation[1:]:
            yield chart("Other validation losses", validation[1:], across, _value)

    def _trial_charts(self) -> Iterator[Chart]:
        trials = [(attempt, span) for attempt, span in self._spans if span.losses]
        if len(trials) < 2:
            return
        steps = [x for _, span in trials for x, _ in span.losses]
        axis = Axis(min(steps), max(steps))
        ticks = [(axis(step), _steps(step)) for step in round_values(axis.low, axis.high, STEP_TICKS, least_gap=1)]
        numbers = {attempt.number for attempt, _ in trials}
        marks = [(axis(i.steps_trained), i) for _, i in self._marks if i.attempt in numbers and i.steps_trained]
        curves = [NamedCurve(words.attempt_name(a), span.losses, a.status == "failed") for a, span in trials]
        title = "Loss of each trial" if len(trials) == len(self._spans) else f"Loss of the last {len(trials)} trials"
        yield chart(title, curves, Across(axis, "step", ticks, marks), _value)

    def _step_axis(self, first: float, last: float) -> Across:
        margin = CHECKPOINT_MARGIN * (last - first)
        placed = ((self._position_of(checkpoint), checkpoint) for checkpoint in self._report.checkpoints)
        checkpoints = [(x, each) for x, each in placed if x is not None and first - margin <= x <= last + margin]
        checkpoints.sort(key=lambda pair: pair[1].path == self._report.resume_from)
        marks: list[tuple[float, Incident]] = [(max(first, mark.position), i) for mark, i in self._marks]
        positions = [first, last, *(x for x, _ in (*marks, *checkpoints))]
        axis = Axis(min(positions), max(positions))
        spans = [] if self._in_turns else self._spans
        starts = [span.start for _, span in spans[1:]]
        parts = list(zip(spans, [axis.low, *starts], [*starts, axis.high], strict=False))
        return Across(
            axis,
            "step of each attempt" if starts else "step",
            _step_ticks(axis, [(left, right, span.offset) for (_, span), left, right in parts]),
            marks=[(axis(x), incident) for x, incident in marks],
            bands=[_band(attempt, axis(left), axis(right)) for (attempt, _), left, right in parts if starts],
            checkpoints=[(axis(x), checkpoint) for x, checkpoint in checkpoints],
            breaks=starts,
        )

    def _time_axis(self, end: float) -> Across:
        axis = Axis(0, end)
        seconds, unit = next((each for each in _TIME_UNITS if end >= 3 * each[0]), _TIME_UNITS[-1])
        counts = round_values(0, end / seconds, STEP_TICKS, least_gap=1)
        ticks = [(axis(count * seconds), f"{count:g} {unit}" if count else "0") for count in counts]
        spans = [] if self._in_turns or len(self._spans) < 2 else self._spans
        edges = [0.0, *(axis(span.seconds) for _, span in spans[1:]), 100.0]
        bands = [_band(attempt, *ends) for (attempt, _), ends in zip(spans, pairwise(edges), strict=False)]
        return Across(axis, "time", ticks, [(axis(mark.seconds), i) for mark, i in self._marks], bands)

    def _position_of(self, checkpoint: Checkpoint) -> float | None:
        """By its step, within the attempt that saved it. Where it or the log has no step, by its time."""
        started_at, saved_at = self._report.started_at, checkpoint.saved_at
        # Both times are cut to the second.
        saved = (saved_at - started_at).total_seconds() + 1 if started_at and saved_at else None
        if (step := checkpoint.step) is None or self._report.progress.step is None:
            reached = (float(x) for at, x in reversed(self._history.positions_by_time) if saved and at <= saved)
            return next(reached, None)
        spans = [span for _, span in self._spans if saved is None or span.seconds <= saved]
        savers = (span for span in reversed(spans) if span.start <= step + span.offset <= span.end)
        span = next(savers, spans[-1] if spans else None)
        return step + (span.offset if span else 0)


def _main_first(curves: dict[str, Curve]) -> list[NamedCurve]:
    main = main_loss(curves) if curves else None
    return [NamedCurve(name, curves[name]) for name in sorted(curves, key=lambda name: name != main)]


def _band(attempt: Attempt, left: float, right: float) -> Band:
    return Band(left, right, words.attempt_name(attempt), attempt.status == "failed")


def _step_ticks(axis: Axis, parts: list[tuple[float, float, float]]) -> list[tuple[float, str]]:
    """Each part is an attempt's left, right and offset. Its ticks show that attempt's own steps."""
    starts, rounds = [], []
    for left, right, offset in parts or [(axis.low, axis.high, 0)]:
        count = max(2, STEP_TICKS * (axis(right) - axis(left)) / 100)
        steps = round_values(left - offset, right - offset, count, least_gap=1)
        rounds += [(axis(step + offset), _steps(step)) for step in steps]
        is_resumed = len(parts) > 1 and left - offset > (right - left) / 10
        if is_resumed or not steps:
            starts.append((axis(left), _steps(left - offset)))
    ticks: list[tuple[float, str]] = []
    for x, label in starts + rounds:
        if all(abs(x - taken) >= LEAST_TICK_DISTANCE for taken, _ in ticks):
            ticks.append((x, label))
    return sorted(ticks)


def _steps(count: float) -> str:
    if count >= 1e6:
        return f"{count / 1e6:.6g}M"
    return f"{count / 1000:.6g}k" if count >= 10_000 else f"{count:,.0f}"


def _value(value: float) -> str:
    if 0 < abs(value) < 0.001 or abs(value) >= 1e5:
        digits, _, power = f"{value:.2e}".partition("e")
        return f"{float(digits):g}e{int(power)}"
    return f"{value:.5g}"
