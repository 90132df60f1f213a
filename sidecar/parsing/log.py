"""The parsers of one log."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

from sidecar.observations import Observation, Reading
from sidecar.observations.errors import Elaboration, Finding
from sidecar.parsing.errors.own_verdicts import OwnVerdictReader
from sidecar.parsing.errors.reader import FailureReader
from sidecar.parsing.errors.signatures import Signatures
from sidecar.parsing.lines.block import Block
from sidecar.parsing.lines.splitter import LineSplitter
from sidecar.parsing.progress.reader import ProgressReader
from sidecar.parsing.relaunches import RelaunchReader

QUOTED_CHARS = 80
"""Enough of an observation's text to find it again in its line."""

Placed = Sequence[tuple[int, Observation]]


class LogParser:
    def __init__(
        self, source: str, signatures: Signatures, *, live: bool, mask: Callable[[str], str], explain: bool
    ) -> None:
        self.lines = LineSplitter(source, mask)
        self.failures = FailureReader(signatures, source, mask=mask, explain=explain)
        self._saved_log_readers = None if live else (OwnVerdictReader(), RelaunchReader())
        self.progress = ProgressReader(source, signatures.progress_formats, explain=explain)

    def read_failures(self, block: Block) -> list[tuple[int, Observation]]:
        """The errors and milestones in the block. Only a saved log can hold our verdicts, or earlier launches."""
        findings = self.failures.read(block)
        if self._saved_log_readers:
            verdicts, relaunches = self._saved_log_readers
            if more := verdicts.read(block) + relaunches.read(block, findings):
                return sorted(findings + more, key=itemgetter(0))
        return findings

    @staticmethod
    def in_order(block: Block, readings: Placed, findings: Placed) -> list[Observation]:
        """An error glued to a progress bar came after it: the sort is stable, so on one line readings stay first."""
        placed = [*readings, *findings]
        if findings and readings:
            readings_in_line = Counter(at for at, _ in readings)
            pasted = {at for at, _ in findings if readings_in_line[at] > 1}
            if pasted:
                placed = [*_placed_in_line(block, readings, pasted), *_placed_in_line(block, findings, pasted)]
        return [observation for _, observation in sorted(placed, key=itemgetter(0))]


def _placed_in_line(block: Block, placed: Placed, lines: set[int]) -> Iterator[tuple[int, Observation]]:
    """Moves each observation on these lines, whose breaks were lost, to where its own text starts.

    The order among them stays. Only a traceback's exception can be placed for sure. Any other message goes to the
    line's end, so that no earlier step seems to follow it.
    """
    latest = 0
    for at, observation in placed:
        if at in lines:
            latest, end = max(latest, at), block.line_span(at)[1]
            if isinstance(observation, Reading):
                latest = max(latest, block.data.find(observation.text[:QUOTED_CHARS].encode(), latest, end))
            elif isinstance(observation, Finding) and observation.traceback_origin:
                message = (observation.fields or {}).get("message", "")
                found = block.data.find(message[:QUOTED_CHARS].encode(), latest, end)
                latest = found if message and found >= 0 else end
            elif not isinstance(observation, Elaboration):
                latest = end
            at = latest
        yield at, observation
