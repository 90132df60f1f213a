"""Counts what a log says over and over, without reading it each time: a flood of lines, or of whole tracebacks."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby, islice
from typing import NamedTuple

import re2
from msgspec.structs import replace

from sidecar.observations import Observation
from sidecar.observations.errors import Finding
from sidecar.rules.schema import Rule

MAX_SHAPES = 64
MAX_SHAPE_BYTES = 2000
_NUMBERS = b"0123456789-"
_REPEAT = -1
"""The `traceback_id` of repeats."""

MAX_STRETCH_BYTES = 65536
_RE2_MEMORY_BYTES = 32 << 20

# Each begins with plain text, which is searched for far faster than an alternation.
_OPENINGS = [
    re.compile(pattern)
    for pattern in (
        rb"Traceback \(most recent(?<!Original Traceback \(most recent)",
        rb"Exception (?:ignored|in thread) ",
        rb"exception was never retrieved",
        rb"--- Logging error",
    )
]
_CHAIN_LINKS = (b"During handling of", b"was the direct cause of", b"terminated with the following", b"RemoteTraceback")
_DIGITS = b"0123456789"
_NAMES_AND_NUMBERS = re.compile(rb"'[^'\n]*+'|\b[A-Za-z_]*+\d\w*+")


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
    """Once a line of a flood is recognised, those that differ from it only in numbers are repeats."""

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


class RepeatedSpan(NamedTuple):
    """A traceback with its chain, and the lines up to the next one."""

    start: int
    end: int
    gist: Hashable
    """Equal for stretches that hold the same errors. None if the stretch is too long to compare."""


class RepeatFinder:
    """Two stretches have one gist if they differ only in numbers and quoted names, and the same rules match both.

    The second condition keeps `status 503` apart from `status 404` if a rule tells the two apart.
    """

    def __init__(self, rules: Sequence[Rule]) -> None:
        options = re2.Options()
        options.never_nl, options.max_mem = True, _RE2_MEMORY_BYTES
        self._patterns = re2.Set.SearchSet(options)
        for pattern in {pattern for rule in rules for pattern in (*rule.patterns, rule.unless, rule.within) if pattern}:
            self._patterns.Add(f"(?m){pattern}")
        self._patterns.Compile()

    def stretches(self, data: bytes, start: int) -> Iterator[RepeatedSpan]:
        """Covers all of `data` from `start` on, which is the start of a line."""
        wordings: dict[bytes, bytes] = {}

        @cache
        def gist_of(text: bytes) -> Hashable:
            without_digits = text.translate(None, _DIGITS)  # far cheaper than the pattern, and often enough
            if without_digits not in wordings:
                wordings[without_digits] = _NAMES_AND_NUMBERS.sub(b"", text)
            return wordings[without_digits], frozenset(self._patterns.Match(text) or ())

        for end in _stretch_ends(data, start):
            yield RepeatedSpan(start, end, gist_of(data[start:end]) if end - start <= MAX_STRETCH_BYTES else None)
            start = end


def _stretch_ends(data: bytes, start: int) -> Iterator[int]:
    """An opening ends the stretch before it, unless that is only an opening so far, or announces more of its chain."""
    openings = sorted(found.start() for pattern in _OPENINGS for found in pattern.finditer(data, start))
    links = [link for link in _CHAIN_LINKS if link in data]
    for opening in openings:
        line_start = data.rfind(b"\n", start, opening) + 1
        if line_start > start:
            since_last = data[start:line_start]
            has_begun = b"File " in since_last or b".py" in since_last or b"Error" in since_last
            if has_begun and not (links and any(link in since_last for link in links)):
                yield line_start
            start = line_start
    yield len(data)
