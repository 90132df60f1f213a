"""Decides what one line means, given the rules that it may match and the traceback or crash that it is part of."""

import re
from collections.abc import Iterator, Sequence
from itertools import count

from msgspec.structs import replace

from sidecar.model import Kind, Role
from sidecar.observations import Ignored, Observation
from sidecar.observations.errors import VAGUE, Elaboration, FailedRank, Finding, LastError
from sidecar.parsing.errors import tracebacks
from sidecar.parsing.errors.choice import Choice, Chooser
from sidecar.parsing.errors.crashes import NATIVE_HEADER, CrashTrace
from sidecar.parsing.errors.finding import from_exception, with_frame, with_inner
from sidecar.parsing.errors.line import LogLine
from sidecar.parsing.errors.tracebacks import Part, Raised, Traceback
from sidecar.rules.schema import Rule

MAX_OPEN_TRACEBACKS = 64
MAX_IDLE_LINES = 200
HINT_LINES = 2
"""A hint this far below an exception is still taken as part of its message."""

STRUCTURE = "|".join(
    [
        r'Traceback \(most recent|  File "|Error: |Exception: | \(local_rank: |Root Cause \(first observed',
        "Last error:",
        tracebacks.IGNORED,
        tracebacks.OTHER_THREAD,
        tracebacks.HYDRA_JOB,
    ]
)
"""Lines that matter here although no rule matches them."""

_OPENING = re.compile(
    f'(?P<ignored>{tracebacks.IGNORED})|(?P<thread>{tracebacks.OTHER_THREAD})|(?P<hydra>{tracebacks.HYDRA_JOB})|File "'
)
_FAILURE_TABLE_ROW = re.compile(r"\brank +: ([0-9]{1,6}) \(local_rank: ")
_FIRST_FAILURE = "Root Cause (first observed failure)"
_TAGS = re.compile(r"^(?: *\d+: |\[\w+\]:|\([^()]* pid=[^()]*\) )+")
_FILLER = re.compile(r"Detected at|Node: |root error|Call Stacks|Message Summary|Traceback|terminated with|^\W*$")
_CRASHES = (Kind.SEGFAULT, Kind.NATIVE_ABORT)
_ENDINGS = (*_CRASHES, Kind.TERMINATED)


