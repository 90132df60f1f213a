"""How long each kind of silence is borne before it is a warning, and before it is critical."""

from math import inf
from typing import NamedTuple

from sidecar.detectors.stall.blame import Condition, Finding
from sidecar.detectors.stall.pace import PAUSE_FACTOR, Pace
from sidecar.model import Kind, Severity

MINUTE = 60.0
CHORE_WARNING, CHORE_CRITICAL = 5 * MINUTE, 15 * MINUTE
REMOTE_PEER_CRITICAL = 5 * MINUTE
"""Before the 10 minutes after which NCCL's watchdog ends the job."""
UNSURE_SPIN_CRITICAL = 2 * MINUTE
STARTUP_WARNING, STARTUP_SLEEP_WARNING = 30 * MINUTE, 120 * MINUTE
BUSY_AT_ONE_LINE_WARNING, BUSY_WARNING = 5 * MINUTE, 30 * MINUTE
BUSY_FACTOR = 5
"""The longer limit, as a multiple of --stall-after."""
UNSEEN_WARNING, UNSEEN_CRITICAL = 2 * MINUTE, 30 * MINUTE


class Patience(NamedTuple):
    warning: float = inf
    critical: float = inf

    def severity(self, seconds: float) -> Severity | None:
        return Severity.CRITICAL if seconds >= self.critical else Severity.WARNING if seconds >= self.warning else None

    def remaining(self, seconds: float) -> float:
        """Until the next of the two limits."""
        return min((limit - seconds for limit in self if limit > seconds), default=inf)


def with_finding(finding: Finding, pace: Pace, *, expected: bool, finished: bool) -> Patience:
    """`expected`: progress would show if there were any. `finished`: the last step that was announced is done."""
    if finding.condition is Condition.WORKING:
        return _with_work(finding, pace, finished) if expected and (finding.still or not finished) else Patience()
    limit = pace.limit(finding.kind, frozen=finding.frozen)
    if pace.stall_after is not None:
        return Patience(critical=limit)
    if not expected and (finding.chore or finding.remote_peers or finding.unsure or not finding.frozen):
        wait = STARTUP_SLEEP_WARNING if finding.asleep else STARTUP_WARNING
        hopeless = finding.condition is Condition.STARVED or (finding.frozen and not finding.chore)
        return Patience(max(limit, wait), max(limit, 2 * wait) if hopeless else inf)
    if finding.chore or (finished and not finding.frozen and finding.kind is Kind.HANG):
        return Patience(max(limit, CHORE_WARNING), max(limit, CHORE_CRITICAL))
    if finding.remote_peers and finding.kind is Kind.HANG:
        return Patience(limit, max(limit, REMOTE_PEER_CRITICAL))
    return Patience(limit, max(limit, UNSURE_SPIN_CRITICAL)) if finding.unsure else Patience(critical=limit)


def _with_work(finding: Finding, pace: Pace, finished: bool) -> Patience:
    if pace.stall_after is not None:
        return Patience(warning=BUSY_FACTOR * pace.stall_after)
    floor = BUSY_AT_ONE_LINE_WARNING if finding.still and not finished else BUSY_WARNING
    return Patience(warning=max(floor, PAUSE_FACTOR * pace.silences.seconds))


def without_processes(pace: Pace, *, expected: bool, finished: bool) -> Patience:
    """With only a log to go by, a checkpoint, a hang and the job's end all look the same."""
    if finished:
        return Patience()
    if pace.stall_after is not None:
        return Patience(critical=pace.stall_after)
    if not expected:
        return Patience()
    learned = max(pace.limit(), PAUSE_FACTOR * pace.silences.seconds)
    return Patience(max(learned, UNSEEN_WARNING), max(learned, UNSEEN_CRITICAL))
