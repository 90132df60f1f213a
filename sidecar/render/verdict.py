"""The verdict in words: what happened, why we think so, what to do next, and the evidence."""

import re
import textwrap
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from sidecar.incidents.resume import without_resume_advice
from sidecar.model import Incident, JobReport, Report
from sidecar.render import words
from sidecar.render.style import Style

MAX_OTHER_INCIDENTS = 4
MAX_EVIDENCE_LINES = 5
MAX_EVIDENCE_CHARS = 240
_HEADING_WIDTH = 15
_PADDING = re.compile(r"([ █━])\1{2,}")
_NEVER_SHOWN_BLIND_SPOTS = ("no_gpu", "no_output", "no_loss")
_ALWAYS_SHOWN_BLIND_SPOTS = (
    "internal_error",
    "output_dropped",
    "output_lost",
    "output_shared",
    "exit_status_unknown",
    "output_not_visible",
)


def report_json(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


def remark(text: str, style: Style) -> str:
    return style.paint(_wrapped(f"sidecar: {text}", style), "aside") + "\n"


def notice(incident: Incident, style: Style) -> str:
    """What is said while the job runs, when an incident opens or resolves."""
    if incident.failing:
        word, role = "CRITICAL", "failed"
    else:
        word, role = ("resolved", "healthy") if incident.resolved else ("warning", "degraded")
    title = f"sidecar: {word} {incident.kind}:"
    text = _wrapped(f"{title} {incident.summary}", style).replace(title, style.paint(title, role), 1) + "\n"
    return text + remark(incident.advice, style) if incident.failing and incident.advice else text


def job_notice(job: JobReport, style: Style) -> str:
    """Never wrapped, so that it can be found whole in every node's log."""
    role = "failed" if job.root_cause else "healthy"
    return style.paint(f"sidecar: {words.printable(words.job_outcome(job))}", role) + "\n"


def _wrapped(text: str, style: Style) -> str:
    text = words.printable(text)
    if not style.columns:
        return text
    return textwrap.fill(text, style.columns - 1, subsequent_indent=" " * len("sidecar: "), break_on_hyphens=False)


def verdict(report: Report, style: Style, *, in_job_log: bool = False, recorded: bool = False) -> str:
    """One line for a healthy run, unless something that matters could not be seen."""
    lines = [style.paint(f"sidecar: {words.printable(headline(report))}", report.status)]
    rows = list(_rows(report))
    for spot in report.blind_spots:
        if spot.code in _ALWAYS_SHOWN_BLIND_SPOTS or (
            (report.incidents or not in_job_log) and spot.code not in _NEVER_SHOWN_BLIND_SPOTS
        ):
            rows.append(("Not seen", spot.message))
    if recorded and report.incidents:
        rows.append(("Full report", f"sidecar report {report.run_id}"))
    # In the job's log every line of ours is marked, for `grep` and so that `scan` does not read it as the job's.
    margin = "sidecar: " if in_job_log and not style.columns else ""
    for index, (heading, text) in enumerate(rows):
        shown = "" if index and heading == rows[index - 1][0] else heading
        text = words.printable(text)
        width = style.columns - _HEADING_WIDTH - 3 if style.columns else len(text) + 1
        for part in textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=heading != "Checkpoint"):
            lines.append(f"{margin}  {style.paint(shown.ljust(_HEADING_WIDTH), 'heading')}{part}")
            shown = ""
    joint = job_notice(report.job, style) if report.job and report.job.root_cause else ""
    return joint + "\n".join(lines) + "\n"


def headline(report: Report) -> str:
    details = ", ".join(words.facts(report))
    return f"{report.run} {outcome(report)}" + (f" ({details})" if details else "")


def outcome(report: Report) -> str:
    if report.status == "failed":
        verb = "is FAILING" if report.state == "running" else "FAILED"
        return f"{verb}: {report.root_cause.kind}" if report.root_cause else verb
    if report.status == "degraded":
        health = "with warnings"
    elif unseen := words.unseen(report):
        health = f"with no failure seen, but {unseen}"
    else:
        health = "healthy"
    if report.state == "running":
        return f"is running {health}"
    if report.state != "unknown":
        return "ended for an unknown reason" if report.exit_code is None else f"finished {health}"
    if report.status == "degraded":
        return "shows warnings but no failure"
    return f"shows no failure, but {unseen}" if unseen else "shows no failure"


def outcome_of_job(report: Report) -> str:
    """Like `outcome`, but what another node has found counts too."""
    job = report.job
    if job and job.root_cause:
        return outcome(replace(report, status="failed", root_cause=job.root_cause)) + words.origin(job.root_cause)
    return outcome(replace(report, status=job.status) if job and report.status == "healthy" else report)


def _rows(report: Report) -> Iterator[tuple[str, str]]:
    cause = report.root_cause
    others = [incident for incident in report.incidents if not cause or incident.id != cause.id]
    others.sort(
        key=lambda incident: (not incident.failing, incident.failing and incident.caused_by is None, incident.resolved)
    )
    if trials := words.trials(report):
        yield "Trials", trials
    if cause:
        yield "What happened", words.described(cause)
        yield "Why", cause.reason
        yield "What to do", words.advice(without_resume_advice(cause, report))
        yield "Checkpoint", report.resume_advice
        for evidence in cause.evidence[:MAX_EVIDENCE_LINES]:
            text = _PADDING.sub(r"\1\1", evidence.text.strip())
            text = text if len(text) <= MAX_EVIDENCE_CHARS else text[: MAX_EVIDENCE_CHARS - 1] + "…"
            yield "Evidence", f"{words.place(evidence)}: {text}"
    elif report.job and report.job.root_cause:
        yield "What to do", words.advice(report.job.root_cause)
    elif report.checkpoints:
        yield "Checkpoint", report.resume_advice
    for incident in others[:MAX_OTHER_INCIDENTS]:
        attempt = words.attempt_of(incident, report)
        relation = "Earlier" if attempt and incident.resolved else _relation(incident, cause)
        yield relation, f"{attempt}{', ' if attempt else ''}{incident.kind}: {words.described(incident)}"
    if len(others) > MAX_OTHER_INCIDENTS:
        yield "Also", f"{len(others) - MAX_OTHER_INCIDENTS} more incidents are in the JSON and HTML reports."


def _relation(incident: Incident, cause: Incident | None) -> str:
    if cause and incident.failing and incident.caused_by is not None:
        return "It led to"
    return "Recovered" if incident.resolved else "Also" if incident.failing else "Warning"
