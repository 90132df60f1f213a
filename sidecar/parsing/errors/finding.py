"""Turns a rule's match or a plain exception into a finding."""

import re

from msgspec.structs import replace

from sidecar.model import WARNING_ONLY_KINDS, Evidence, Incident, Kind, Role, Severity
from sidecar.observations.errors import OWN, SPECIFIC, VAGUE, Finding, Outlook
from sidecar.parsing.errors.exit_codes import decode_exit
from sidecar.parsing.errors.frames import Frame
from sidecar.parsing.errors.tracebacks import Raised
from sidecar.rules.patterns import GIVEN_FIELDS, fill, shortened
from sidecar.rules.schema import Rule

EVIDENCE_LEAD_CHARS = 200
IDENTITY_CHARS = 40

_OUTLOOKS: dict[Severity | None, Outlook] = {Severity.CRITICAL: "fatal", Severity.WARNING: "handled", None: "undecided"}
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\S*[\d/\\]\S*""")
# What a process raises when the one at the other end of a pipe, queue or socket has gone.
_LOST_PARTNER = re.compile(r"(?:BrokenPipe|Connection(?:Reset|Refused|Aborted)|EOF|Timeout)Error$|Empty$|socket\.")


def from_rule(rule: Rule, fields: dict[str, str], evidence: Evidence, rank: int | None, *, own: bool) -> Finding | None:
    """None if the rule reports an exit status that cannot be read."""
    kind, role, advice, exit_code = rule.kind or Kind.EXIT_ERROR, rule.role, rule.advice, None
    if rule.exit:
        if not (ending := decode_exit(fill(rule.exit, fields))):
            return None
        kind, advice, exit_code = ending.kind, advice or ending.advice, ending.code
        role = ending.role if role is Role.CAUSE else role
        fields = fields | {"outcome": ending.outcome}
    details = {name: _typed(value) for name, value in fields.items() if name not in GIVEN_FIELDS - {"site"}}
    named_rank = details.pop("rank", None)
    incident = Incident(
        kind=kind,
        severity=Severity.WARNING,
        role=role,
        summary=fill(rule.summary, fields),
        reason=fill(rule.reason, fields),
        advice=fill(advice, fields) or "Read the log around the line in the evidence.",
        count=max(1, evidence.text.count(rule.each)) if rule.each else 1,
        rank=named_rank if isinstance(named_rank, int) else rank,
        retryable=rule.retryable,
        details=details | {"rule": rule.id},
        evidence=(_from_the_message(evidence, fields.get("message", "")),),
    )
    return Finding(
        source=evidence.source,
        line=evidence.line,
        rule=rule.id,
        incident=incident,
        outlook="handled" if kind in WARNING_ONLY_KINDS else _OUTLOOKS[rule.severity],
        precedence=OWN if own else VAGUE if rule.fallback or rule.exit else SPECIFIC,
        explains=rule.explains,
        counted=bool(rule.each),
        exit_code=exit_code,
    )


def from_exception(raised: Raised | None, evidence: Evidence, rank: int | None) -> Finding:
    """Its `rule` leaves out names and numbers, so that the same error about another sample is a repeat."""
    raised = raised or Raised("an exception", "its message is missing from the log")
    incident = Incident(
        kind=Kind.EXCEPTION,
        severity=Severity.WARNING,
        role=Role.CONSEQUENCE if _LOST_PARTNER.search(raised.type) else Role.CAUSE,
        summary=fill("The job raised {error}.", {"error": shortened(str(raised))}),
        advice="Start at the innermost frame of your own code in the traceback. An unchanged retry will probably fail.",
        rank=rank,
        details={"exception": raised.type},
        evidence=(_from_the_message(evidence, raised.type),),
    )
    identity = f"{raised.type} {_PARTICULARS.sub('', raised.message[:200])[:IDENTITY_CHARS]}"
    return Finding(source=evidence.source, line=evidence.line, rule=identity, incident=incident, outlook="undecided")


def located(finding: Finding, frame: Frame | None) -> Finding:
    """The finding with the frame in its summary, in place of any that it named before."""
    if frame is None:
        return finding
    incident = finding.incident
    summary, evidence = incident.summary, incident.evidence
    if before := incident.details.get("frame"):
        summary, evidence = summary.removesuffix(f" At {before}."), evidence[:-1]
    incident = replace(
        incident,
        summary=f"{summary} At {frame.place}.",
        details=incident.details | {"frame": frame.place},
        evidence=(*evidence, replace(frame.evidence, text=frame.evidence.text.strip())),
    )
    return replace(finding, incident=incident)


def with_inner(finding: Finding, raised: Raised, evidence: Evidence) -> Finding:
    """The finding, with the exception that its message only wrapped."""
    incident = finding.incident
    summary = incident.summary.removesuffix(f" At {incident.details.get('frame')}.").removesuffix(".")
    details = {name: value for name, value in incident.details.items() if name != "frame"}
    incident = replace(
        incident,
        summary=summary + fill(": {error}.", {"error": shortened(str(raised))}),
        details=details | {"exception": raised.type},
        evidence=(incident.evidence[0], evidence),
    )
    return replace(finding, incident=incident)


def _typed(value: str) -> int | str:
    return int(value) if re.fullmatch(r"-?[0-9]{1,18}", value) else value


def _from_the_message(evidence: Evidence, message: str) -> Evidence:
    """Drops the start of a long line, so that the message itself survives the cap on evidence."""
    start = evidence.text.find(message[:20]) - EVIDENCE_LEAD_CHARS
    return replace(evidence, text="…" + evidence.text[start:] if start > 0 else evidence.text.strip())
