"""Reads back the notices and the verdict that `watch` left in a job's log."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from sidecar.model import Evidence, Kind
from sidecar.observations import Observation, SignalSeen
from sidecar.observations.errors import LoggedVerdict, Milestone
from sidecar.parsing.lines.block import Block

SIGTERM = 15
MAX_TEXT_CHARS = 2000

_KIND = "|".join(Kind)
_NOTICE = re.compile(rf"sidecar: (CRITICAL|resolved) ({_KIND}): (.*)")
_HEADLINE = re.compile(rf"sidecar: .* FAILED: ({_KIND})\b")
_ROW = re.compile(r"(?:sidecar: )?  (.{15})(.*)")
_FIELDS = {"What happened": "summary", "Why": "reason", "What to do": "advice"}


class OwnVerdictReader:
    """A notice or a verdict spans several lines. Each of them yields the whole as far as it is known."""

    def __init__(self) -> None:
        self._verdict: LoggedVerdict | None = None
        self._is_notice = False
        self._field: str | None = None
        """Which of the verdict's texts the next line goes on with."""

    def read(self, block: Block) -> list[tuple[int, Observation]]:
        return [
            (offset, observation)
            for offset, text in block.own_lines
            for observation in self._read_line(Evidence(block.source, block.line_number(offset), text))
        ]

    def _read_line(self, line: Evidence) -> Iterator[Observation]:
        text = line.text
        if text.startswith("sidecar: Stopping the job for "):
            self._verdict = None
            yield SignalSeen(number=SIGTERM)
        elif text.startswith("sidecar: watching "):
            self._verdict = None
            yield Milestone(source=line.source, line=line.line or 0, means="launch")
        elif notice := _NOTICE.match(text):
            resolved = notice[1] == "resolved"
            self._verdict = LoggedVerdict(kind=Kind(notice[2]), evidence=line, summary=notice[3], resolved=resolved)
            self._is_notice, self._field = True, "summary"
        elif headline := _HEADLINE.match(text):
            self._verdict = LoggedVerdict(kind=Kind(headline[1]), evidence=line)
            self._is_notice, self._field = False, None
        elif self._verdict and self._is_notice:
            self._go_on_with_notice(text)
        elif self._verdict and (row := _ROW.search(text)):
            if heading := row[1].strip():
                self._field = _FIELDS.get(heading)
            self._add(row[2])
        else:
            self._verdict = None
        if self._verdict:
            yield self._verdict

    def _go_on_with_notice(self, text: str) -> None:
        """A wrapped line goes on with the sentence above. The line after a critical notice is its advice."""
        _, margin, words = text.partition("sidecar: ")
        if margin:
            is_advice = self._field == "summary" and self._verdict is not None and not self._verdict.resolved
            if not is_advice:
                self._verdict = None
            self._field = "advice"
        self._add(words if margin else text)

    def _add(self, words: str) -> None:
        if self._verdict and self._field and len(known := getattr(self._verdict, self._field)) < MAX_TEXT_CHARS:
            self._verdict = replace(self._verdict, **{self._field: f"{known} {words.strip()}".strip()})
