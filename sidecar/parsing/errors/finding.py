"""Makes a finding of a rule's match or a plain exception, and sentences of a finding."""

import re
from typing import Any

from msgspec.structs import replace

from sidecar.model import WARNING_ONLY_KINDS, Evidence, Incident, Kind, Role, Severity
from sidecar.observations import KILLED
from sidecar.observations.errors import OWN, SPECIFIC, VAGUE, Fatality, Finding, Stage
from sidecar.parsing.errors.exit_codes import decode_exit
from sidecar.parsing.errors.frames import PrintedFrame
from sidecar.parsing.errors.line import LogLine
from sidecar.parsing.errors.tracebacks import Raised
from sidecar.rules.patterns import GIVEN_FIELDS, fill
from sidecar.rules.schema import Rule
from sidecar.rules.xids import XIDS, Gravity

MAX_FIELD_CHARS = 200
EVIDENCE_LEAD_CHARS = 200
IDENTITY_CHARS = 40

_FATALITIES: dict[Severity | None, Fatality] = {
    Severity.CRITICAL: "fatal",
    Severity.WARNING: "handled",
    None: "undecided",
}
_XID_KINDS = {
    Gravity.APPLICATION: Kind.CUDA_ERROR,
    Gravity.SUSPECT: Kind.GPU_HARDWARE,
    Gravity.FATAL: Kind.GPU_HARDWARE,
}
_NOT_DETAILS = frozenset({*GIVEN_FIELDS, "rank"}) - {"site"}
_BUILD_FOLDERS = re.compile(r"(?<![\w/\\.:])(?:[A-Z]:)?(?:[\w.+-]*[/\\])+(?=[\w.+-]+\.(?:cuh?|cc|cpp|h|hpp|c)[\":,])")
_NOT_THE_USERS_DOING = (Kind.TERMINATED, Kind.COLLECTIVE_FAILURE)
"""For these kinds, a library's frame tells nothing."""
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\S*[\d/\\]\S*""")
# What a process raises when the one at the other end of a pipe, queue or socket has gone.
_LOST_PARTNER = re.compile(r"(?:BrokenPipe|Connection(?:Reset|Refused|Aborted)|EOF|Timeout)Error$|Empty$|socket\.")


def word_finding(finding: Finding, stage: Stage | None = None) -> Incident:
    """The incident that the finding would make by itself. Only here are its fields cut and put into sentences."""
    summary, reason, advice = finding.summary, finding.reason, finding.advice
    details, evidence = finding.details, finding.evidence
    if stage:
        advice = finding.advice_by_stage.get(stage, advice)
    if finding.fields is not None:
        fields = {name: _shortened(value) for name, value in finding.fields.items()}
        summary, reason, advice = fill(summary, fields), fill(reason, fields), fill(advice, fields)
        details = {name: _typed(value) for name, value in fields.items() if name not in _NOT_DETAILS} | details
    for inner in finding.inner_exceptions:
        summary = summary.removesuffix(".") + fill(": {error}.", {"error": _shortened(inner)})
    if finding.frame:
        at = "Noticed at" if finding.asynchronous else "At"
        summary, details = f"{summary} {at} {finding.frame}.", details | {"frame": finding.frame}
    if finding.frame_evidence:
        evidence += (finding.frame_evidence,)
    return Incident(
        kind=finding.kind,
        severity=Severity.CRITICAL if finding.fatality == "fatal" else Severity.WARNING,
        role=finding.role,
        summary=summary.replace("….", "…"),
        reason=reason,
        advice=advice,
        count=finding.count,
        rank=finding.rank,
        retryable=finding.retryable,
        details=details,
        evidence=evidence,
    )


def finding_from_incident(incident: Incident, **fields: Any) -> Finding:
    """A finding with the incident's very words. `fields` are the Finding's own, and replace what the incident gives."""
    first = incident.evidence[0] if incident.evidence else Evidence("", None, "")
    finding = Finding(
        source=first.source,
        line=first.line,
        rule=incident.details.get("rule", ""),
        kind=incident.kind,
        role=incident.role,
        rank=incident.rank,
        count=incident.count,
        retryable=incident.retryable,
        evidence=incident.evidence,
        fatality="fatal" if incident.severity is Severity.CRITICAL else "undecided",
        summary=incident.summary,
        reason=incident.reason,
        advice=incident.advice,
        details=incident.details,
    )
    return replace(finding, **fields)


def from_rule(rule: Rule, spans: dict[str, tuple[int, int]], line: LogLine, *, own: bool) -> Finding | None:
    """None if the rule reports an exit status that cannot be read, or an Xid of another kind."""
    printed = {name: line.text[start:end].strip() for name, (start, end) in spans.items()}
    fields = {name: line.masked_part(start, end).strip() for name, (start, end) in spans.items()}
    kind, role, advice, exit_code = rule.kind or Kind.EXIT_ERROR, rule.role, rule.advice, None
    if rule.exit:
        if not (ending := decode_exit(fill(rule.exit, printed))):
            return None
        kind, advice, exit_code = ending.kind, advice or ending.advice, ending.code
        role = ending.role if role is Role.CAUSE else role
        fields["outcome"] = ending.outcome
    if rule.xid:
        code = fill(rule.xid, fields)
        fault = XIDS.get(int(code)) if code.isdecimal() and len(code) < 5 else None
        if fault is None or _XID_KINDS.get(fault.gravity) is not kind:
            return None
        advice, fields = advice or fault.advice, fields | {"outcome": fault.what}
    named_rank = _typed(printed.get("rank", ""))
    return Finding(
        source=line.source,
        line=line.number,
        rule=rule.id,
        kind=kind,
        role=role,
        rank=named_rank if isinstance(named_rank, int) else line.rank,
        count=max(1, line.text.count(rule.each)) if rule.each else 1,
        retryable=rule.retryable,
        evidence=(_from_the_message(line.evidence, fields.get("message", "")),),
        fatality="handled" if kind in WARNING_ONLY_KINDS else _FATALITIES[rule.severity],
        specificity=OWN if own else VAGUE if rule.fallback or rule.exit else SPECIFIC,
        explains=rule.explains,
        asynchronous=rule.asynchronous or kind is Kind.DEVICE_ASSERT,
        quiet=rule.quiet,
        waited=rule.waited,
        counted=bool(rule.each),
        exit_code=exit_code,
        only_sigkill=rule.only_sigkill or exit_code == KILLED,
        lasting=rule.lasting or kind is Kind.DISK_FULL,
        summary=rule.summary,
        reason=rule.reason,
        advice=advice,
        fields=fields,
        details={"rule": rule.id},
    )


def from_exception(raised: Raised | None, line: LogLine) -> Finding:
    """The finding's `rule` leaves out names and numbers, so that the same error about another sample is a repeat."""
    raised = raised or Raised("an exception", "its message is missing from the log")
    return Finding(
        source=line.source,
        line=line.number,
        rule=f"{raised.type} {_PARTICULARS.sub('', raised.message[:MAX_FIELD_CHARS])[:IDENTITY_CHARS]}",
        kind=Kind.EXCEPTION,
        role=Role.CONSEQUENCE if _LOST_PARTNER.search(raised.type) else Role.CAUSE,
        rank=line.rank,
        evidence=(_from_the_message(line.evidence, raised.type),),
        fatality="undecided",
        summary="The job raised {message}.",
        fields={"message": str(raised)},
        details={"exception": raised.type},
    )