class MessageReader:
    """Turns a log's lines into findings.

    Ranks print at the same time, so one traceback is followed for each rank, and one crash report for the log. A
    line in a stack yields nothing, whatever it quotes. A traceback's exception yields a finding at once; later
    lines of its chain may supersede that finding, or elaborate it. Any other line stands alone.
    """

    def __init__(self, chooser: Chooser, *, explain: bool) -> None:
        self._chooser, self._explain = chooser, explain
        self.headers_read = 0
        self._ids = count(1)
        self._lines_read = 0
        self._tracebacks: dict[int | None, tuple[Traceback, int]] = {}
        """By rank, each with the value of `_lines_read` at its latest line."""
        self._crash: CrashTrace | None = None
        self._listed_rank: int | None = None
        """The rank of the entry being read in torchrun's table of failures."""
        self._lists_first_failure = False
        self._last_error_follows = False

    @property
    def following(self) -> bool:
        """Whether the next line is wanted, whatever it holds."""
        return bool(self._tracebacks or self._crash or self._last_error_follows)

    @property
    def between_errors(self) -> bool:
        """True if no traceback or crash report is half read."""
        return not self._crash and all(traceback.complete for traceback, _ in self._tracebacks.values())

    def read(self, line: LogLine, rules: Sequence[Rule]) -> list[Observation]:
        self._lines_read += 1
        found: list[Observation] = []
        if NATIVE_HEADER in line.text:
            self._crash = CrashTrace()
        elif header := tracebacks.HEADER.search(line.text):
            found += self._header_line(line, header.start(), rules)
        elif self._crash and self._crash.read(line):
            found += self._crash.elaborations()
        else:
            found += self._line(line, rules)
        if self._last_error_follows:
            found += _last_error(line)
        self._last_error_follows = line.text.rstrip().endswith("Last error:")
        if self._crash and self._crash.over:
            self._crash = None
        for rank, (traceback, last) in list(self._tracebacks.items()):
            if traceback.over or self._lines_read - last > MAX_IDLE_LINES:
                del self._tracebacks[rank]
        return found

    def flush(self) -> Iterator[Observation]:
        """Reports the tracebacks that the log ends in the middle of."""
        for rank, (traceback, last) in self._tracebacks.items():
            if traceback.cut_short and traceback.frames and last == self._lines_read and not traceback.ignored:
                traceback.cut_short = False
                yield from self._join(traceback, replace(from_exception(None, traceback.frames[-1].line), rank=rank))

    def _header_line(self, line: LogLine, column: int, rules: Sequence[Rule]) -> Iterator[Observation]:
        before = line.text[:column]
        if before and (rules or "Error" in before or "Exception" in before):
            yield from self._line(line.with_text(before), rules)
        self.headers_read += 1
        rank = line.rank
        traceback, _ = self._tracebacks.get(rank, (None, 0))
        if traceback:
            traceback.follow_link(before)
        if not traceback or traceback.over or not traceback.expects_stack:
            traceback = Traceback(next(self._ids))
        traceback.handled |= bool(column) and self._chooser.is_handled(line)
        traceback.read(line)
        self._keep(rank, traceback)
        self._crash = None

    def _keep(self, rank: int | None, traceback: Traceback) -> None:
        if rank in self._tracebacks or len(self._tracebacks) < MAX_OPEN_TRACEBACKS:
            self._tracebacks[rank] = traceback, self._lines_read

    def _traceback_of(self, line: LogLine) -> Traceback | None:
        # A rank in an exception's own message is no prefix.
        owner = line.rank if line.rank in self._tracebacks else None
        traceback, _ = self._tracebacks.get(owner, (None, 0))
        if (opening := _OPENING.search(line.text)) and (opening.lastgroup or not traceback):
            owner = line.rank
            traceback = Traceback(
                next(self._ids),
                ignored=bool(opening["ignored"]),
                other_thread=bool(opening["thread"]),
                hydra=bool(opening["hydra"]),
            )
        if traceback:
            self._keep(owner, traceback)
        return traceback

    def _line(self, line: LogLine, rules: Sequence[Rule]) -> Iterator[Observation]:
        traceback = self._traceback_of(line)
        part = traceback.read(line) if traceback else Part.STRAY
        if part is Part.STACK:
            return
        if row := _FAILURE_TABLE_ROW.search(line.text):
            self._listed_rank = int(row[1])
            if self._lists_first_failure:
                yield FailedRank(source=line.source, rank=self._listed_rank)
            self._lists_first_failure = False
        self._lists_first_failure |= _FIRST_FAILURE in line.text
        choice = self._chooser.choose(rules, line, raised=part is Part.EXCEPTION)
        if choice.benign:
            yield from self._ignored(line, choice.benign)
        if choice.logs_traceback:
            self._keep(line.rank, Traceback(next(self._ids), ignored=True))
        elif traceback and traceback.raised and part is Part.EXCEPTION:
            # Logging swallows its own errors, but a full disk will not stop there.
            disk_full = choice.finding and choice.finding.kind is Kind.DISK_FULL
            if not choice.benign and (disk_full or not traceback.ignored):
                yield from self._exception_line(traceback, traceback.raised, choice, line)
        elif traceback and traceback.finding and part is Part.MESSAGE and not _stands_alone(choice.finding):
            yield from self._message_line(traceback, traceback.finding, choice, line)
        else:
            yield from self._lone_line(choice, line)

    def _ignored(self, line: LogLine, rule: Rule) -> Iterator[Ignored]:
        if self._explain:
            why = rule.reason or "this message is known to be harmless"
            yield Ignored(source=line.source, line=line.number, text=line.evidence.text, rule=rule.id, why=why)

    def _lone_line(self, choice: Choice, line: LogLine) -> Iterator[Observation]:
        finding = choice.finding
        if not finding and not choice.benign and (raised := tracebacks.bare_exception(line)):
            finding = self._chooser.for_exception(line).finding or from_exception(raised, line)
        if finding:
            finding = replace(self._chooser.advised(finding, line), traceback_id=next(self._ids))
            if not finding.counted and self._chooser.is_handled(line):
                finding = replace(finding, fatality="handled")
            if finding.exit_code is None and finding.kind in _CRASHES:
                self._crash = self._crash or CrashTrace()
                finding = self._crash.adopt(finding)
            elif finding.exit_code and self._listed_rank is not None:
                finding = replace(finding, rank=self._listed_rank)
                self._listed_rank = None
            yield finding
        if choice.milestone:
            yield choice.milestone

    def _exception_line(
        self, traceback: Traceback, raised: Raised, choice: Choice, line: LogLine
    ) -> Iterator[Observation]:
        finding = choice.finding
        if not finding or _is_plain(finding) or finding.specificity == VAGUE:
            by_stack = self._chooser.for_exception(
                line, traceback.stack, other_thread=traceback.origin == "other_thread"
            )
            if by_stack.benign:
                yield from self._ignored(line, by_stack.benign)
                if traceback.finding and _is_plain(traceback.finding):  # the chain so far only led to this
                    yield replace(traceback.finding, fatality="handled", quiet=True, supersedes=True)
                    traceback.finding = None
                return
            traceback.handled |= by_stack.handled and traceback.origin != "top"
            if by_stack.finding and (not finding or _is_plain(finding) or by_stack.finding.specificity != VAGUE):
                finding = by_stack.finding
        finding = self._chooser.advised(finding or from_exception(raised, line), line, traceback.stack)
        lead = traceback.finding
        if lead and traceback.link == "nested" and _wraps(lead) and (_is_plain(finding) or _wraps(finding)):
            traceback.finding = with_frame(with_inner(lead, raised, line.evidence), traceback.frame)
            yield Elaboration(finding=traceback.finding)
        else:
            yield from self._join(traceback, finding)
        if finding.role is Role.WRAPPER:
            traceback.expect_inner()

    def _message_line(
        self, traceback: Traceback, lead: Finding, choice: Choice, line: LogLine
    ) -> Iterator[Observation]:
        raised = traceback.raised
        line.rank = lead.rank  # only the first line of a message has the rank in front
        finding = choice.finding
        if not (finding or choice.benign) and lead.kind is Kind.EXCEPTION:
            finding = self._chooser.for_exception(line).finding
        if finding:
            finding = self._chooser.advised(finding, line, traceback.stack)
            if raised and _is_plain(lead) and _wraps(finding):
                finding = with_inner(finding, raised, lead.evidence[0])
            yield from self._join(traceback, finding)
        elif lead.role is Role.WRAPPER and (inner := tracebacks.bare_exception(line)):
            yield from self._join(traceback, self._chooser.advised(from_exception(inner, line), line, traceback.stack))
        elif raised and _is_plain(lead) and raised.message.endswith(":") and not _FILLER.search(line.text):
            traceback.raised = Raised(raised.type, f"{raised.message} {line.evidence.text.strip().rstrip(':')}")
            fuller = from_exception(traceback.raised, line)
            fields = (lead.fields or {}) | (fuller.fields or {})
            traceback.finding = with_frame(replace(lead, fields=fields, evidence=fuller.evidence), traceback.frame)
            yield Elaboration(finding=traceback.finding)
        elif _is_plain(lead) and traceback.message_lines <= HINT_LINES and not lead.has_advice_for_case:
            advised = self._chooser.advised(lead, line)
            if advised.has_advice_for_case:
                traceback.finding = advised
                yield Elaboration(finding=advised)
        if choice.milestone:
            yield choice.milestone

    def _join(self, traceback: Traceback, finding: Finding) -> Iterator[Observation]:
        """Adds a finding to a chain, in which the first specific message counts for most."""
        lead = traceback.finding
        supersedes = lead is not None and _supersedes(finding, lead, traceback.link)
        if lead and not supersedes and not lead.frame_is_own and traceback.frame and traceback.frame.own:
            traceback.finding = with_frame(lead, traceback.frame)
            yield Elaboration(finding=traceback.finding)
        if lead and finding.kind is Kind.EXCEPTION and not supersedes:
            if traceback.finding and traceback.origin == "top" != lead.traceback_origin:
                traceback.finding = replace(traceback.finding, traceback_origin="top")
                yield Elaboration(finding=traceback.finding)
            return
        if lead and supersedes and _is_plain(lead) and lead.evidence[0] not in finding.evidence:
            evidence = (*finding.evidence, lead.evidence[0])
            finding = replace(finding, evidence=evidence)
        if finding.role is not Role.WRAPPER and finding.exit_code is None:
            finding = with_frame(finding, traceback.frame)
        fatality = "handled" if traceback.handled else finding.fatality
        finding = replace(
            finding,
            rank=traceback.spawned_rank if finding.rank is None else finding.rank,
            traceback_id=traceback.id,
            traceback_origin=traceback.origin,
            script=traceback.script,
            precedes_flush=traceback.precedes_flush,
            fatality=fatality,
            supersedes=supersedes,
        )
        if not lead or supersedes or _wraps(finding):
            traceback.finding = finding
        yield finding


