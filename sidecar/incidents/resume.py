"""Says where to resume, and adds that to the advice of the incidents that it answers. No other advice does."""

import os
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from sidecar.job.checkpoints import CheckpointTracker, Resumption
from sidecar.job.known_checkpoint import KnownCheckpoint
from sidecar.model import Checkpoint, Incident, Kind, Report
from sidecar.text import from_system, span

MAX_NAMED = 3
_RUINING = (Kind.NAN_LOSS, Kind.NAN_GRADIENT, Kind.DIVERGENCE)


def with_checkpoints(report: Report, tracker: CheckpointTracker, mask: Callable[[str], str], final: bool) -> Report:
    """Once the report is `final`, no check is waited for."""
    report = replace(report, checkpoints=tracker.entries(mask))
    answer, cause = tracker.resumption(final=final), report.root_cause
    advice = mask(_advice(answer)) if answer else ""
    if cause and cause.kind in _RUINING and not report.checkpoints and (cause.step or 2) > 1:
        onset = "a divergence" if cause.kind is Kind.DIVERGENCE else "a NaN"
        advice = f"{advice} Checkpoints saved after {onset} are probably ruined: resume from an earlier one.".lstrip()
    if not advice:
        return report
    last_attempt = report.attempts[-1].number if report.attempts else None
    incidents = tuple(
        _advised(incident, advice) if last_attempt in (None, incident.attempt) else incident
        for incident in report.incidents
    )
    return replace(
        report,
        incidents=incidents,
        root_cause=next((i for i in incidents if report.root_cause and i.id == report.root_cause.id), None),
        resume_from=mask(from_system(answer.chosen.path)) if answer and answer.chosen and not answer.waiting else None,
        resume_advice=advice,
    )


def without_resume_advice(incident: Incident, report: Report) -> Incident:
    """For where the two are shown apart."""
    return replace(incident, advice=incident.advice.removesuffix(report.resume_advice).rstrip())


def _advice(answer: Resumption) -> str:
    if answer.waiting:
        return "Its checkpoints are being checked: the report will name the one to resume from."
    sentences = _with_checkpoint(answer, answer.chosen) if answer.chosen else _without_checkpoint(answer)
    return from_system(" ".join([*sentences, *_about_keeping(answer)]))


def _advised(incident: Incident, advice: str) -> Incident:
    is_answered = (incident.failing and incident.caused_by is None) or incident.kind is Kind.DIVERGENCE
    if incident.resolved or not is_answered:
        return incident
    return replace(incident, advice=f"{incident.advice} {advice}".lstrip())


def _with_checkpoint(answer: Resumption, chosen: KnownCheckpoint) -> Iterator[str]:
    facts = ", ".join(filter(None, [_place(chosen), _assurance(answer, chosen), chosen.copy_of and "our copy"]))
    later = _useless(answer.later, "later ")
    yield f"Resume from {chosen.path} ({facts}){f'; {later}' if later else ''}."
    if lost := _lost(answer, chosen):
        yield f"That loses {lost}."
    if not chosen.is_checked:
        yield "`sidecar checkpoints` checks it in full."


def _without_checkpoint(answer: Resumption) -> Iterator[str]:
    if useless := _useless(answer.later, ""):
        yield f"No good checkpoint of this run survives. {useless[0].upper()}{useless[1:]}."
    elif answer.lost_a_good_one:
        yield "No checkpoint of this run survives."
    else:
        yield "No checkpoint of this run was found."
        return
    if answer.latest.step:
        yield f"Without one from elsewhere, all {answer.latest.step:,} steps are lost."


def _about_keeping(answer: Resumption) -> Iterator[str]:
    copy = answer.copy
    if copy and copy.problem:
        yield f"--keep-checkpoint could not copy {os.path.basename(copy.path)}: {copy.problem}."
    elif copy and not copy.done:
        yield f"{os.path.basename(copy.path)} is still being copied to {copy.copy}, which appears once it is whole."
    elif answer.lost_a_good_one and not answer.keeping:
        yield "The job removed or overwrote a good one; next time, --keep-checkpoint DIR copies it aside first."


def _place(chosen: KnownCheckpoint) -> str:
    if chosen.own_step is not None:
        return f"step {chosen.own_step}"
    if chosen.epoch is not None:
        return f"epoch {chosen.epoch}"
    return "" if chosen.step is None else f"about step {chosen.step}"


def _assurance(answer: Resumption, chosen: KnownCheckpoint) -> str:
    if chosen.result and chosen.result.state == "good":
        return "checked"
    if chosen.result and chosen.result.partial:
        return "only a sample checked"
    by_time = ", but saved before the first bad sign" if answer.signs.nan or answer.signs.divergence else ""
    return f"weights not checked{by_time}"


def _useless(entries: Sequence[Checkpoint], adjective: str) -> str:
    """Such as "these later ones are ruined: a, b; this later one is incomplete: c"."""
    clauses = []
    for state, word in (("ruined", "ruined"), ("incomplete", "incomplete"), ("unverified", "in doubt")):
        names = [os.path.basename(entry.path) for entry in entries if entry.state == state]
        if names:
            subject = f"this {adjective}one is" if len(names) == 1 else f"these {adjective}ones are"
            more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
            clauses.append(f"{subject.replace('these ones', 'these')} {word}: {', '.join(names[:MAX_NAMED])}{more}")
    return "; ".join(clauses)


def _lost(answer: Resumption, chosen: KnownCheckpoint) -> str:
    latest, parts = answer.latest, []
    if chosen.step is not None and latest.step is not None and latest.step > chosen.step:
        steps = latest.step - chosen.step
        parts.append("1 step" if steps == 1 else f"{steps:,} steps")
    # A saved log has no times, but the checkpoints after this one do.
    ends = [latest.time or 0, *(entry.saved_at.timestamp() for entry in answer.later if entry.saved_at)]
    if (seconds := max(ends) - chosen.seen.saved_at) >= 1:
        parts.append(span(seconds) if latest.time else f"at least {span(seconds)}")
    return " and ".join(parts)
