"""`--stop-on`: decides when the job is to be stopped, and what that means for the exit status."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from sidecar.detectors.stall.message import stacks_of
from sidecar.model import Incident, Kind, Progress, Report, Snapshot
from sidecar.monitor.termination import Termination
from sidecar.observations import JobExit, StopBegan, StopStacks
from sidecar.observations.processes import Inspection
from sidecar.rules.packs import RuleSet
from sidecar.settings import Settings
from sidecar.system.process_tree import JobTree

EXIT_RETRYABLE, EXIT_FINAL = 75, 70
NAN_SECONDS = 10.0
NAN_REPEATS = 2
"""One bad batch is often survived, so a NaN must last that long without a break and be seen that often again."""


class StopPolicy:
    """Says for which incident, if any, the job is to be stopped."""

    def __init__(self, kinds: tuple[Kind, ...]) -> None:
        self._kinds = kinds
        self._open_since: dict[int, tuple[float, int]] = {}

    def reason_to_stop(self, report: Report, now: float) -> Incident | None:
        failing = [incident for incident in report.incidents if incident.failing and incident.kind in self._kinds]
        if _looks_trainable(report.progress):
            failing = [incident for incident in failing if incident.kind is not Kind.NAN_LOSS]
        self._open_since = {i.id: self._open_since.get(i.id, (now, i.count)) for i in failing}
        for incident in failing:
            since, count = self._open_since[incident.id]
            persists = now - since >= NAN_SECONDS and incident.count - count >= NAN_REPEATS
            if incident.kind is not Kind.NAN_LOSS or persists:
                return incident
        return None


def _looks_trainable(progress: Progress) -> bool:
    """A NaN that keeps coming back stays open between its visits. Exactly 0 is how Hugging Face shows one."""
    return bool(progress.loss) and all(math.isfinite(float(loss)) for loss in progress.losses.values())


class Stopper:
    """Runs the stop, and gives the monitor the observations that tell the engine of it."""

    def __init__(self, settings: Settings, tree: JobTree, rules: RuleSet, say: Callable[[str], None]) -> None:
        self._rules = rules
        self._policy = StopPolicy(settings.stop_on)
        self._grace, self._tree, self._say = settings.stop_grace, tree, say
        self._termination: Termination | None = None

    @property
    def busy(self) -> bool:
        return self._termination is not None and not self._termination.done

    def consider(self, snapshot: Snapshot) -> StopBegan | None:
        """If the stop begins now, the caller must have the job inspected: the signals wait for its stacks."""
        if self._termination or self._tree.root is None:
            return None
        if not (incident := self._policy.reason_to_stop(snapshot.report, snapshot.now)):
            return None
        self._say(f"Stopping the job for {incident.kind}: SIGTERM first, SIGKILL after {self._grace:g} s.")
        self._termination = Termination(self._tree, self._grace, self._say)
        return StopBegan(incident_id=incident.id)

    def take_stacks(self, inspection: Inspection) -> StopStacks | None:
        if self._termination is None or self._termination.stacks_taken.is_set():
            return None
        self._termination.stacks_taken.set()
        return StopStacks(stacks=stacks_of(inspection, self._rules.frames)) if inspection.stacks else None

    def explain(self, ended: JobExit) -> JobExit:
        return replace(ended, stopped_by_us=True) if self._termination and self._termination.signalled else ended


def stopped_status(report: Report) -> int:
    return EXIT_RETRYABLE if report.root_cause and report.root_cause.retryable else EXIT_FINAL
