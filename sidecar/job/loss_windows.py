"""Cuts each curve of the main loss into windows, whose medians show its course without its noise."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from cachetools import FIFOCache

from sidecar.job.steps import Origin, Step
from sidecar.model import Evidence
from sidecar.observations import Observation
from sidecar.observations.stretch import Column, Stretch
from sidecar.parsing.names import as_epoch, words_of
from sidecar.rules.words import WORDS

MAX_CURVES = 64
MIN_WINDOW, MAX_WINDOW = 4, 512
WINDOW_SHARE = 32
"""A window holds one in this many of the readings since the curve began, or last jumped."""
JUMP_FACTOR = 1.25

# A preference loss (DPO) is printed beside `rewards/chosen`, and falls like any other.
_UNSUPERVISED_LINE = re.compile(r"(?i)reward(?!s?[/_](?:chosen|rejected|acc|margin))|episode|epsilon|timesteps|\bq.val")


class LossPoint(NamedTuple):
    """One reading of the loss."""

    loss: float
    position: int
    number: int | None
    epoch: int | float | None
    evidence: Evidence


class _WindowPart(NamedTuple):
    """Some of a window's readings: rows of the stretch that came with a step, or else the step's own."""

    step: Step
    rows: Sequence[int] | None
    position_before: int


class LossWindow(Observation, frozen=True, kw_only=True, eq=False):
    """Consecutive finite values of one curve, one for each step."""

    origin: Origin
    name: str
    stage: int
    size: int
    low: float
    level: float
    high: float
    """The lower quartile, the median and the upper quartile."""
    grad_norm: float | None
    """The median."""
    learning_rate: float | None
    """The highest."""
    position: int
    """Of its last reading."""
    may_rise: bool
    """The loss is of reinforcement learning or a GAN, or can be negative. Such a loss rises in healthy runs."""
    parts: list[_WindowPart]

    def points(self) -> list[LossPoint]:
        """Each reading with its place. This is slow: it is for wording an incident."""
        return [point for part in self.parts for point in _points_of(part, self.name)]

    def last_point(self) -> LossPoint:
        part = self.parts[-1]
        return next(_points_of(part._replace(rows=None if part.rows is None else part.rows[-1:]), self.name))


class LossWindows:
    """Makes the same windows whether a curve's values come one by one or in stretches.

    Windows grow with the curve, so that a long run costs little and is judged on its own scale. They start small
    again when the loss jumps, so that a jump is judged soon.
    """

    def __init__(self) -> None:
        self._curves: FIFOCache[tuple[Origin, str], _WindowedCurve] = FIFOCache(MAX_CURVES)
        self._lone_values: FIFOCache[Origin, _LoneValues] = FIFOCache(MAX_CURVES)

    def take(self, step: Step) -> list[LossWindow]:
        """The windows that the step completes."""
        if not step.training:
            return []
        name = step.main_loss or ""
        if name not in step.losses:
            if step.grad_norm is not None or step.learning_rate is not None:
                self._lone_values.setdefault(step.origin, _LoneValues()).take(step)
            return []
        curve = self._curves.get((step.origin, name))
        if curve is None or curve.stage != step.stage:
            lone_values = self._lone_values.setdefault(step.origin, _LoneValues())
            curve = self._curves[step.origin, name] = _WindowedCurve(step, name, lone_values)
        return curve.take(step)


@dataclass(slots=True)
class _LoneValues:
    """The latest values from lines or records that hold no loss. They count for the losses that follow."""

    grad_norm: float | None = None
    learning_rate: float | None = None

    def take(self, step: Step) -> None:
        self.grad_norm = self.grad_norm if step.grad_norm is None else step.grad_norm
        self.learning_rate = self.learning_rate if step.learning_rate is None else step.learning_rate


class _WindowedCurve:
    def __init__(self, step: Step, name: str, lone_values: _LoneValues) -> None:
        self.stage = step.stage
        self._origin, self._name, self._lone_values = step.origin, name, lone_values
        self._may_rise = is_unsupervised(step)
        self._last_step: tuple[float | None, int] = None, 0
        self._position = step.position
        self._size, self._since_jump = MIN_WINDOW, 0
        self._last_high = math.inf
        self._losses: list[float] = []
        self._norms: list[float] = []
        self._rates: list[float] = []
        self._parts: list[_WindowPart] = []

    def take(self, step: Step) -> list[LossWindow]:
        windows: list[LossWindow] = []
        earlier = step.earlier
        if earlier and earlier.losses is not None and self._name == next(iter(step.losses)):
            windows += self._take_stretch(step, earlier, earlier.losses)
        # A bar that is redrawn repeats its step, and so do ranks that print without a prefix.
        last, self._last_step = self._last_step, (step.printed.step, int(step.epoch or 0))
        loss = step.losses[self._name]
        if math.isfinite(loss) and (not step.numbered or self._last_step != last):
            self._losses.append(loss)
            self._parts.append(_WindowPart(step, None, self._position))
            lone = self._lone_values
            _add_finite(self._norms, lone.grad_norm if step.grad_norm is None else step.grad_norm)
            _add_finite(self._rates, lone.learning_rate if step.learning_rate is None else step.learning_rate)
            if len(self._losses) >= self._size:
                windows.append(self._close())
        self._position = step.position
        return windows

    def _take_stretch(self, step: Step, stretch: Stretch, losses: Column) -> Iterator[LossWindow]:
        if not math.isfinite(losses[0]):  # in a stretch, all values of a column are finite or none is
            return
        rows: Sequence[int] = range(len(losses))
        norms = stretch.lone_grad_norms if stretch.grad_norms is None else stretch.grad_norms
        rates, lone = stretch.learning_rates, self._lone_values
        if (steps := stretch.steps) is not None:
            is_new = steps != self._last_step[0]
            is_new[1:] = steps[1:] != steps[:-1]
            self._last_step = steps.item(-1), self._last_step[1]
            if len(new_rows := is_new.nonzero()[0]) < len(losses):
                rows = new_rows.tolist()
        norms, rates = _beside(rows, losses, norms), _beside(rows, losses, rates)
        values, start = losses if len(rows) == len(losses) else losses[rows], 0
        while start < len(rows):
            end = min(len(rows), start + self._size - len(self._losses))
            self._parts.append(_WindowPart(step, rows[start:end], self._position))
            self._losses += _finite_part(values, start, end, None)
            self._norms += _finite_part(norms, start, end, lone.grad_norm)
            self._rates += _finite_part(rates, start, end, lone.learning_rate)[-1:]
            if len(self._losses) == self._size:
                yield self._close()
            start = end

    def _close(self) -> LossWindow:
        losses, norms = sorted(self._losses), sorted(self._norms)
        size, last = len(losses), self._parts[-1]
        low, high = losses[size // 4], losses[-1 - size // 4]
        self._may_rise = self._may_rise or losses[0] < 0
        window = LossWindow(
            origin=self._origin,
            name=self._name,
            stage=self.stage,
            size=size,
            low=low,
            level=losses[(size - 1) // 2] / 2 + losses[size // 2] / 2,
            high=high,
            grad_norm=norms[(len(norms) - 1) // 2] if norms else None,
            learning_rate=max(self._rates, default=None),
            position=last.step.position if last.rows is None else _position_of(last, last.rows[-1]),
            may_rise=self._may_rise,
            parts=self._parts,
        )
        has_jumped = window.level > JUMP_FACTOR * self._last_high > 0 and low > self._last_high
        self._since_jump = 0 if has_jumped else self._since_jump + size
        self._size = min(MAX_WINDOW, max(MIN_WINDOW, self._since_jump // WINDOW_SHARE))
        self._last_high = high
        self._losses, self._norms, self._rates, self._parts = [], [], [], []
        return window


def is_unsupervised(step: Step) -> bool:
    """True if the names on the step's line are those of reinforcement learning or of a GAN."""
    words = {word for name in step.losses for word in words_of(name)}
    return not words.isdisjoint(WORDS.unsupervised) or _UNSUPERVISED_LINE.search(step.printed.text) is not None


