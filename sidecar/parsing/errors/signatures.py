"""The compiled rules, and the pass over a log's blocks that finds their messages."""

import zlib
from collections.abc import Callable, Iterable, Iterator

import msgspec

from sidecar import __version__
from sidecar.model import Role
from sidecar.observations import Observation
from sidecar.observations.errors import Finding, Milestone
from sidecar.parsing.errors.choice import Chooser, is_searched_for
from sidecar.parsing.errors.floods import Floods, in_bulk, repeated_over
from sidecar.parsing.errors.line import LogLine
from sidecar.parsing.errors.messages import STRUCTURE, MessageReader
from sidecar.parsing.errors.pasted import original_lines
from sidecar.parsing.lines.block import Block
from sidecar.parsing.lines.splitter import CUT_LINE_BYTES
from sidecar.parsing.prefilter import Index, Prefilter, build_index
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.rules.packs import RuleSet
from sidecar.rules.progress import ProgressRule
from sidecar.rules.schema import Rule

MAX_CARRIED_CHARS = 2000
WINDOW_BYTES = 65536
"""A flood is counted in bulk from the window after the one in which it starts."""
_CHECKSUM_BYTES = 4


class _Compiled(msgspec.Struct, frozen=True):
    made_from: str
    line_rules: list[Rule]
    other_rules: list[Rule]
    index: Index
    progress_rules: list[ProgressRule]


class Signatures:
    """The compiled rules, shared by all logs. `cached` is an earlier `serialized()`, used if it still fits."""

    def __init__(self, rules: RuleSet, cached: bytes | None = None) -> None:
        self.rules = rules
        made_from = f"{__version__} {rules.fingerprint} {STRUCTURE}"
        try:
            self._compiled = _restore(cached or b"", made_from)
            self.prefilter = Prefilter(self._compiled.index)
            self.from_cache = True
        except (ValueError, msgspec.DecodeError):
            line_rules = [rule for rule in rules.rules if is_searched_for(rule)]
            index = build_index([*(rule.patterns for rule in line_rules), [STRUCTURE]])
            other_rules = [rule for rule in rules.rules if not is_searched_for(rule)]
            progress_rules = [rule for rule in rules.built_in_progress_rules if rule.id not in rules.silenced]
            self._compiled = _Compiled(made_from, line_rules, other_rules, index, progress_rules)
            self.prefilter = Prefilter(index)
            self.from_cache = False
        self.excuses = frozenset(
            number
            for number, rule in enumerate(self._compiled.line_rules)
            if rule.role is Role.BENIGN and rule.means == "nothing"
        )
        """The numbers of the rules that cannot make a line worth reading by themselves."""
        self.progress_formats = ProgressFormats(self._compiled.progress_rules, rules.own_progress_formats)
        self.chooser = Chooser(self._compiled.line_rules + self._compiled.other_rules, rules.own_ids)

    def serialized(self) -> bytes:
        body = msgspec.msgpack.encode(self._compiled)
        return _checksum(body) + body

    def numbered(self, numbers: Iterable[int]) -> list[Rule]:
        """The rules behind the prefilter's numbers, in order of precedence."""
        rules = self._compiled.line_rules
        return [rules[number] for number in sorted(numbers) if number < len(rules)]


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES)


def _restore(cached: bytes, made_from: str) -> _Compiled:
    checksum, body = cached[:_CHECKSUM_BYTES], cached[_CHECKSUM_BYTES:]
    if checksum == _checksum(body):
        compiled = msgspec.msgpack.decode(body, type=_Compiled)
        if compiled.made_from == made_from:
            return compiled
    raise ValueError("the cache is damaged or stale")


class FailureReader:
    """Finds failures in one log."""

    def __init__(self, signatures: Signatures, source: str, *, mask: Callable[[str], str], explain: bool) -> None:
        self._signatures, self._source = signatures, source
        self._mask, self._explain = mask, explain
        self._messages = MessageReader(signatures.chooser, explain=explain)
        self._floods = Floods()
        self._flooding = False
        self._last_block: Block | None = None
        self._carried: LogLine | None = None

    def read(self, block: Block) -> list[tuple[int, Observation]]:
        """Findings with the offset of the line that completed each, in order."""
        self._last_block = block
        found: list[tuple[int, Observation]] = []
        end = 0
        while end < len(block.data):
            start, end = end, block.data.find(b"\n", end + WINDOW_BYTES) + 1 or len(block.data)
            flooding, self._flooding = self._flooding, False
            found += self._read_flood(block, start, end) if flooding else self._read_lines(block, start, end)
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

    def _read_flood(self, block: Block, at: int, end: int) -> Iterator[tuple[int, Observation]]:
        for size, lines, repeated in self._floods.runs(block.data[at:end]):
            if repeated:
                yield self._repeat(repeated, lines, block.line_span(at + size - 1)[0])
            else:
                yield from self._read_lines(block, at, at + size)
            at += size

    def _read_lines(self, block: Block, at: int, end: int) -> Iterator[tuple[int, Observation]]:
        """Reads the candidates, and every line while a traceback is being followed."""
        data = block.data
        candidates = self._signatures.prefilter.candidates(data[at:end])
        first, excuses = at, frozenset() if self._explain else self._signatures.excuses
        upcoming = iter(sorted(start for start, numbers in candidates.items() if not numbers <= excuses))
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

    def _repeat(self, finding: Finding, lines: int, last_line_at: int) -> tuple[int, Observation]:
        self._flooding = True
        return last_line_at, repeated_over(finding, finding.count * lines)