def _last_error(line: LogLine) -> Iterator[LastError]:
    text = _TAGS.sub("", line.evidence.text).strip()
    if text and not text.startswith("Exception raised from"):  # which follows at once if NCCL has nothing to add
        yield LastError(text=text, evidence=line.stripped_evidence)


def _is_plain(finding: Finding) -> bool:
    return finding.kind is Kind.EXCEPTION and finding.role is not Role.WRAPPER


def _wraps(finding: Finding) -> bool:
    """A loader repeats its worker's exception below its own."""
    return finding.kind is Kind.DATALOADER_FAILURE


def _stands_alone(finding: Finding | None) -> bool:
    """True for what is never part of an exception's message: a process's end, or another rank's timeout."""
    if not finding:
        return False
    return finding.exit_code is not None or finding.counted or finding.waited or finding.kind in _ENDINGS


def _supersedes(new: Finding, old: Finding, link: str | None) -> bool:
    """Whether a later finding of a chain replaces the one that has led it so far."""
    if old.role is Role.WRAPPER:
        return new.role is not Role.WRAPPER or new.exit_code is not None
    if old.kind is not Kind.EXCEPTION or new.role is Role.WRAPPER or new.fatality == "handled":
        return False
    if old.role is Role.CONSEQUENCE:
        return new.kind is not Kind.EXCEPTION or new.role is Role.CAUSE
    if new.kind is Kind.EXCEPTION:
        return link is None and "rule" not in old.details
    # A collective in a `finally` clause fails because of the exception being handled.
    return link != "handling" or (new.role is Role.CAUSE and new.kind is not Kind.COLLECTIVE_FAILURE)
