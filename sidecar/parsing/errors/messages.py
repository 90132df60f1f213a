"""Decides what one line means, given the rules that it may match and the traceback or crash that it is part of."""

import re
from collections.abc import Iterator, Sequence
from itertools import count

from msgspec.structs import replace

from sidecar.model import Evidence, Kind, Role
from sidecar.observations import Observation
from sidecar.observations.errors import VAGUE, Elaboration, Finding, Milestone
from sidecar.parsing.errors import tracebacks
from sidecar.parsing.errors.choice import Choice, Chooser
from sidecar.parsing.errors.crashes import NATIVE_HEADER, CrashTrace
from sidecar.parsing.errors.finding import from_exception, with_frame, with_inner
from sidecar.parsing.errors.frames import innermost
from sidecar.parsing.errors.tracebacks import Part, Raised, Traceback
from sidecar.parsing.lines.ranks import rank_of
from sidecar.rules.schema import Rule

MAX_OPEN_TRACEBACKS = 64
MAX_IDLE_LINES = 200

STRUCTURE = "|".join(
    [r'Traceback \(most recent|  File "|Error: |Exception: | \(local_rank: ', tracebacks.IGNORED, tracebacks.ASIDE]
)
"""Lines that matter here although no rule matches them."""

_OPENING = re.compile(f'(?P<ignored>{tracebacks.IGNORED})|(?P<aside>{tracebacks.ASIDE})|File "')
_FAILURE_TABLE_ROW = re.compile(r"\brank +: ([0-9]{1,6}) \(local_rank: ")
_FILLER = re.compile(r"Detected at|Node: |root error|Call Stacks|Message Summary|Traceback|terminated with|^\W*$")
_CRASHES = (Kind.SEGFAULT, Kind.NATIVE_ABORT)


