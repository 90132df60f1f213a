"""Collects the curves, the place of each incident on them, and the log around it."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from sidecar.history.thinning import ThinnedCurve, curve_in
from sidecar.history.training import TrainingCurves
from sidecar.model import History, Incident, Mark
from sidecar.observations.errors import MASK
from sidecar.parsing.lines.block import Block

MAX_RESOURCE_CURVES = 40
MAX_MARKS = 100
CONTEXT_LINES = 15
MAX_CONTEXT_LINE_CHARS = 300
_TAIL_BYTES = 16384
_MAX_TAILS = 64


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
        self.training = TrainingCurves()
        self._resources: dict[str, ThinnedCurve] = {}
        self._marks: dict[int, tuple[float, float]] = {}
        self._excerpts: dict[int, _Excerpt] = {}
        self._tails: dict[str, bytes] = {}

    def add_resource(self, name: str, seconds: float, value: float | None) -> None:
        if value is not None and (curve := curve_in(self._resources, MAX_RESOURCE_CURVES, name)):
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
        """Notes where an incident that is new at `seconds` began. `kept` are the ids that the run still has."""
        if len(self._marks) >= MAX_MARKS:
            self._marks = {id: mark for id, mark in self._marks.items() if id in kept}
            self._excerpts = {id: excerpt for id, excerpt in self._excerpts.items() if id in kept}
        self._marks[incident.id] = self.training.onset_of(incident, seconds)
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

    def history(self, seconds: float) -> History:
        marks = {}
        for id, onset in self._marks.items():
            excerpt = self._excerpts.get(id, _Excerpt("", [], 0))
            marks[id] = Mark(*onset, excerpt.source, tuple(excerpt.lines))
        resources = {name: series.curve() for name, series in self._resources.items()}
        return replace(self.training.history(), resources=resources, marks=marks, seconds=round(seconds, 1))

    def restore(self, history: History) -> None:
        self.training.restore(history)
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
