"""The pass over a log's blocks that finds its error messages."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator

from msgspec.structs import replace

from sidecar.observations import Observation
from sidecar.observations.errors import Finding, Milestone
from sidecar.parsing.errors.line import LogLine
from sidecar.parsing.errors.messages import MessageReader
from sidecar.parsing.errors.repeats import Floods, in_bulk, repeated_over
from sidecar.parsing.errors.signatures import Signatures
from sidecar.parsing.lines.block import Block
from sidecar.parsing.lines.pasted import original_lines
from sidecar.parsing.lines.splitter import CUT_LINE_BYTES
from sidecar.rules.schema import Rule

MAX_CARRIED_CHARS = 2000
WINDOW_BYTES = 65536
"""A flood is counted in bulk from the window after the one in which it starts."""
FLOOD_OF_TRACEBACKS = 100
"""A log that has had this many is searched for repeats."""

Placed = tuple[int, Observation]


class FailureReader:
    """Finds failures in one log.

    The prefilter picks the lines that a rule may match, and only those go to the `MessageReader`, or every line
    while it follows a traceback. Two kinds of flood are counted instead: lines such as a kernel's asserts, which
    differ only in numbers (`Floods`), and whole tracebacks that say the same (`RepeatFinder`).
    """

    def __init__(self, signatures: Signatures, source: str, *, mask: Callable[[str], str], explain: bool) -> None:
        self._signatures, self._source = signatures, source
        self._mask, self._explain = mask, explain
        self._messages = MessageReader(signatures.chooser, explain=explain)
        self._floods = Floods()
        self._flooding = False
        self._last_block: Block | None = None
        self._carried: LogLine | None = None
        """The last message of a line that was cut for its length. It goes on in the next line."""

    def read(self, block: Block) -> list[Placed]:
        """Findings with the offset of the line that completed each, in order."""
        self._last_block = block
        found: list[Placed] = []
        for start, end in _windows(block.data, 0, len(block.data)):
            if self._messages.headers_read >= FLOOD_OF_TRACEBACKS and not self._explain:
                found += self._read_counting_repeats(block, start)
                break
            found += self._read_window(block, start, end)
        return list(in_bulk(found))

    def flush(self) -> list[Observation]:
        """What is still held, when the log ends or has gone quiet."""
        carried, self._carried = self._carried, None
        found = self._messages.read(carried, self._rules_for(carried.text)) if carried else []
        found += self._messages.flush()
        if self._last_block:
            line = self._last_block.line_number(len(self._last_block.data))
            found.append(Milestone(source=self._source, line=line, means="paused"))
        self._last_block = None
        return found

    def _read_counting_repeats(self, block: Block, at: int) -> list[Placed]:
        """Of the stretches with one gist, reads the first and the last. The first also counts for those between."""
        stretches = list(self._signatures.repeat_finder.stretches(block.data, at))
        last_start = {gist: start for start, _, gist in stretches}
        found: list[Placed] = []
        first_findings: dict[Hashable, range] = {}
        skipped: Counter[Hashable] = Counter()
        starts_afresh = self._between_errors
        for start, end, gist in stretches:
            if starts_afresh and gist in first_findings and start != last_start[gist]:
                skipped[gist] += 1
                continue
            new = [
                placed for window in _windows(block.data, start, end) for placed in self._read_window(block, *window)
            ]
            # The number in an exit status decides its kind, so such a stretch cannot stand for others.
            has_exit_status = any(isinstance(seen, Finding) and seen.exit_code is not None for _, seen in new)
            if gist and starts_afresh and self._between_errors and not has_exit_status:
                first_findings.setdefault(gist, range(len(found), len(found) + len(new)))
            found += new
            starts_afresh = self._between_errors
        for gist, repeats in skipped.items():
            for index in first_findings[gist]:
                offset, seen = found[index]
                if isinstance(seen, Finding):
                    found[index] = offset, replace(seen, count=seen.count * (1 + repeats))
        return found

    @property
    def _between_errors(self) -> bool:
        return self._messages.between_errors and not self._carried

    def _read_window(self, block: Block, start: int, end: int) -> Iterator[Placed]:
        flooding, self._flooding = self._flooding, False
        return self._read_flood(block, start, end) if flooding else self._read_lines(block, start, end)

    def _read_flood(self, block: Block, at: int, end: int) -> Iterator[Placed]:
        for size, lines, repeated in self._floods.runs(block.data[at:end]):
            if repeated:
                yield self._repeat(repeated, lines, block.line_span(at + size - 1)[0])
            else:
                yield from self._read_lines(block, at, at + size)
            at += size

    def _read_lines(self, block: Block, at: int, end: int) -> Iterator[Placed]:
        """Reads the candidates, and every line while a traceback is being followed."""
        data = block.data
        candidates = self._signatures.prefilter.candidates(data[at:end])
        first, benign = at, frozenset() if self._explain else self._signatures.benign_numbers
        upcoming = iter(sorted(start for start, numbers in candidates.items() if not numbers <= benign))
        while at < end:
            if not (self._messages.following or self._carried):
                at = next((first + start for start in upcoming if first + start >= at), end)
                if at == end:
                    return
            line = data[at : data.index(b"\n", at)]
            if repeated := self._floods.repeated(line):
                yield self._repeat(repeated, 1, at)
            else:
                rules = self._signatures.numbered(candidates.get(at - first, ()))
                for observation in self._read_line(line, block.line_number(at), rules):
                    yield at, observation
            at += len(line) + 1

    def _read_line(self, line: bytes, number: int, rules: list[Rule]) -> list[Observation]:
        text = line.decode(errors="replace")
        if self._carried:
            text, self._carried = self._carried.text + text, None
            rules = self._rules_for(text)
        pieces = original_lines(text)
        if len(line) >= CUT_LINE_BYTES and len(pieces[-1]) <= MAX_CARRIED_CHARS:
            self._carried = LogLine(self._source, number, pieces.pop(), self._mask)
        lines = [LogLine(self._source, number, piece, self._mask) for piece in pieces]
        found = [seen for piece in lines for seen in self._messages.read(piece, rules)]
        if found and all(isinstance(seen, Finding) and seen.counted for seen in found):
            self._floods.learn(line, [seen for seen in found if isinstance(seen, Finding)])
        return found

    def _rules_for(self, text: str) -> list[Rule]:
        return self._signatures.numbered(self._signatures.prefilter.candidates(f"{text}\n".encode()).get(0, ()))

    def _repeat(self, finding: Finding, lines: int, last_line_at: int) -> Placed:
        self._flooding = True
        return last_line_at, repeated_over(finding, finding.count * lines)


def _windows(data: bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
    while start < end:
        window_end = data.find(b"\n", start + WINDOW_BYTES, end) + 1 or end
        yield start, window_end
        start = window_end
