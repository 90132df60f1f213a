"""When to inspect a quiet job, and what the inspections of one silence add up to."""

from math import inf

from sidecar.detectors.stall.activity import Activity
from sidecar.detectors.stall.classify import Assessment, Classifier, Condition, shortest_window
from sidecar.detectors.stall.gpu_use import GpuUse
from sidecar.detectors.stall.process_roles import ProcessRoles

FIRST_INSPECTION = 0.6
"""The share of the limit at which the job is first inspected. The second inspection comes at the limit."""
MIN_SPACING = 1.0
BACK_OFF = 3.0
IDLE_SPACING = 60.0
MAX_SPACING = 600.0
ANSWER_SECONDS = 60.0

_QUICKLY_CRITICAL = (Condition.STUCK, Condition.SEEMS_STUCK, Condition.STARVED)


class InspectionSchedule:
    """The inspections of one silence. Each is compared with the one before, and they come ever further apart."""

    def __init__(self, began: float) -> None:
        self.assessment: Assessment | None = None
        self.since = began
        """From when the job has been as it is now: idle, working, or working at one line."""
        self.taken_at = 0.0
        self.saw_spin = False
        self._condition_since = began
        self._last: ProcessRoles | None = None
        self._gpus = GpuUse()
        self._asked_at: float | None = None
        self._due: float | None = None
        self._spacing = 0.0

    @property
    def awaited(self) -> bool:
        return self._asked_at is not None

    @property
    def idle(self) -> Assessment | None:
        """The latest assessment, if that found the job idle."""
        return self.assessment if self.assessment and self.assessment.idle else None

    @property
    def stalled_since(self) -> float:
        """A healthy wait that came before a deadlock or a loader's stall does not count towards its short limit."""
        if self.assessment and self.assessment.condition in _QUICKLY_CRITICAL:
            return self._condition_since
        return self.since

    def ask(self, now: float, *, suspicious: bool) -> bool:
        """Whether to ask for an inspection now."""
        if self._asked_at is not None:
            wanted = now - self._asked_at >= ANSWER_SECONDS
        else:
            wanted = suspicious if self._due is None else now >= self._due
        if wanted:
            self._asked_at = now
        return wanted

    def note_gpus(self, gpus: GpuUse) -> None:
        self._gpus = self._gpus.then(gpus)

    def add(self, roles: ProcessRoles, gpus: GpuUse, activity: Activity, *, limit: float) -> Assessment | None:
        """The assessment from this inspection and the last, if there was one."""
        last, self._last, self._asked_at = self._last, roles, None
        self.taken_at, self.saw_spin = roles.at, gpus.surely_spin
        gpus_between, self._gpus = self._gpus.then(gpus), gpus
        first_spacing = max(MIN_SPACING, shortest_window(roles), (1 - FIRST_INSPECTION) * limit)
        self._spacing = min(MAX_SPACING, self._spacing * BACK_OFF) or first_spacing
        self._due = roles.at + self._spacing
        if last is None or roles.at - last.at < MIN_SPACING / 2:
            return None
        before, assessment = self.assessment, Classifier(last, roles, gpus_between, activity.ranks_seen).assess()
        if before is None:
            no_work_since = activity.no_work_since(frozen=assessment.frozen)
            self.since = self._condition_since = max(self.since, last.at - FIRST_INSPECTION * limit, no_work_since)
        elif (before.idle, before.still) != (assessment.idle, assessment.still):
            self.since = self._condition_since = last.at
        elif before.condition is not assessment.condition:
            self._condition_since = last.at
        self.assessment = assessment
        return assessment

    def put_off(self, now: float, limit: float) -> None:
        self._due = now + min(IDLE_SPACING, max(MIN_SPACING, BACK_OFF * limit))

    def inspect_within(self, now: float, seconds: float) -> None:
        self._spacing = min(self._spacing, max(MIN_SPACING, seconds))
        self._due = min(self._due or inf, now + self._spacing)