class MessageReader:
    def __init__(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self._origins = count(1)
        self._lines_read = 0
        self._tracebacks: dict[int | None, tuple[Traceback, int]] = {}
        """By rank, each with the last time that it had a line."""
        self._crash: CrashTrace | None = None
        self._listed_rank: int | None = None

    @property
    def following(self) -> bool:
        """Whether the next line is wanted, whatever it holds."""
        return bool(self._tracebacks or self._crash)

    def read(self, evidence: Evidence, rules: Sequence[Rule]) -> list[Observation]:
        self._lines_read += 1
        found: list[Observation] = []
        if NATIVE_HEADER in evidence.text:
            self._crash = CrashTrace()
        elif header := tracebacks.HEADER.search(evidence.text):
            found += self._header_line(evidence, header.start(), rules)
        elif self._crash and self._crash.read(evidence):
            found += self._crash.elaborations()
        else:
            found += self._line(evidence, rules)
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
                yield from self._join(traceback, from_exception(None, traceback.frames[-1].evidence, rank))

    def _header_line(self, evidence: Evidence, column: int, rules: Sequence[Rule]) -> Iterator[Observation]:
        before = evidence.text[:column]
        if before and (rules or "Error" in before or "Exception" in before):
            yield from self._line(replace(evidence, text=before), rules)
        rank = rank_of(evidence.text)
        traceback, _ = self._tracebacks.get(rank, (None, 0))
        if traceback:
            traceback.follow_link(before)
        if not traceback or traceback.over or not traceback.expects_stack:
            traceback = Traceback(next(self._origins))
        traceback.handled |= bool(column) and self._chooser.is_handled(evidence.text)
        traceback.read(evidence)
        self._keep(rank, traceback)
        self._crash = None

    def _keep(self, rank: int | None, traceback: Traceback) -> None:
        if rank in self._tracebacks or len(self._tracebacks) < MAX_OPEN_TRACEBACKS:
            self._tracebacks[rank] = traceback, self._lines_read

    def _traceback_of(self, line: str, rank: int | None) -> Traceback | None:
        # A rank in an exception's own message is no prefix.
        owner = rank if rank in self._tracebacks else None
        traceback, _ = self._tracebacks.get(owner, (None, 0))
        if (opening := _OPENING.search(line)) and (opening.lastgroup or not traceback):
            owner = rank
            traceback = Traceback(next(self._origins), ignored=bool(opening["ignored"]), aside=bool(opening["aside"]))
        if traceback:
            self._keep(owner, traceback)
        return traceback

    def _line(self, evidence: Evidence, rules: Sequence[Rule]) -> Iterator[Observation]:
        rank = rank_of(evidence.text)
        traceback = self._traceback_of(evidence.text, rank)
        part = traceback.read(evidence) if traceback else Part.STRAY
        if part is Part.STACK:
            return
        if row := _FAILURE_TABLE_ROW.search(evidence.text):
            self._listed_rank = int(row[1])
        choice = self._chooser.choose(rules, evidence, rank, raised=part is Part.EXCEPTION)
        if traceback and traceback.raised and part is Part.EXCEPTION:
            # Logging swallows its own errors, but a full disk will not stop there.
            disk_full = choice.finding and choice.finding.kind is Kind.DISK_FULL
            if not choice.benign and (disk_full or not traceback.ignored):
                yield from self._exception_line(traceback, traceback.raised, choice, evidence, rank)
        elif traceback and traceback.finding and part is Part.MESSAGE and not _is_the_process_ending(choice.finding):
            yield from self._message_line(traceback, traceback.finding, choice, evidence)
        else:
            yield from self._lone_line(choice, evidence, rank)

    def _lone_line(self, choice: Choice, evidence: Evidence, rank: int | None) -> Iterator[Observation]:
        finding = choice.finding
        if not finding and not choice.benign and (raised := tracebacks.bare_exception(evidence.text)):
            finding = self._chooser.for_exception(evidence, rank).finding or from_exception(raised, evidence, rank)
        if finding:
            finding = replace(finding, traceback_id=next(self._origins))
            if not finding.counted and self._chooser.is_handled(evidence.text):
                finding = replace(finding, fatality="handled")
            if finding.exit_code is None and finding.kind in _CRASHES:
                self._crash = self._crash or CrashTrace()
                finding = self._crash.adopt(finding)
            elif finding.exit_code and self._listed_rank is not None:
                finding = replace(finding, rank=self._listed_rank)
                self._listed_rank = None
            yield finding
        if choice.milestone:
            yield Milestone(source=evidence.source, line=evidence.line or 0, means=choice.milestone)

    def _exception_line(
        self, traceback: Traceback, raised: Raised, choice: Choice, evidence: Evidence, rank: int | None
    ) -> Iterator[Observation]:
        finding = choice.finding
        if not finding or _is_plain(finding) or finding.specificity == VAGUE:
            closer = self._chooser.for_exception(
                evidence, rank, traceback.stack, aside=traceback.start == "other_thread"
            )
            if closer.benign:
                return
            traceback.handled |= closer.handled and traceback.start != "top"
            if closer.finding and (not finding or _is_plain(finding) or closer.finding.specificity != VAGUE):
                finding = closer.finding
        finding = finding or from_exception(raised, evidence, rank)
        lead = traceback.finding
        if lead and traceback.link == "nested" and _wraps(lead) and (_is_plain(finding) or _wraps(finding)):
            traceback.finding = with_frame(with_inner(lead, raised, evidence), innermost(traceback.frames))
            yield Elaboration(finding=traceback.finding)
        else:
            yield from self._join(traceback, finding)
        if finding.role is Role.WRAPPER:
            traceback.expect_inner()

    def _message_line(
        self, traceback: Traceback, lead: Finding, choice: Choice, evidence: Evidence
    ) -> Iterator[Observation]:
        raised, rank = traceback.raised, lead.rank
        finding = choice.finding
        if not (finding or choice.benign) and lead.kind is Kind.EXCEPTION:
            finding = self._chooser.for_exception(evidence, rank).finding
        if finding:
            if raised and _is_plain(lead) and _wraps(finding):
                finding = with_inner(finding, raised, lead.evidence[0])
            yield from self._join(traceback, finding)
        elif lead.role is Role.WRAPPER and (inner := tracebacks.bare_exception(evidence.text)):
            yield from self._join(traceback, from_exception(inner, evidence, rank))
        elif raised and _is_plain(lead) and raised.message.endswith(":") and not _FILLER.search(evidence.text):
            traceback.raised = Raised(raised.type, f"{raised.message} {evidence.text.strip().rstrip(':')}")
            fuller = from_exception(traceback.raised, evidence, rank)
            fuller = replace(lead, summary=fuller.summary, fields=fuller.fields, evidence=fuller.evidence)
            yield Elaboration(finding=with_frame(fuller, innermost(traceback.frames)))
        if choice.milestone:
            yield Milestone(source=evidence.source, line=evidence.line or 0, means=choice.milestone)

    def _join(self, traceback: Traceback, finding: Finding) -> Iterator[Observation]:
        """Adds a finding to a chain, in which the first specific message counts for most."""
        lead = traceback.finding
        supersedes = lead is not None and _supersedes(finding, lead, traceback.link)
        if lead and finding.kind is Kind.EXCEPTION and not supersedes:
            return
        if lead and supersedes and _is_plain(lead) and lead.evidence[0] not in finding.evidence:
            evidence = (*finding.evidence, lead.evidence[0])
            finding = replace(finding, evidence=evidence)
        if finding.role is not Role.WRAPPER and finding.exit_code is None:
            finding = with_frame(finding, innermost(traceback.frames))
        fatality = "handled" if traceback.handled else finding.fatality
        finding = replace(
            finding,
            traceback_id=traceback.origin,
            traceback_origin=traceback.start,
            fatality=fatality,
            supersedes=supersedes,
        )
        if not lead or supersedes or _wraps(finding):
            traceback.finding = finding
        yield finding


def _is_plain(finding: Finding) -> bool:
    return finding.kind is Kind.EXCEPTION and finding.role is not Role.WRAPPER


def _wraps(finding: Finding) -> bool:
    """A loader repeats its worker's exception below its own."""
    return finding.kind is Kind.DATALOADER_FAILURE


def _is_the_process_ending(finding: Finding | None) -> bool:
    if not finding:
        return False
    return finding.exit_code is not None or finding.counted or finding.kind in (*_CRASHES, Kind.TERMINATED)


def _supersedes(finding: Finding, lead: Finding, link: str | None) -> bool:
    new, old = finding, lead
    if old.role is Role.WRAPPER:
        return new.role is not Role.WRAPPER or finding.exit_code is not None
    if old.kind is not Kind.EXCEPTION or new.role is Role.WRAPPER or finding.fatality == "handled":
        return False
    if old.role is Role.CONSEQUENCE:
        return new.kind is not Kind.EXCEPTION or new.role is Role.CAUSE
    if new.kind is Kind.EXCEPTION:
        return link is None and "rule" not in old.details
    # A collective in a `finally` clause fails because of the exception being handled.
    return link != "handling" or (new.role is Role.CAUSE and new.kind is not Kind.COLLECTIVE_FAILURE)
