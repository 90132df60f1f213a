"""How long each kind of silence is borne before it is a warning, and before it is critical."""

from math import inf
from typing import NamedTuple

from sidecar.detectors.stall.classify import Assessment, Condition
from sidecar.detectors.stall.step_timing import PAUSE_FACTOR, StepTiming
from sidecar.model import Kind, Severity

MINUTE = 60.0
LONG_OPERATION_WARNING, LONG_OPERATION_CRITICAL = 5 * MINUTE, 15 * MINUTE
REMOTE_PEER_CRITICAL = 5 * MINUTE
"""Before the 10 minutes after which NCCL's watchdog ends the job."""
UNSURE_SPIN_CRITICAL = 2 * MINUTE
STARTUP_WARNING, STARTUP_SLEEP_WARNING = 30 * MINUTE, 120 * MINUTE
BUSY_AT_ONE_LINE_WARNING, BUSY_WARNING = 5 * MINUTE, 30 * MINUTE
BUSY_FACTOR = 5
"""The longer limit, as a multiple of --stall-after."""
UNSEEN_WARNING, UNSEEN_CRITICAL = 2 * MINUTE, 30 * MINUTE


class Thresholds(NamedTuple):
    warning: float = inf
    critical: float = inf

    def severity(self, seconds: float) -> Severity | None:
        return Severity.CRITICAL if seconds >= self.critical else Severity.WARNING if seconds >= self.warning else None

    def remaining(self, seconds: float) -> float:
        """Until the next of the two limits."""
        return min((limit - seconds for limit in self if limit > seconds), default=inf)


def with_assessment(assessment: Assessment, timing: StepTiming, *, expected: bool, finished: bool) -> Thresholds:
    """`expected`: progress would show if there were any. `finished`: the last step that was announced is done."""
    if assessment.condition is Condition.WORKING:
        return (
            _with_work(assessment, timing, finished)
            if expected and (assessment.still or not finished)
            else Thresholds()
        )
    limit = timing.limit(assessment.kind, frozen=assessment.frozen)
    if timing.stall_after is not None:
        return Thresholds(critical=limit)
    if not expected and (
        assessment.long_operation or assessment.remote_peers or assessment.unsure or not assessment.frozen
    ):
        wait = STARTUP_SLEEP_WARNING if assessment.asleep else STARTUP_WARNING
        hopeless = assessment.condition is Condition.STARVED or (assessment.frozen and not assessment.long_operation)
        return Thresholds(max(limit, wait), max(limit, 2 * wait) if hopeless else inf)
    if assessment.long_operation or (finished and not assessment.frozen and assessment.kind is Kind.HANG):
        return Thresholds(max(limit, LONG_OPERATION_WARNING), max(limit, LONG_OPERATION_CRITICAL))
    if assessment.remote_peers and assessment.kind is Kind.HANG:
        return Thresholds(limit, max(limit, REMOTE_PEER_CRITICAL))
    return Thresholds(limit, max(limit, UNSURE_SPIN_CRITICAL)) if assessment.unsure else Thresholds(critical=limit)


def _with_work(assessment: Assessment, timing: StepTiming, finished: bool) -> Thresholds:
    if timing.stall_after is not None:
        return Thresholds(warning=BUSY_FACTOR * timing.stall_after)
    floor = BUSY_AT_ONE_LINE_WARNING if assessment.still and not finished else BUSY_WARNING
    return Thresholds(warning=max(floor, PAUSE_FACTOR * timing.silences.seconds))


def without_processes(timing: StepTiming, *, expected: bool, finished: bool) -> Thresholds:
    """With only a log to go by, a checkpoint, a hang and the job's end all look the same."""
    if finished:
        return Thresholds()
    if timing.stall_after is not None:
        return Thresholds(critical=timing.stall_after)
    if not expected:
        return Thresholds()
    learned = max(timing.limit(), PAUSE_FACTOR * timing.silences.seconds)
    return Thresholds(max(learned, UNSEEN_WARNING), max(learned, UNSEEN_CRITICAL))
