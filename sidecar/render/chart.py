"""Lays curves out on a small canvas. The page's template draws the result as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from sidecar.model import Curve, Incident

WIDTH, HEIGHT = 460, 200
LEFT, RIGHT, TOP, BOTTOM = 70, 446, 26, 174
LOG_SCALE_RATIO = 200
"""Positive values that span more than this factor are drawn on a logarithmic scale."""

Label = Callable[[float], str]


class Line(Struct, frozen=True):
    name: str
    path: str


class Chart(Struct, frozen=True, kw_only=True):
    title: str
    note: str
    lines: list[Line]
    non_finite: list[float]
    """The x of each NaN or infinity."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, Incident]]


class _Axis:
    """Maps values from `low` to `high` onto the pixels from `start` to `end`."""

    def __init__(self, low: float, high: float, start: int, end: int, *, log: bool = False) -> None:
        self.log, self._start, self._end = log, start, end
        self._low, self._high = (math.log10(low), math.log10(high)) if log else (low, high)
        self.ticks = [low, high] if low < high else [low]
        if low < high:
            self.ticks.insert(1, 10 ** (self._low / 2 + self._high / 2) if log else low / 2 + high / 2)

    def __call__(self, value: float) -> float:
        # Halves, because the difference of two huge losses can overflow.
        value = math.log10(value) if self.log else value
        span = self._high / 2 - self._low / 2
        share = (value / 2 - self._low / 2) / span if span else 0.5
        return round(self._start + share * (self._end - self._start), 1)


def chart(
    title: str,
    curves: Mapping[str, Curve],
    marks: Sequence[tuple[float, Incident]],
    x_label: Label,
    y_label: Label,
    *,
    from_zero: bool = False,
) -> Chart:
    points = [(x, float(y)) for curve in curves.values() for x, y in curve]
    xs = [x for x, _ in points] + [x for x, _ in marks]
    finite = [y for _, y in points if math.isfinite(y)]
    low, high = 0.0 if from_zero else min(finite, default=0.0), max(finite, default=0.0)
    across = _Axis(min(xs), max(xs), LEFT, RIGHT)
    up = _Axis(low, high, BOTTOM, TOP, log=low > 0 and high > low * LOG_SCALE_RATIO)
    non_finite = sorted({across(x) for x, y in points if not math.isfinite(y)})
    notes = ["log scale"] if up.log else []
    if non_finite:
        notes.append("× not finite")
    return Chart(
        title=title,
        note=", ".join(notes),
        lines=[Line(name, _path(curve, across, up)) for name, curve in curves.items()],
        non_finite=non_finite,
        x_ticks=[(across(x), x_label(x)) for x in across.ticks],
        y_ticks=[(up(y), y_label(y)) for y in up.ticks] if finite else [],
        marks=[(across(x), incident) for x, incident in marks],
    )


def _path(curve: Curve, across: _Axis, up: _Axis) -> str:
    """The line breaks at each non-finite value. `h0` shows a lone point as a dot."""
    commands, drawing = [], False
    for x, y in curve:
        if finite := math.isfinite(float(y)):
            point = f"{across(x)} {up(float(y))}"
            commands.append(f"L{point}" if drawing else f"M{point}h0")
        drawing = finite
    return "".join(commands)
