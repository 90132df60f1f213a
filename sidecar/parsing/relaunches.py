"""Finds where a saved log starts again after a crash: a launch that is appended repeats the log's first line."""

import re
from collections.abc import Sequence

from sidecar.observations import Observation
from sidecar.observations.errors import Finding, Milestone
from sidecar.parsing.lines.block import Block
from sidecar.parsing.lines.ranks import rank_of

MIN_OPENING_CHARS = 20

_FIRST_LINE = re.compile(rb"[^\n]*\S[^\n]*")
_WITHOUT_DIGITS = re.compile(r"\D+")
_NO_OPENING = re.compile(r"Traceback|Error|(?i:loss|step|epoch|iter)")
"""Such a line recurs within one launch too."""


class RelaunchReader:
    def __init__(self) -> None:
        self._opening: bytes | None = None
        """The longest part of the first line that has no digits, and so no time. Empty if it is of no use."""
        self._crashed = False

    def read(self, block: Block, findings: Sequence[tuple[int, Observation]]) -> list[tuple[int, Observation]]:
        if self._opening is None and (first := _FIRST_LINE.search(block.data)):
            self._opening = _opening_of(first[0].decode())
        if not self._opening:
            return []
        crashes = [at for at, found in findings if isinstance(found, Finding) and found.traceback_origin == "top"]
        starts = [0, *crashes] if self._crashed else crashes
        launches: list[tuple[int, Observation]] = []
        for start, end in zip(starts, [*starts[1:], len(block.data)], strict=False):
            found = block.data.find(self._opening, start, end)
            self._crashed = found < 0
            if found >= 0:
                at = block.line_span(found)[0]
                launches.append((at, Milestone(source=block.source, line=block.line_number(at), means="launch")))
        return launches


def _opening_of(line: str) -> bytes:
    """Each rank prints its own first line, and may do so after another has crashed."""
    longest = max(_WITHOUT_DIGITS.findall(line), key=len, default="").strip()
    usable = len(longest) >= MIN_OPENING_CHARS and rank_of(line) is None and not _NO_OPENING.search(line)
    return longest.encode() if usable and any(map(str.isalpha, longest)) else b""
