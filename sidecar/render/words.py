"""Phrases that the terminal, the page and the messages share."""

import re

from sidecar.model import Attempt, Evidence, Incident, JobReport, Kind, Number, Progress, Report
from sidecar.text import at_step, elapsed

MAX_TRIALS_NAMED = 3
_WHAT_A_TRIAL_DID = {Kind.NAN_LOSS: "went NaN", Kind.DIVERGENCE: "diverged", Kind.NOT_LEARNING: "stopped learning"}

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text that cannot move the cursor, start a line or turn the direction of writing."""
    return _UNPRINTABLE.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)


def number(value: Number) -> str:
    return f"{float(value):.4g}"


def position(progress: Progress) -> str:
    """Such as "step 92/316, epoch 21". Empty if neither is known."""
    total = f"/{progress.total_steps}" if progress.total_steps else ""
    parts = [f"step {progress.step}{total}"] if progress.step is not None else []
    return ", ".join(parts if progress.epoch is None else [*parts, f"epoch {progress.epoch:g}"])


def ending(report: Report) -> str:
    """How the job ended. Empty if that was not seen."""
    if report.state == "stopped":
        return "stopped by --stop-on"
    if report.signal:
        return f"killed by {report.signal}"
    return "" if report.exit_code is None else f"exit code {report.exit_code}"


def run_time(report: Report) -> str:
    if report.started_at and report.ended_at:
        return elapsed((report.ended_at - report.started_at).total_seconds())
    return ""


def place(evidence: Evidence) -> str:
    return evidence.source if evidence.line is None else f"{evidence.source}:{evidence.line}"


def described(incident: Incident) -> str:
    notes = []
    if incident.rank is not None and not re.search(rf"rank {incident.rank}\b", incident.summary.lower()):
        notes.append(f"rank {incident.rank}")
    if incident.count > 1 and f"{incident.count:,} times" not in incident.summary:
        notes.append(f"seen {incident.count:,} times")
    return f"{incident.summary} [{', '.join(notes)}]" if notes else incident.summary


def origin(incident: Incident) -> str:
    """Such as " on n2, rank 11". Empty for a failure that no one node is known to have caused."""
    if not incident.host:
        return ""
    return f" on {incident.host}" + ("" if incident.rank is None else f", rank {incident.rank}")


def job_outcome(job: JobReport) -> str:
    """The joint verdict. It holds nothing of the node that prints it, so that all print the same."""
    if cause := job.root_cause:
        return f"job {job.id} has failed: {cause.kind}{origin(cause)}: {cause.summary}"
    return f"job {job.id} goes on: no node has a failure now."


def advice(incident: Incident) -> str:
    unsaid = incident.retryable and incident.failing and "retry" not in incident.advice.lower()
    return f"{incident.advice} A retry may help.".lstrip() if unsaid else incident.advice


def attempt_name(attempt: Attempt) -> str:
    return attempt.name or f"attempt {attempt.number}"


def attempt_of(incident: Incident, report: Report) -> str:
    """The name of the incident's attempt. Empty if that is the run's only one, or its last launch."""
    own = next((attempt for attempt in report.attempts if attempt.number == incident.attempt), None)
    if own is None or len(report.attempts) == 1 or (own is report.attempts[-1] and not own.trial):
        return ""
    return attempt_name(own)


def trials(report: Report) -> str:
    """Such as "3 of 4 trials are fine; trial 1 went NaN at step 21." Empty unless some of several trials failed."""
    attempts = [attempt for attempt in report.attempts if attempt.trial]
    failed = [attempt for attempt in attempts if attempt.status == "failed"]
    if len(attempts) < 2 or not failed:
        return ""
    causes = {incident.id: incident for incident in report.incidents}
    fine = len(attempts) - len(failed)
    parts = [f"{fine} of {len(attempts)} trials {'is' if fine == 1 else 'are'} fine"]
    for attempt in failed[:MAX_TRIALS_NAMED]:
        cause = causes[attempt.root_cause_id or 0]
        what = _WHAT_A_TRIAL_DID.get(cause.kind, f"failed with {cause.kind}")
        parts.append(f"{attempt_name(attempt)} {what}{at_step(cause.step)}")
    if len(failed) > MAX_TRIALS_NAMED:
        parts.append(f"{len(failed) - MAX_TRIALS_NAMED} more failed")
    return "; ".join(parts) + "."


def unseen(report: Report) -> str:
    """Why a run with no incident cannot be called healthy. Empty if it can."""
    if report.progress.loss is not None:
        return ""
    codes = {spot.code for spot in report.blind_spots}
    if report.job and "no_loss" not in codes:  # another node shows it
        return ""
    if report.state == "running" and not codes & {"no_loss", "no_output", "output_not_visible"}:
        return "no loss has come yet"
    return "no output was visible" if codes & {"no_output", "output_not_visible"} else "no loss was visible"


def health(report: Report) -> str:
    """The status in a word. A run that could not be seen is not called healthy."""
    ended_unseen = report.state == "exited" and report.exit_code is None
    return "unknown" if report.status == "healthy" and (unseen(report) or ended_unseen) else report.status


def job_cause(report: Report) -> Incident | None:
    """The root cause of the whole job, which may lie on another node."""
    return (report.job.root_cause if report.job else None) or report.root_cause


def job_health(report: Report) -> str:
    """Like `health`, for the whole job."""
    is_worse = report.job is not None and report.job.status != "healthy" and report.status != "failed"
    return report.job.status if report.job and is_worse else health(report)


def facts(report: Report) -> list[str]:
    """Where the run got to, and how and when it ended."""
    loss, time = report.progress.loss, run_time(report)
    no_loss = unseen(report) if report.status == "degraded" else ""
    known = position(report.progress), no_loss if loss is None else f"loss {number(loss)}", ending(report)
    return [fact for fact in (*known, time and f"after {time}") if fact]
