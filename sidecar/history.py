"""What the run looked like on the way: thinned curves, and the log around each incident."""

import math
from collections.abc import Callable

from msgspec import Struct

from sidecar.model import Curve, History, Incident, Mark, Number, to_number
from sidecar.observations.errors import MASK
from sidecar.observations.stretch import Column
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


class ThinnedCurve:
    """Keeps the lowest, the highest and the first non-finite value of each bucket, so thinning hides no spike."""

    def __init__(self) -> None:
        self._width = 1.0
        self._buckets: dict[int, dict[str, tuple[float, float]]] = {}
        self._last: tuple[float, float] | None = None

    def add(self, x: float, y: float) -> None:
        self._last = x, y
        self._keep(x, y)
        while len(self._buckets) > MAX_BUCKETS:
            points, self._buckets = self._points(), {}
            self._width *= 2
            for point in points:
                self._keep(*point)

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
        self._resources: dict[str, ThinnedCurve] = {}
        self._position = 0.0
        self._marks: dict[int, tuple[float, float]] = {}
        self._excerpts: dict[int, _Excerpt] = {}
        self._tails: dict[str, bytes] = {}

    def add_losses(self, steps_total: int | None, losses: dict[str, Number]) -> None:
        """A run that prints no steps is drawn against the number of its readings."""
        self._position = max(self._position, steps_total) if steps_total else self._position + 1
        for name, value in losses.items():
            _add(self._losses, MAX_LOSS_CURVES, name, self._position, float(value))

    def add_stretch(self, steps_total: int | None, name: str, losses: Column) -> None:
        """Spreads a stretch's losses over the steps since the last one drawn, keeping each part's extremes."""
        start, width = self._position, math.ceil(len(losses) / _PARTS_OF_A_STRETCH)
        span = max(0, steps_total - start) if steps_total else len(losses)
        for first in range(0, len(losses), width):
            part = losses[first : first + width]
            for index in sorted({int(part.argmin()), int(part.argmax())}):
                position = start + round(span * (first + index + 1) / (len(losses) + 1))
                _add(self._losses, MAX_LOSS_CURVES, name, position, float(part[index]))
        self._position = start if steps_total else start + span

    def add_resource(self, name: str, seconds: float, value: float | None) -> None:
        if value is not None:
            _add(self._resources, MAX_RESOURCE_CURVES, name, round(seconds, 1), value)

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
            resources={name: series.curve() for name, series in self._resources.items()},
            marks=marks,
        )

    def restore(self, history: History) -> None:
        for name, curve in history.losses.items():
            for x, y in curve:
                _add(self._losses, MAX_LOSS_CURVES, name, x, float(y))
                self._position = max(self._position, x)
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


def _add(curves: dict[str, ThinnedCurve], cap: int, name: str, x: float, y: float) -> None:
    if name not in curves and len(curves) < cap:
        curves[name] = ThinnedCurve()
    if name in curves:
        curves[name].add(x, y)
