"""An announcement in words: short enough for a phone, and inert in whatever chat or mail program shows it."""

import re

from sidecar.incidents.announcer import Announcement
from sidecar.incidents.resume import without_resume_advice
from sidecar.model import Incident, Report, Severity
from sidecar.render import words
from sidecar.render.verdict import outcome_of_job

MAX_TITLE_CHARS = 120
MAX_SENTENCE_CHARS = 400
MAX_RESUME_CHARS = 700
MAX_EVIDENCE_LINES = 4
MAX_EVIDENCE_CHARS = 200

# Services render markup even in "plain text", each in its own dialect. So what could open a mention, tag, link,
# code span or emphasis becomes a character that looks alike and means nothing to any of them.
_LOOK_ALIKES = [
    (re.compile(pattern), harmless)
    for pattern, harmless in (
        (r"@(?=\S)", "＠"),
        (r"<(?![\s=])([^<>]*)>", r"‹\1›"),
        (r"<(?![\s=])", "‹"),
        (r"\]\(", "] ("),
        (r"`", "'"),
        (r"\*", "∗"),
        (r"~~", "∼∼"),
        (r"\|\|", "‖"),
        (r"(?<!\w)_", "\N{ZERO WIDTH SPACE}_"),
        (r"=\?", "= ?"),  # an encoded word in a mail header
    )
]


def inert(text: str, limit: int = MAX_SENTENCE_CHARS) -> str:
    """The text on one line, without control characters, markup or mentions."""
    text = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    for pattern, harmless in _LOOK_ALIKES:
        text = pattern.sub(harmless, text)
    return _cut(text, limit)


def title(news: Announcement, report: Report) -> str:
    """The title holds no log text, since it becomes a mail's subject."""
    incident = news.incident
    word = "Resolved" if news.event == "resolved" else "Failed" if incident.severity is Severity.CRITICAL else "Warning"
    return inert(f"{word}: {incident.kind} in {report.run}", MAX_TITLE_CHARS)


def body(news: Announcement, report: Report, limit: int) -> str:
    """Every line begins with our own words, so that log text cannot begin a heading, a quote or a command."""
    incident = news.incident
    host = incident.host if incident.run_id else report.host
    if news.event == "resolved":
        return _cut(f"Over: {inert(incident.summary)}\n{_run_line(report, host, report.progress.step, None)}", limit)
    what = [
        f"What: {inert(incident.summary)}",
        _run_line(report, host, incident.step, incident.rank),
        f"Job: {_job_state(report)}",
    ]
    why = [f"Why: {inert(incident.reason)}"] if incident.reason else []
    own = without_resume_advice(incident, report)
    what += [f"Checkpoint: {inert(report.resume_advice, MAX_RESUME_CHARS)}"] if own.advice != incident.advice else []
    rest = [f"Next: {inert(advice)}"] if (advice := words.advice(own)) else []
    rest += evidence_lines(incident)
    whole = "\n".join(what + why + rest)
    return whole if len(whole) <= limit else _cut("\n".join(what + rest), limit)


def end_title(report: Report) -> str:
    if report.state not in ("exited", "stopped"):
        return inert(f"No longer watched: {report.run}", MAX_TITLE_CHARS)
    return inert(f"Ended: {report.run} {outcome_of_job(report)}", MAX_TITLE_CHARS)


def end_body(report: Report, limit: int) -> str:
    """For `--notify-end`. As in `body`, every line begins with our own words."""
    cause, job = words.job_cause(report), report.job
    warnings = dict.fromkeys(incident.kind for incident in report.incidents if not incident.failing)
    unfinished = sum(node.state == "running" and node.run_id != report.run_id for node in job.nodes) if job else 0
    lines = {
        "Result": ", ".join(words.facts(report)) or _job_state(report),
        "What": cause.summary if cause else words.trials(report),
        "Checkpoint": report.resume_advice,
        "On the way": ", ".join(warnings),
        "Nodes": f"{job.node_count}" + (f", of which {unfinished} had not ended yet" if unfinished else "")
        if job
        else "",
        "Folder": report.working_dir,
    }
    said = [f"{heading}: {inert(text, MAX_RESUME_CHARS)}" for heading, text in lines.items() if text]
    return _cut("\n".join([*said, _run_line(report, report.host, None, None)]), limit)


def evidence_lines(incident: Incident) -> list[str]:
    lines = (f"{words.place(e).rpartition('/')[2]}: {e.text}" for e in incident.evidence[:MAX_EVIDENCE_LINES])
    return [f"│ {inert(line, MAX_EVIDENCE_CHARS)}" for line in lines]


def _run_line(report: Report, host: str | None, step: int | None, rank: int | None) -> str:
    facts = {"Run:": report.run, "host": host, "rank": rank, "step": step, "id": report.run_id, **report.labels}
    if facts.get("job_id") in (report.run, report.run_id):
        facts.pop("job_id", None)
    return inert(", ".join(f"{name} {value}" for name, value in facts.items() if value not in (None, "")))


def _job_state(report: Report) -> str:
    unseen = {"running": "still running", "unknown": "no longer watched"}
    return words.ending(report) or unseen.get(report.state, "ended")


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
