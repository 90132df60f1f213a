"""The parsers of one log."""

from collections.abc import Callable, Sequence
from operator import itemgetter

from sidecar.observations import Observation
from sidecar.parsing.errors.own_verdicts import OwnVerdictReader
from sidecar.parsing.errors.reader import FailureReader
from sidecar.parsing.errors.signatures import Signatures
from sidecar.parsing.lines.splitter import LineSplitter
from sidecar.parsing.progress.reader import ProgressReader

Placed = Sequence[tuple[int, Observation]]


class LogParser:
    def __init__(
        self, source: str, signatures: Signatures, *, live: bool, mask: Callable[[str], str], explain: bool
    ) -> None:
        self.lines = LineSplitter(source, mask)
        self.failures = FailureReader(signatures, source, mask=mask, explain=explain)
        self.own_verdicts = None if live else OwnVerdictReader()
        self.progress = ProgressReader(source, signatures.progress_formats, explain=explain)

    @staticmethod
    def in_order(readings: Placed, findings: Placed) -> list[Observation]:
        """An error glued to a progress bar came after it: the sort is stable, so on one line readings stay first."""
        return [observation for _, observation in sorted([*readings, *findings], key=itemgetter(0))]
