"""Curves of any length in bounded memory."""

import math

from sidecar.model import Curve, to_number
from sidecar.observations.stretch import Column

MAX_BUCKETS = 300
_PARTS_OF_A_STRETCH = 64


class ThinnedCurve:
    """Keeps the lowest, the highest and the first non-finite value of each bucket, so thinning hides no spike."""

    def __init__(self, max_buckets: int = MAX_BUCKETS) -> None:
        self._max_buckets = max_buckets
        self._width = 1.0
        self._buckets: dict[int, dict[str, tuple[float, float]]] = {}
        self._last: tuple[float, float] | None = None

    @property
    def end(self) -> float:
        return self._last[0] if self._last else 0.0

    def add(self, x: float, y: float) -> None:
        self._last = x, y
        self._keep(x, y)
        while len(self._buckets) > self._max_buckets:
            points, self._buckets = self._points(), {}
            self._width *= 2
            for point in points:
                self._keep(*point)

    def add_stretch(self, start: float, span: float, values: Column) -> None:
        """Spreads the values over the span, keeping each part's extremes."""
        width = math.ceil(len(values) / min(_PARTS_OF_A_STRETCH, 1 + span // self._width))
        for first in range(0, len(values), width):
            part = values[first : first + width]
            for index in sorted({int(part.argmin()), int(part.argmax())}):
                self.add(start + round(span * (first + index + 1) / (len(values) + 1)), float(part[index]))

    def restore(self, curve: Curve) -> None:
        for x, y in curve:
            self.add(x, float(y))

    def curve(self) -> Curve:
        return [(x, to_number(y)) for x, y in self._points()]

    def _keep(self, x: float, y: float) -> None:
        bucket = self._buckets.setdefault(int(x // self._width), {})
        if not math.isfinite(y):
            bucket.setdefault("non-finite", (x, y))
            return
        if y < bucket.setdefault("low", (x, y))[1]:
            bucket["low"] = x, y
        if y > bucket.setdefault("high", (x, y))[1]:
            bucket["high"] = x, y

    def _points(self) -> list[tuple[float, float]]:
        points = {point for bucket in self._buckets.values() for point in bucket.values()}
        return sorted(points | {self._last} if self._last else points)


def curve_in(curves: dict[str, ThinnedCurve], cap: int, name: str) -> ThinnedCurve | None:
    """None if the name is new and there is no room for it."""
    if name not in curves and len(curves) < cap:
        curves[name] = ThinnedCurve()
    return curves.get(name)
