"""What the run looked like on the way: thinned curves, and the log around each incident."""

import math
from collections.abc import Callable
from operator import itemgetter

from msgspec import Struct

from sidecar.job.steps import Step
from sidecar.model import Curve, History, Incident, Mark, Progress, to_number
from sidecar.observations.errors import MASK
from sidecar.observations.stretch import Column, Stretch
from sidecar.parsing.lines.block import Block

MAX_BUCKETS = 300
MAX_LOSS_CURVES = 8
MAX_RESOURCE_CURVES = 40
MAX_MARKS = 100
CONTEXT_LINES = 15
MAX_CONTEXT_LINE_CHARS = 300
_TAIL_BYTES = 16384
_MAX_TAILS = 64
_PARTS_OF_A_STRETCH = 64
_NO_STRETCH = Stretch()


class ThinnedCurve:
    """Keeps the lowest, the highest and the first non-finite value of each bucket, so thinning hides no spike."""

    def __init__(self) -> None:
        self._width = 1.0
        self._buckets: dict[int, dict[str, tuple[float, float]]] = {}
        self._last: tuple[float, float] | None = None

    @property
    def end(self) -> float:
        return self._last[0] if self._last else 0.0

    def add(self, x: float, y: float) -> None:
        self._last = x, y
        self._keep(x, y)
        while len(self._buckets) > MAX_BUCKETS:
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


class _ValidationCurve:
    """An evaluation may print a value for each batch. Only the last at each position is drawn."""

    def __init__(self) -> None:
        self._settled = ThinnedCurve()
        self._latest: tuple[float, float] | None = None

    def add(self, x: float, y: float) -> None:
        if self._latest and self._latest[0] != x:
            self._settled.add(*self._latest)
        self._latest = x, y

    def curve(self) -> Curve:
        if self._latest is None:
            return []
        points = [*self._settled.curve(), (self._latest[0], to_number(self._latest[1]))]
        return sorted(points, key=itemgetter(0))


class _Excerpt(Struct):
    source: str
    lines: list[str]
    lines_wanted: int


