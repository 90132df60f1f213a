"""The run's verdict from those of its attempts. The last launch decides, and within it one bad trial is a warning."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.incidents.causes import diagnose
from sidecar.job.attempts import AttemptState
from sidecar.model import LEARNING_KINDS, Attempt, Incident, Severity, Status

EQUAL_LOOPS = 2
"""After this many curves of one length, a live job's next one is taken for another trial of a plain loop."""


class Verdict(NamedTuple):
    status: Status
    root_cause: Incident | None
    incidents: tuple[Incident, ...]
    attempts: tuple[Attempt, ...]


def verdict_of(
    incidents: Sequence[Incident],
    attempts: Sequence[AttemptState],
    current: AttemptState,
    *,
    live: bool,
    finished: bool,
    exit_code: int | None,
) -> Verdict:
    numbers = _shown_numbers(attempts)
    shown = [attempt for attempt in attempts if numbers[attempt.number] == attempt.number]
    own: defaultdict[int, list[Incident]] = defaultdict(list)
    for incident in incidents:
        number = numbers.get(incident.attempt or 1, incident.attempt or 1)
        own[number].append(replace(incident, attempt=number))
    diagnoses = {number: diagnose(found) for number, found in own.items()}
    roots = {number: root for number, (root, _) in diagnoses.items() if root}

    launch = shown[max((at for at, attempt in enumerate(shown) if attempt.start == "launch"), default=0) :]
    last = numbers[current.number]
    is_sweep = _is_sweep(launch, live=live)
    process_failed = bool(exit_code) or any(_ends_a_study(incident, current) for incident in own[last])
    if is_sweep and finished and all(attempt.number in roots for attempt in launch):
        deciding = {attempt.number for attempt in launch}
    else:
        deciding = {last} if process_failed or not is_sweep else set()

    settled, ended_at = [], {attempt.number: attempt.ended_at for attempt in attempts}
    for number, (root, linked) in diagnoses.items():
        for incident in linked:
            if number < launch[0].number and not incident.resolved:
                incident = replace(incident, resolved=True, resolved_at=ended_at.get(number))
            elif number not in deciding and incident.failing:
                incident = replace(incident, severity=Severity.WARNING, notify=incident is root)
            settled.append(incident)
    settled.sort(key=lambda incident: incident.id)
    root_cause = diagnose([incident for incident in settled if incident.failing])[0]

    def summary(attempt: AttemptState) -> Attempt:
        number, root = attempt.number, roots.get(attempt.number)
        return Attempt(
            number=number,
            name=attempt.name,
            trial=attempt.announced or (len(launch) > 1 and attempt in launch),
            status="failed" if root else "degraded" if own[number] else "healthy",
            first_step=attempt.first_step,
            last_step=attempt.last_step,
            root_cause_id=root.id if root else None,
        )

    is_degraded = any(own[attempt.number] for attempt in launch) or launch[0].in_doubt_from is not None
    status: Status = "failed" if root_cause or exit_code else "degraded" if is_degraded else "healthy"
    return Verdict(status, root_cause, tuple(settled), tuple(map(summary, shown)))


def as_detected(incident: Incident, attempts: Sequence[Attempt]) -> Incident:
    """Undoes `verdict_of` for an attempt's root cause, for a monitor that carries on from a report."""
    if any(attempt.root_cause_id == incident.id for attempt in attempts) and not incident.failing:
        return replace(incident, severity=Severity.CRITICAL, resolved=False, resolved_at=None, notify=None)
    return incident


def _ends_a_study(incident: Incident, trial: AttemptState) -> bool:
    if not incident.failing:
        return False
    if incident.from_log and (trial.has_crash or trial.was_closed):
        return trial.has_crash
    return incident.kind not in LEARNING_KINDS


def _shown_numbers(attempts: Sequence[AttemptState]) -> dict[int, int]:
    """An attempt that has not proved to be one counts as part of the one before."""
    numbers, shown = {}, attempts[0].number
    for attempt in attempts:
        shown = numbers[attempt.number] = attempt.number if attempt.is_proven else shown
    return numbers


def _is_sweep(launch: Sequence[AttemptState], *, live: bool) -> bool:
    """A saved log's curves may be separate runs, and a job's may be stages that build on each other."""
    if any(attempt.announced for attempt in launch):
        return True
    earlier = [attempt.last_step for attempt in launch[:-1]]
    return live and len(earlier) >= EQUAL_LOOPS and len(set(earlier)) == 1
