"""When to take the costly look at a quiet job, and what the looks of one silence add up to."""

from sidecar.detectors.stall.activity import Activity, GpuUse
from sidecar.detectors.stall.classify import Assessment, Comparison, shortest_window
from sidecar.detectors.stall.process_roles import ProcessRoles

FIRST_INSPECTION = 0.6
"""The share of the limit at which the first look is taken. The second, which decides, comes at the limit."""
MIN_SPACING = 1.0
BACK_OFF = 3.0
MAX_SPACING_UNDECIDED = 60.0
MAX_SPACING = 600.0
ANSWER_SECONDS = 60.0


class InspectionSchedule:
    """The inspections of one silence. Each is compared with the one before, and they come ever further apart."""

    def __init__(self, began: float) -> None:
        self.assessment: Assessment | None = None
        self.since = began
        """From when the assessment's state has held: stuck, working, or working at one line."""
        self.taken_at = 0.0
        self.saw_spin = False
        self._last: ProcessRoles | None = None
        self._gpus = GpuUse()
        self._asked_at: float | None = None
        self._due: float | None = None
        self._spacing = 0.0

    @property
    def awaited(self) -> bool:
        return self._asked_at is not None

    @property
    def stuck(self) -> Assessment | None:
        return self.assessment if self.assessment and self.assessment.stuck else None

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

    def add(
        self, roles: ProcessRoles, gpus: GpuUse, activity: Activity, *, limit: float, strict: bool
    ) -> Assessment | None:
        """The assessment from this look and the last. With `strict`, a job that freezes starts its clock anew."""
        last, self._last, self._asked_at = self._last, roles, None
        self.taken_at, self.saw_spin = roles.at, gpus.only_spin
        between, self._gpus = self._gpus.then(gpus), gpus
        self._spacing = self._spacing * BACK_OFF or max(
            MIN_SPACING, shortest_window(roles), (1 - FIRST_INSPECTION) * limit
        )
        self._due = roles.at + self._spacing
        if last is None or roles.at - last.at < MIN_SPACING / 2:
            return None
        before, assessment = self.assessment, Comparison(last, roles, between, activity.ranks_seen).assessment()
        if before is None:
            self.since = max(
                self.since, last.at - FIRST_INSPECTION * limit, activity.no_work_since(frozen=assessment.frozen)
            )
        elif (before.stuck, before.still) != (assessment.stuck, assessment.still) or (
            strict and assessment.frozen > before.frozen
        ):
            self.since = last.at
        self.assessment = assessment
        return assessment

    def put_off(self, now: float, limit: float) -> None:
        self._due = now + min(MAX_SPACING_UNDECIDED, max(MIN_SPACING, BACK_OFF * limit))

    def inspect_within(self, now: float, seconds: float) -> None:
        self._spacing = min(self._spacing, MAX_SPACING, max(MIN_SPACING, seconds))
        self._due = now + self._spacing