class HistoryRecorder:
    """Collects what the page shows, in bounded memory.

    The end of each log is kept unmasked, in memory only. When an incident is marked, the lines before it are copied
    from there, masked, and the lines after it are added as they arrive.
    """

    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self._losses: dict[str, ThinnedCurve] = {}
        self._validation_losses: dict[str, _ValidationCurve] = {}
        self._grad_norm, self._learning_rate = ThinnedCurve(), ThinnedCurve()
        self._resources: dict[str, ThinnedCurve] = {}
        self._position = 0.0
        self._marks: dict[int, tuple[float, float]] = {}
        self._excerpts: dict[int, _Excerpt] = {}
        self._tails: dict[str, bytes] = {}

    def add_step(self, step: Step, steps_total: int | None, progress: Progress) -> None:
        """Draws the values that `progress` now shows, so that a rank or a file that lags draws nothing old."""
        if step.training:
            self._add_training(step, steps_total, progress)
        for name, value in step.validation_losses.items():
            self._add_validation(name, max(0, self._position - _steps_behind(step)), value)

    def _add_training(self, step: Step, steps_total: int | None, progress: Progress) -> None:
        start, earlier = self._position, step.earlier or _NO_STRETCH
        if step.losses:  # a run that prints no steps is drawn against the number of its readings
            readings = 1 if earlier.losses is None else len(earlier.losses) + 1
            self._position = max(start, steps_total) if steps_total else start + readings
        end = max(self._position, steps_total or 0)
        if step.losses:
            main = _curve_in(self._losses, MAX_LOSS_CURVES, next(iter(step.losses)))
            if main and earlier.losses is not None:
                main.add_stretch(start, end - start, earlier.losses)
            for name, loss in progress.losses.items():
                if curve := _curve_in(self._losses, MAX_LOSS_CURVES, name):
                    curve.add(end, float(loss))
        for curve, before, own, shown in (
            (self._grad_norm, earlier.grad_norms, step.grad_norm, progress.grad_norm),
            (self._learning_rate, earlier.learning_rates, step.learning_rate, progress.learning_rate),
        ):
            if before is not None:
                curve.add_stretch(curve.end, max(0, end - curve.end), before)
            if own is not None and shown is not None:
                curve.add(end, float(shown))

    def _add_validation(self, name: str, position: float, value: float) -> None:
        if name in self._validation_losses or len(self._validation_losses) < MAX_LOSS_CURVES:
            self._validation_losses.setdefault(name, _ValidationCurve()).add(position, value)

    def add_resource(self, name: str, seconds: float, value: float | None) -> None:
        if value is not None and (curve := _curve_in(self._resources, MAX_RESOURCE_CURVES, name)):
            curve.add(round(seconds, 1), value)

    def add_block(self, block: Block) -> None:
        """Called before the block's incidents are marked."""
        for excerpt in self._excerpts.values():
            if excerpt.lines_wanted and excerpt.source == block.source:
                self._extend(excerpt, block.data)
        self._tails[block.source] = _last_whole_lines(self._tails.pop(block.source, b"")) + block.data
        if len(self._tails) > _MAX_TAILS:
            del self._tails[next(iter(self._tails))]

    def end_block(self, block: Block) -> None:
        self._tails[block.source] = _last_whole_lines(self._tails[block.source])

    def mark(self, incident: Incident, seconds: float, kept: set[int]) -> None:
        """Notes where a new incident fell. `kept` are the ids still in the ledger."""
        if len(self._marks) >= MAX_MARKS:
            self._marks = {id: mark for id, mark in self._marks.items() if id in kept}
            self._excerpts = {id: excerpt for id, excerpt in self._excerpts.items() if id in kept}
        self._marks[incident.id] = self._position, seconds
        if not self._tails:
            return
        evidence = next((line for line in incident.evidence if line.source in self._tails), None)
        source = evidence.source if evidence else next(reversed(self._tails))
        tail = self._tails[source]
        found = tail.find(_as_printed(evidence.text)) if evidence else -1
        start = len(tail) if found < 0 else tail.rfind(b"\n", 0, found) + 1
        before = _last_whole_lines(tail[:start]).split(b"\n")[-CONTEXT_LINES - 1 : -1]
        excerpt = self._excerpts[incident.id] = _Excerpt(source, self._shown(before), CONTEXT_LINES + 1)
        self._extend(excerpt, tail[start : start + _TAIL_BYTES * 2])

    def history(self) -> History:
        marks = {}
        for id, (position, seconds) in self._marks.items():
            excerpt = self._excerpts.get(id, _Excerpt("", [], 0))
            marks[id] = Mark(position, seconds, excerpt.source, tuple(excerpt.lines))
        return History(
            losses={name: series.curve() for name, series in self._losses.items()},
            validation_losses={name: series.curve() for name, series in self._validation_losses.items()},
            grad_norm=self._grad_norm.curve(),
            learning_rate=self._learning_rate.curve(),
            resources={name: series.curve() for name, series in self._resources.items()},
            marks=marks,
        )

    def restore(self, history: History) -> None:
        for name, curve in history.losses.items():
            if thinned := _curve_in(self._losses, MAX_LOSS_CURVES, name):
                thinned.restore(curve)
                self._position = max(self._position, thinned.end)
        for name, curve in history.validation_losses.items():
            for x, y in curve:
                self._add_validation(name, x, float(y))
        self._grad_norm.restore(history.grad_norm)
        self._learning_rate.restore(history.learning_rate)
        for name, curve in history.resources.items():
            for x, y in curve:
                self.add_resource(name, x, float(y))
        for id, mark in history.marks.items():
            self._marks[id] = mark.position, mark.seconds
            self._excerpts[id] = _Excerpt(mark.source, list(mark.log), 0)

    def _extend(self, excerpt: _Excerpt, data: bytes) -> None:
        lines = data.split(b"\n", excerpt.lines_wanted)[:-1]
        excerpt.lines += self._shown(lines)
        excerpt.lines_wanted -= len(lines)

    def _shown(self, lines: list[bytes]) -> list[str]:
        """Masks the lines together, since a private key takes several, and only then cuts them."""
        masked = self._redact(b"".join(line + b"\n" for line in lines).decode(errors="replace"))
        return [line[:MAX_CONTEXT_LINE_CHARS] for line in masked.split("\n")[:-1]]


def _last_whole_lines(data: bytes) -> bytes:
    """A line without its start could hold a secret without its name."""
    if len(data) <= _TAIL_BYTES:
        return data
    return data[data.index(b"\n", len(data) - _TAIL_BYTES - 1) + 1 :]


def _as_printed(evidence: str) -> bytes:
    """A stretch of the evidence that masking and cutting have left as it was in the log."""
    return max(evidence[:100].removeprefix("…").split(MASK), key=len).encode(errors="replace")


def _curve_in(curves: dict[str, ThinnedCurve], cap: int, name: str) -> ThinnedCurve | None:
    """None if the name is new and there is no room for it."""
    if name not in curves and len(curves) < cap:
        curves[name] = ThinnedCurve()
    return curves.get(name)


def _steps_behind(step: Step) -> float:
    """A metrics file's evaluation names the training step, or else the epoch, that it followed."""
    printed = step.printed
    if not step.late or step.training:
        return 0
    if printed.step is not None and step.number is not None:
        return max(0, step.number - printed.step)
    if printed.epoch is not None and step.epoch is not None and step.epoch > printed.epoch:
        return step.position * (step.epoch - printed.epoch) / (step.epoch + 1)
    return 0
