"""`--stop-on`: decides when the job is to be stopped, and what that means for the exit status."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.detectors.stall.message import stacks_of
from sidecar.model import STALL_KINDS, Incident, Kind, Progress, Report, Role, Snapshot
from sidecar.monitor.termination import Termination
from sidecar.observations import JobExit, StopBegan, StopStacks
from sidecar.observations.processes import Inspection
from sidecar.rules.packs import RuleSet
from sidecar.settings import Settings
from sidecar.system.process_tree import JobTree
from sidecar.text import elapsed

NO_INCIDENT = 0
NAN_SECONDS = 10.0
NAN_REPEATS = 2
"""One bad batch is often survived, so a NaN must last that long without a break and be seen that often again.

A NaN in a checkpoint's weights need not be seen again.
"""
DEFAULT_STOP_AFTER = 300.0
CONSEQUENCE_SECONDS = 1800.0
"""A node that only suffers from another knows nothing of the cause, which may be a healthy save or evaluation."""


class PlannedStop(NamedTuple):
    at: float
    incident: Incident


class StopPolicy:
    """Says when, and for which incident, the job is to be stopped. A wrong stop costs hours, a late one minutes."""

    def __init__(self, kinds: tuple[Kind, ...], stop_after: float = DEFAULT_STOP_AFTER) -> None:
        self._kinds, self._stop_after = kinds, stop_after
        self._open_since: dict[int, tuple[float, int]] = {}
        """For each incident, when it was first seen failing, and its count then."""

    def plan(self, report: Report, now: float) -> PlannedStop | None:
        """The earliest stop that will come if nothing changes."""
        failing = [incident for incident in report.incidents if incident.failing and incident.kind in self._kinds]
        if _looks_trainable(report.progress):
            failing = [incident for incident in failing if incident.kind is not Kind.NAN_LOSS]
        self._open_since = {i.id: self._open_since.get(i.id, (now, i.count)) for i in failing}
        known = (*report.incidents, *([report.job.root_cause] if report.job and report.job.root_cause else []))
        cause_is_known = any(incident.failing and incident.role is Role.CAUSE for incident in known)
        stops = [stop for incident in failing if (stop := self._plan_for(incident, cause_is_known=cause_is_known))]
        return min(stops, key=lambda stop: stop.at, default=None)

    def _plan_for(self, incident: Incident, *, cause_is_known: bool) -> PlannedStop | None:
        since, count = self._open_since[incident.id]
        delay = 0.0
        if incident.kind is Kind.NAN_LOSS:
            if incident.count - count < NAN_REPEATS and "checkpoint" not in incident.details:
                return None
            delay = NAN_SECONDS
        elif incident.kind in STALL_KINDS and not incident.from_log:
            if incident.details.get("stalled_since") is None:
                return None
            since, delay = incident.details["stalled_since"], self._stop_after
        if incident.role is Role.CONSEQUENCE and not cause_is_known:
            delay = max(delay, CONSEQUENCE_SECONDS)
        return PlannedStop(since + delay, incident)


def _looks_trainable(progress: Progress) -> bool:
    """A NaN that keeps coming back stays open between its visits. Exactly 0 is how Hugging Face shows one."""
    return bool(progress.loss) and all(math.isfinite(float(loss)) for loss in progress.losses.values())


class Stopper:
    """Runs the stop, and gives the monitor the observations that tell the engine of it."""

    def __init__(self, settings: Settings, tree: JobTree, rules: RuleSet, say: Callable[[str], None]) -> None:
        self._rules = rules
        stop_after = settings.stop_after
        if stop_after is None:
            stop_after = settings.stall_after or DEFAULT_STOP_AFTER
        self._policy = StopPolicy(settings.stop_on, stop_after)
        self._announced_at: float | None = None
        """The time of the planned stop that the user was last told of."""
        self._grace, self._tree, self._say = settings.stop_grace, tree, say
        self._termination: Termination | None = None

    @property
    def busy(self) -> bool:
        return self._termination is not None and not self._termination.done

    def consider(self, snapshot: Snapshot) -> StopBegan | None:
        """If the stop begins now, the caller must have the job inspected: the signals wait for its stacks."""
        if self._termination or self._tree.root is None:
            return None
        if not (stop := self._policy.plan(snapshot.report, snapshot.now)):
            return None
        incident = stop.incident
        if snapshot.now < stop.at:
            self._announce(stop, snapshot.now)
            return None
        self._say(f"Stopping the job for {incident.kind}: SIGTERM first, SIGKILL after {self._grace:g} s.")
        self._termination = Termination(self._tree, self._grace, self._say)
        return StopBegan(incident_id=incident.id)

    def _announce(self, stop: PlannedStop, now: float) -> None:
        if stop.at == self._announced_at or stop.incident.kind is Kind.NAN_LOSS:
            return
        self._announced_at = stop.at
        when = f"in {elapsed(math.ceil(stop.at - now))}, at {time.strftime('%H:%M:%S', time.localtime(stop.at))}"
        self._say(f"The job will be stopped for {stop.incident.kind} {when}, unless it goes on (see --stop-after).")

    def follow(self, kind: Kind | None) -> StopBegan | None:
        """Like `consider`, for a stop that another node has begun."""
        if kind is None or self._termination or self._tree.root is None:
            return None
        self._say(f"Stopping the job for {kind}: another node is stopping it. SIGKILL follows in {self._grace:g} s.")
        self._termination = Termination(self._tree, self._grace, self._say)
        return StopBegan(incident_id=NO_INCIDENT)

    def take_stacks(self, inspection: Inspection) -> StopStacks | None:
        if self._termination is None or self._termination.stacks_taken.is_set():
            return None
        self._termination.stacks_taken.set()
        return StopStacks(stacks=stacks_of(inspection, self._rules.frames)) if inspection.stacks else None

    def explain(self, ended: JobExit) -> JobExit:
        return replace(ended, stopped_by_us=True) if self._termination and self._termination.signalled else ended