def median_of(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _add_finite(values: list[float], value: float | None) -> None:
    if value is not None and math.isfinite(value):
        values.append(value)


def _beside(rows: Sequence[int], losses: Column, column: "Column | None") -> "Column | None":
    """A value for each of those rows of the losses, even if only some of their lines have one."""
    if column is None or len(column) == len(rows):
        return column
    return column[[row * len(column) // len(losses) for row in rows]]


def _finite_part(column: "Column | None", start: int, end: int, lone: float | None) -> list[float]:
    """In ascending order, since NumPy sorts far faster. With no column, the lone value stands for each row."""
    if column is None:
        return [lone] * (end - start) if lone is not None and math.isfinite(lone) else []
    part = column[start:end].copy()
    part.sort()
    values: list[float] = part.tolist()
    return values if math.isfinite(values[0]) else []


def _position_of(part: _WindowPart, row: int) -> int:
    """Losses that were printed without their steps are taken to be evenly spaced."""
    step, stretch = part.step, part.step.earlier or Stretch()
    if stretch.steps is not None and step.number is not None and math.isfinite(number := stretch.steps.item(row)):
        return step.position - step.number + int(number)
    count = 1 if stretch.losses is None else len(stretch.losses) + 1
    return part.position_before + round((step.position - part.position_before) * (row + 1) / count)


def _points_of(part: _WindowPart, name: str) -> Iterator[LossPoint]:
    step, stretch = part.step, part.step.earlier
    if part.rows is None or stretch is None or stretch.losses is None:
        yield LossPoint(step.losses[name], step.position, step.number, step.epoch, step.evidence)
        return
    for row in part.rows:
        loss, position, epoch = float(stretch.losses[row]), _position_of(part, row), step.epoch
        number = None if step.number is None else step.number - step.position + position
        if stretch.epochs is not None and math.isfinite(stretch.epochs[row]):
            epoch = as_epoch(float(stretch.epochs[row]))
        text = f"{name}={loss:g}" if number is None else f"step={number}, {name}={loss:g}"
        line, lines_back = step.printed.line, stretch.lines_back
        line = None if line is None or lines_back is None else line - lines_back.item(row)
        yield LossPoint(loss, position, number, epoch, Evidence(step.origin.source, line, text))
