"""Lays curves out in percent of a chart's width and height. The page's template draws the result as SVG."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from msgspec import Struct

from sidecar.model import Checkpoint, Curve, Incident
from sidecar.render.axis import Axis, value_axis

MAX_DOTS = 40
"""A curve of no more points than this shows each as a dot."""
LEAST_MARK_DISTANCE = 1.5
LABEL_WIDTH = 30

Label = Callable[[float], str]


class Band(Struct, frozen=True):
    """The part of the chart that one attempt takes."""

    left: float
    right: float
    name: str
    failed: bool


class Across(Struct, frozen=True):
    """A horizontal axis, with all that stands on it. Charts that share one line up."""

    axis: Axis
    title: str
    ticks: list[tuple[float, str]]
    marks: list[tuple[float, Incident]] = []
    bands: list[Band] = []
    checkpoints: list[tuple[float, Checkpoint]] = []
    breaks: list[float] = []
    """The values at which a line starts afresh, in order."""


class NamedCurve(Struct, frozen=True):
    name: str
    points: Curve
    failed: bool = False
    main: bool = False
    """Where it is not finite, the whole chart is shaded."""


class DrawnCurve(Struct, frozen=True, kw_only=True):
    name: str
    failed: bool
    main: bool
    path: str
    dots: list[tuple[float, float]]
    off_scale: list[tuple[float, float]]
    not_finite: list[tuple[float, float, str]]
    """The left, the right and a label, for each run of NaNs or infinities."""


class Chart(Struct, frozen=True, kw_only=True):
    title: str
    notes: list[str]
    across: Across
    marks: list[tuple[float, Incident]]
    """Those of the axis that no later one hides."""
    lines: list[DrawnCurve]
    y_ticks: list[tuple[float, str]]

    def has_more_room_on_the_left(self, x: float) -> bool:
        """For a label beside the mark at `x`, up to the next mark or the edge."""
        if not LABEL_WIDTH < x < 100 - LABEL_WIDTH:
            return x > 50
        xs = [0, 100, *(other for other, _ in self.marks)]
        return x - max((o for o in xs if o < x), default=x) > min((o for o in xs if o > x), default=x) - x


def chart(
    title: str,
    curves: Sequence[NamedCurve],
    across: Across,
    label: Label,
    *,
    from_zero: bool = False,
    unit: float = 1,
) -> Chart:
    finite = [[float(y) for _, y in curve.points if math.isfinite(float(y))] for curve in curves]
    scale = value_axis(finite, from_zero=from_zero, room_below=13 if across.bands else 6)
    up = scale or Axis(0, 0)
    notes = ["log scale"] if up.log else []
    if beyond := [y for values in finite for y in values if not up.low <= y <= up.high]:
        notes.append(f"▲ off the scale, to {label(max(beyond, key=abs))}")
    return Chart(
        title=title,
        notes=notes,
        across=across,
        marks=[
            (x, incident)
            for number, (x, incident) in enumerate(across.marks, 1)
            if all(abs(x - later) >= LEAST_MARK_DISTANCE for later, _ in across.marks[number:])
        ],
        lines=[_drawn(curve, across, up) for curve in curves],
        y_ticks=[(round(100 - up(y), 2), label(y)) for y in up.ticks(unit)] if scale else [],
    )


def _drawn(curve: NamedCurve, across: Across, up: Axis) -> DrawnCurve:
    """The line breaks at each non-finite value and each new attempt. `h0` shows a lone point as a dot."""
    path, dots, not_finite = "", [], []
    off_scale: dict[int, tuple[float, float]] = {}
    for is_finite, points in _unbroken_parts(curve.points, across.breaks):
        if not is_finite:
            label = "NaN" if any(math.isnan(y) for _, y in points) else "inf"
            not_finite.append((across.axis(points[0][0]), across.axis(points[-1][0]), label))
            continue
        placed = [(across.axis(x), round(100 - up(y), 2)) for x, y in points]
        path += "M" + "L".join(f"{x} {y}" for x, y in placed) + "h0"
        for (_, value), place in zip(points, placed, strict=True):
            if up.low <= value <= up.high:
                dots.append(place)
            else:
                off_scale.setdefault(int(place[0] // 3), place)  # closer than this, the arrows would overlap
    return DrawnCurve(
        name=curve.name,
        failed=curve.failed,
        main=curve.main,
        path=path,
        dots=dots if len(curve.points) <= MAX_DOTS else [],
        off_scale=list(off_scale.values()),
        not_finite=not_finite,
    )


def _unbroken_parts(curve: Curve, breaks: Sequence[float]) -> Iterator[tuple[bool, list[tuple[float, float]]]]:
    points = ((x, float(y)) for x, y in curve)
    for (is_finite, _), part in groupby(points, lambda p: (math.isfinite(p[1]), bisect_right(breaks, p[0]))):
        yield is_finite, list(part)
