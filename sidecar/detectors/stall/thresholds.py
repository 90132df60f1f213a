"""How long each kind of silence may last before it is a warning, and before it is critical."""

from math import inf
from typing import NamedTuple

from sidecar.detectors.stall.classify import Assessment, Condition
from sidecar.detectors.stall.step_timing import PAUSE_FACTOR, StepTiming
from sidecar.job.lifecycle import Lifecycle
from sidecar.model import Severity
from sidecar.observations.nodes import PeerFacts

MINUTE = 60.0
BUSY_FACTOR = 5
"""When a busy job gets its warning, as a multiple of --stall-after."""


class Thresholds(NamedTuple):
    warning: float = inf
    critical: float = inf

    def severity(self, seconds: float) -> Severity | None:
        if seconds >= self.critical:
            return Severity.CRITICAL
        return Severity.WARNING if seconds >= self.warning else None

    def remaining(self, seconds: float) -> float:
        """The time until the next of the two thresholds."""
        return min((threshold - seconds for threshold in self if threshold > seconds), default=inf)

    def at_least(self, seconds: float) -> "Thresholds":
        return Thresholds(max(self.warning, seconds), max(self.critical, seconds))


# The rule. Nothing comes sooner than the limit that was learned from the job's pace, so 0 stands for that limit.
BY_CONDITION = {
    Condition.STUCK: Thresholds(critical=0),
    Condition.STARVED: Thresholds(critical=0),
    Condition.SEEMS_STUCK: Thresholds(MINUTE, 3 * MINUTE),
    Condition.WAITING: Thresholds(MINUTE, 10 * MINUTE),
    # Hugging Face and Lightning let ranks wait this long for one that saves or evaluates.
    Condition.WAITING_FOR_NODE: Thresholds(MINUTE, 30 * MINUTE),
}
LONG_OPERATION = Thresholds(5 * MINUTE, 30 * MINUTE)
START_UP = Thresholds(warning=30 * MINUTE)
START_UP_ASLEEP = Thresholds(warning=120 * MINUTE)
START_UP_STARVED = Thresholds(30 * MINUTE, 60 * MINUTE)
START_UP_IN_COLLECTIVE = Thresholds(5 * MINUTE, 60 * MINUTE)
BUSY = Thresholds(warning=30 * MINUTE)
BUSY_AT_ONE_LINE = Thresholds(warning=5 * MINUTE)
ONLY_A_LOG = Thresholds(2 * MINUTE, 30 * MINUTE)
ONLY_A_LOG_AT_EPOCH_END = Thresholds(warning=30 * MINUTE)


def for_idle_job(assessment: Assessment, timing: StepTiming, *, begun: bool, finished: bool) -> Thresholds:
    """`begun`: training is known to be under way. `finished`: its last step is done."""
    if timing.stall_after is not None:
        return Thresholds(critical=timing.stall_after)
    condition = assessment.condition
    if not begun:
        thresholds = _at_start_up(assessment)
    elif assessment.long_operation or (finished and condition is Condition.WAITING):
        thresholds = LONG_OPERATION
    else:
        thresholds = BY_CONDITION[condition]
    # A lock whose timeout may be hidden proves nothing, unless other ranks are seen to wait for this one.
    if condition is Condition.SEEMS_STUCK and assessment.waker and not assessment.waiters:
        thresholds = max(thresholds, BY_CONDITION[Condition.WAITING], key=lambda each: each.critical)
    return thresholds.at_least(timing.limit(condition, frozen=assessment.frozen))


def for_waiting_node(assessment: Assessment, timing: StepTiming, peers: PeerFacts) -> Thresholds | None:
    """For a node whose ranks all wait for another's. None if the other nodes tell nothing that matters."""
    if peers.working:
        return Thresholds()
    if timing.stall_after is not None or not peers.begun:
        return None
    if peers.node_gone and assessment.trainer.main:  # without stacks, the wait for a peer is only a guess
        condition = Condition.STUCK
    elif peers.node_gone or (peers.all_waiting and not assessment.long_operation):
        condition = Condition.SEEMS_STUCK
    else:
        return None
    return BY_CONDITION[condition].at_least(timing.limit(condition))


def _at_start_up(assessment: Assessment) -> Thresholds:
    """Only a job that cannot go on is reported soon."""
    condition = assessment.condition
    if condition is Condition.STARVED and (assessment.long_operation or not assessment.frozen):
        return START_UP_STARVED
    if assessment.long_operation or condition is Condition.WAITING:
        return START_UP_ASLEEP if assessment.asleep else START_UP
    if condition is Condition.WAITING_FOR_NODE:
        return START_UP_IN_COLLECTIVE
    if assessment.all_ranks_wait and assessment.ended_rank is None:  # the first collective sets up the connections
        return BY_CONDITION[Condition.SEEMS_STUCK]
    return BY_CONDITION[condition]


def for_busy_job(assessment: Assessment, timing: StepTiming, *, expects_progress: bool, finished: bool) -> Thresholds:
    """Work is never critical, and earns a warning only where steps would show if there were any."""
    if not expects_progress or (finished and not assessment.still):
        return Thresholds()
    if timing.stall_after is not None:
        return Thresholds(warning=BUSY_FACTOR * timing.stall_after)
    thresholds = BUSY_AT_ONE_LINE if assessment.still and not finished else BUSY
    return thresholds.at_least(PAUSE_FACTOR * timing.silences.seconds)


def for_unseen_job(timing: StepTiming, lifecycle: Lifecycle) -> Thresholds:
    """With only a log to go by, a checkpoint, a hang and the job's end all look the same."""
    if lifecycle.finished_work:
        return Thresholds()
    if timing.stall_after is not None:
        return Thresholds(critical=timing.stall_after)
    if not timing.established:
        return Thresholds()
    thresholds = ONLY_A_LOG_AT_EPOCH_END if lifecycle.may_have_finished else ONLY_A_LOG
    return thresholds.at_least(max(timing.limit(), PAUSE_FACTOR * timing.silences.seconds))
