"""Counts the lines of a flood in bulk: once one is recognised, those that differ only in numbers are repeats."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice

from msgspec.structs import replace

from sidecar.observations import Observation
from sidecar.observations.errors import Finding

MAX_SHAPES = 64
MAX_SHAPE_BYTES = 2000
_NUMBERS = b"0123456789-"
_REPEAT = -1
"""The `traceback_id` of repeats."""


def repeated_over(finding: Finding, count: int) -> Finding:
    return replace(finding, traceback_id=_REPEAT, count=count)


def in_bulk(found: Iterable[tuple[int, Observation]]) -> Iterator[tuple[int, Observation]]:
    """Joins each run of repeats into one finding, at the place of the last."""
    for is_repeat, group in groupby(found, lambda placed: getattr(placed[1], "traceback_id", None) == _REPEAT):
        run = list(group)
        if is_repeat:
            repeats = [finding for _, finding in run if isinstance(finding, Finding)]
            run = [(run[-1][0], repeated_over(repeats[-1], sum(finding.count for finding in repeats)))]
        yield from run


class Floods:
    def __init__(self) -> None:
        self._known: dict[bytes, Finding] = {}

    def learn(self, line: bytes, findings: list[Finding]) -> None:
        """Remembers a line that holds these messages of a flood and no other."""
        if len(line) > MAX_SHAPE_BYTES:
            return
        if len(self._known) >= MAX_SHAPES:
            self._known.clear()
        count = sum(finding.count for finding in findings)
        self._known[line.translate(None, _NUMBERS)] = repeated_over(findings[0], count)

    def repeated(self, line: bytes) -> Finding | None:
        return self._known.get(line.translate(None, _NUMBERS)) if self._known else None

    def runs(self, data: bytes) -> Iterator[tuple[int, int, Finding | None]]:
        """Cuts whole lines into runs: the size in bytes, the number of lines, and the finding that they repeat."""
        shapes = data.translate(None, _NUMBERS)
        first = shapes[: shapes.index(b"\n") + 1]
        count = len(shapes) // len(first)
        if (finding := self._known.get(first[:-1])) and shapes == first * count:
            yield len(data), count, finding
            return
        lines = iter(data.split(b"\n"))
        for finding, run in groupby(map(self._known.get, shapes.split(b"\n")[:-1])):
            count = len(list(run))
            yield sum(map(len, islice(lines, count))) + count, count, finding
