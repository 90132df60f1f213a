"""`--stop-on`: decides when the job is to be stopped, and what that means for the exit status."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from sidecar.detectors.base import Run
from sidecar.detectors.stall.wording import stacks_of
from sidecar.model import Incident, Kind, Progress, Report, Snapshot
from sidecar.monitor.termination import Termination
from sidecar.observations import JobExit
from sidecar.observations.processes import Inspection
from sidecar.settings import Settings
from sidecar.system.process_tree import JobTree

EXIT_RETRYABLE, EXIT_FINAL = 75, 70
NAN_SECONDS = 10.0
NAN_REPEATS = 2
"""One bad batch is often survived, so a NaN must last that long without a break and be seen that often again."""


class Patience:
    """Says which incident, if any, has earned the job its end."""

    def __init__(self, kinds: tuple[Kind, ...]) -> None:
        self._kinds = kinds
        self._open_since: dict[int, tuple[float, int]] = {}

    def exhausted_by(self, report: Report, now: float) -> Incident | None:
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
    def __init__(self, settings: Settings, tree: JobTree, run: Run, say: Callable[[str], None]) -> None:
        self._patience = Patience(settings.stop_on)
        self._grace, self._tree, self._run, self._say = settings.stop_grace, tree, run, say
        self._termination: Termination | None = None
        self._key = ""

    @property
    def busy(self) -> bool:
        return self._termination is not None and not self._termination.done

    def consider(self, snapshot: Snapshot) -> None:
        if self._termination or self._tree.root is None:
            return
        if incident := self._patience.exhausted_by(snapshot.report, snapshot.now):
            self._key = next(known.key for known in self._run.ledger.incidents() if known.id == incident.id)
            self._say(f"Stopping the job for {incident.kind}: SIGTERM first, SIGKILL after {self._grace:g} s.")
            self._run.stopping = True
            self._run.inspections_wanted += 1
            self._termination = Termination(self._tree, self._grace, self._say)

    def take_stacks(self, inspection: Inspection) -> None:
        if self._termination is None:
            return
        incident = self._run.ledger.get(self._key)
        if incident and inspection.stacks and "stacks" not in incident.details:
            self._run.ledger.revise(self._key, details=incident.details | {"stacks": stacks_of(inspection)})
        self._termination.stacks_taken.set()

    def explain(self, ended: JobExit) -> JobExit:
        return replace(ended, stopped_by_us=True) if self._termination and self._termination.signalled else ended

    def conclude(self) -> None:
        """The reason for the stop stands, whatever the job printed on its way out."""
        if self._run.exit and self._run.exit.stopped_by_us:
            self._run.ledger.revise(self._key, resolved=False, resolved_at=None)


def stopped_status(report: Report) -> int:
    return EXIT_RETRYABLE if report.root_cause and report.root_cause.retryable else EXIT_FINAL
