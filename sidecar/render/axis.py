"""Chooses a chart's range and its ticks, so that a few wild values do not flatten the rest."""

import math
from collections.abc import Iterable, Sequence

OFF_SCALE_FACTOR = 30
"""A value this many times larger than its curve's usual ones is off the scale."""
LOG_SCALE_RATIO = 15
"""Positive values that span more than this factor are drawn on a logarithmic scale."""
_SMALLEST_ON_LOG_SCALE = 1e-3
"""As a share of the curve's low values."""


class Axis:
    """Maps the values from `low` to `high` onto 0 to 100."""

    def __init__(self, low: float, high: float, *, log: bool = False, margins: tuple[int, int] = (0, 0)) -> None:
        """`margins` are left free at the two ends."""
        self.low, self.high, self.log = low, high, log
        self._start, self._length = margins[0], 100 - sum(margins)

    def __call__(self, value: float) -> float:
        """A value outside the range goes to its edge."""
        values = self.low, min(self.high, max(self.low, value)), self.high
        # Halves, because the difference of two huge losses can overflow.
        low, value, high = (math.log10(each) if self.log else each / 2 for each in values)
        return round(self._start + (value - low) / (high - low) * self._length, 2) if high > low else 50.0

    def ticks(self, unit: float = 1) -> list[float]:
        """Round multiples of `unit`, or else the ends."""
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            digits = (1, 2, 5) if len(powers) < 3 else (1, 3) if len(powers) == 3 else (1,)
            ticks = [float(f"{digit}e{power}") for power in powers[:: 1 + len(powers) // 7] for digit in digits]
        else:
            ticks = [tick * unit for tick in round_values(self.low / unit, self.high / unit, 4)]
        ticks = [tick for tick in ticks if self.low <= tick <= self.high]
        return ticks if len(ticks) > 1 else sorted({self.low, self.high})


def round_values(low: float, high: float, count: float, *, least_gap: float = 0) -> list[float]:
    """Up to about `count` evenly spaced round numbers in the range."""
    gap = max(least_gap, high / count - low / count)
    if not 1e-300 < gap < 1e300 or gap < abs(high) * 1e-9:
        return []
    power = 10.0 ** math.floor(math.log10(gap))
    gap = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= max(0.7 * gap, least_gap))
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]


def value_axis(curves: Iterable[Sequence[float]], *, from_zero: bool, room_below: int) -> Axis | None:
    """The axis for these curves' finite values. None if they have none."""
    values = [value for curve in curves if curve for value in (curve if from_zero else _on_scale(curve))]
    if not values:
        return None
    low, high = min(values), max(values)
    if from_zero:
        return Axis(min(0.0, low), high or 1.0, margins=(0, 8))
    return Axis(low, high, log=low > 0 and high > low * LOG_SCALE_RATIO, margins=(room_below, 4))


def _on_scale(values: Sequence[float]) -> list[float]:
    """What is usual is taken from the start of the curve, since a run may spend most of its steps exploded."""
    sizes = [abs(value) for value in values if value] or [0.0]
    usual = max(_quantile(sizes[: max(5, len(sizes) // 5)], 0.7), _quantile(sizes, 0.25))
    smallest = _quantile(sizes, 0.1) * _SMALLEST_ON_LOG_SCALE if min(values) > 0 else 0
    return [value for value in values if smallest <= abs(value) <= usual * OFF_SCALE_FACTOR]


def _quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1))]
