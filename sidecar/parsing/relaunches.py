"""Finds where a saved log starts again after a crash: a launch that is appended repeats the log's first lines.

Where the log begins with its crash there are none, and only the same script failing in another way shows a launch.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from sidecar.observations import Observation
from sidecar.observations.errors import Finding, Milestone
from sidecar.parsing.lines.block import Block
from sidecar.parsing.lines.ranks import rank_of

OPENING_LINES = 5
MIN_OPENING_CHARS = 20

_LINE = re.compile(rb"(?m)^[^\S\n]*+\S[^\n]*")
_WITHOUT_DIGITS = re.compile(r"\D+")
_NO_OPENING = re.compile(r"Traceback|(?i:error|loss|step|epoch|iter)")
"""Such a line recurs within one launch too."""


class RelaunchReader:
    def __init__(self) -> None:
        self._openings: set[bytes] = set()
        """Of each of the first lines, the longest part that has no digits, and so no time."""
        self._lines_to_learn = OPENING_LINES
        self._crashed = False
        self._last_crash: Finding | None = None
        self._scheduler_reports = False

    def read(self, block: Block, findings: Sequence[tuple[int, Observation]]) -> list[tuple[int, Observation]]:
        """A scheduler that reports each launch's end tells them apart. Its report may be the log's first lines."""
        if self._scheduler_reports:
            return []
        reports = [at for at, found in findings if isinstance(found, Milestone) and found.means == "launch_ended"]
        self._scheduler_reports = bool(reports)
        return [(at, launch) for at, launch in self._launches(block, findings) if not reports or at < reports[0]]

    def _launches(self, block: Block, findings: Sequence[tuple[int, Observation]]) -> list[tuple[int, Observation]]:
        crashes = [at for at, found in findings if isinstance(found, Finding) and found.ends_a_process]
        if self._lines_to_learn:
            self._learn_openings(block, crashes)
        if not self._openings:
            return list(self._launches_of_the_script(findings))
        starts = [0, *crashes] if self._crashed else crashes
        launches: list[tuple[int, Observation]] = []
        for start, end in zip(starts, [*starts[1:], len(block.data)], strict=False):
            if start or crashes[:1] == [0]:  # what stands on the crash's own line too is a prefix of every line
                crash = block.data[slice(*block.line_span(start))]
                self._openings = {opening for opening in self._openings if opening not in crash}
            places = [at for opening in self._openings if (at := block.data.find(opening, start, end)) >= 0]
            self._crashed = not places
            if places:
                at = block.line_span(min(places))[0]
                launches.append((at, Milestone(source=block.source, line=block.line_number(at), means="launch")))
        return launches

    def _launches_of_the_script(self, findings: Sequence[tuple[int, Observation]]) -> Iterator[tuple[int, Milestone]]:
        """Ranks fail in the same way, and a later program that fails for want of this one's output is another file."""
        for at, found in findings:
            if isinstance(found, Finding) and found.script and found.rank is None:
                last, self._last_crash = self._last_crash, found
                is_another = last and last.rule != found.rule and last.traceback_id != found.traceback_id
                if last and is_another and last.script == found.script:
                    yield at - 1, Milestone(source=found.source, line=found.line or 0, means="launch")

    def _learn_openings(self, block: Block, crashes: Sequence[int]) -> None:
        traceback = block.data.find(b"Traceback (")
        ends = [*crashes, block.line_span(traceback)[0]] if traceback >= 0 else crashes
        lines = list(islice(_LINE.finditer(block.data, 0, min(ends, default=len(block.data))), self._lines_to_learn))
        self._openings.update(filter(None, (_opening_of(line[0].decode(errors="replace")) for line in lines)))
        self._lines_to_learn = 0 if ends else self._lines_to_learn - len(lines)


def _opening_of(line: str) -> bytes:
    """Each rank prints its own first lines, and may do so after another has crashed."""
    longest = max(_WITHOUT_DIGITS.findall(line), key=len, default="").strip()
    usable = len(longest) >= MIN_OPENING_CHARS and rank_of(line) is None and not _NO_OPENING.search(line)
    return longest.encode() if usable and any(map(str.isalpha, longest)) else b""