def with_frame(finding: Finding, frame: PrintedFrame | None) -> Finding:
    if frame is None or (finding.kind in _NOT_THE_USERS_DOING and not frame.own):
        return finding
    is_own = frame.own and not frame.native
    return replace(finding, frame=frame.place, frame_evidence=frame.line.stripped_evidence, frame_is_own=is_own)


def with_inner(finding: Finding, raised: Raised, evidence: Evidence) -> Finding:
    """The finding, with the exception that its message only wrapped."""
    return replace(
        finding,
        inner_exceptions=(*finding.inner_exceptions, str(raised)),
        details=finding.details | {"exception": raised.type},
        evidence=(finding.evidence[0], evidence),
        frame=None,
        frame_evidence=None,
        frame_is_own=False,
    )


def _shortened(text: str) -> str:
    """Drops the folders in which a library was built, and cuts what is still too long at the end of a word."""
    text = _BUILD_FOLDERS.sub("", " ".join(text[: 4 * MAX_FIELD_CHARS].split()))
    if len(text) <= MAX_FIELD_CHARS:
        return text
    space = text.rfind(" ", MAX_FIELD_CHARS * 3 // 4, MAX_FIELD_CHARS)
    return text[: space if space > 0 else MAX_FIELD_CHARS - 1].rstrip(".,") + "…"


def _typed(value: str) -> int | str:
    return int(value) if re.fullmatch(r"-?[0-9]{1,18}", value) else value


def _from_the_message(evidence: Evidence, message: str) -> Evidence:
    """Drops the start of a long line, so that the message itself survives the cap on evidence."""
    start = evidence.text.find(message[:20]) - EVIDENCE_LEAD_CHARS
    return replace(evidence, text="…" + evidence.text[start:] if start > 0 else evidence.text.strip())
