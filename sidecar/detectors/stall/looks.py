"""When to take the costly look at a quiet job, and what the looks of one silence add up to."""

from sidecar.detectors.stall.activity import Activity, GpuUse
from sidecar.detectors.stall.blame import Comparison, Finding, shortest_window
from sidecar.detectors.stall.cast import Cast

FIRST_LOOK = 0.6
"""The share of the limit at which the first look is taken. The second, which decides, comes at the limit."""
MIN_SPACING = 1.0
BACK_OFF = 3.0
MAX_SPACING_UNDECIDED = 60.0
MAX_SPACING = 600.0
ANSWER_SECONDS = 60.0


class Looks:
    """The inspections of one silence. Each is compared with the one before, and they come ever further apart."""

    def __init__(self, began: float) -> None:
        self.finding: Finding | None = None
        self.since = began
        """From when the finding's state has held: stuck, working, or working at one line."""
        self.taken_at = 0.0
        self.saw_spin = False
        self._last: Cast | None = None
        self._gpus = GpuUse()
        self._asked_at: float | None = None
        self._due: float | None = None
        self._spacing = 0.0

    @property
    def awaited(self) -> bool:
        return self._asked_at is not None

    @property
    def stuck(self) -> Finding | None:
        return self.finding if self.finding and self.finding.stuck else None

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

    def add(self, cast: Cast, gpus: GpuUse, activity: Activity, *, limit: float, strict: bool) -> Finding | None:
        """The finding from this look and the last. With `strict`, a job that freezes starts its clock anew."""
        last, self._last, self._asked_at = self._last, cast, None
        self.taken_at, self.saw_spin = cast.at, gpus.only_spin
        between, self._gpus = self._gpus.then(gpus), gpus
        self._spacing = self._spacing * BACK_OFF or max(MIN_SPACING, shortest_window(cast), (1 - FIRST_LOOK) * limit)
        self._due = cast.at + self._spacing
        if last is None or cast.at - last.at < MIN_SPACING / 2:
            return None
        before, finding = self.finding, Comparison(last, cast, between, activity.ranks_seen).finding()
        if before is None:
            self.since = max(self.since, last.at - FIRST_LOOK * limit, activity.no_work_since(frozen=finding.frozen))
        elif (before.stuck, before.still) != (finding.stuck, finding.still) or (
            strict and finding.frozen > before.frozen
        ):
            self.since = last.at
        self.finding = finding
        return finding

    def put_off(self, now: float, limit: float) -> None:
        self._due = now + min(MAX_SPACING_UNDECIDED, max(MIN_SPACING, BACK_OFF * limit))

    def look_within(self, now: float, seconds: float) -> None:
        self._spacing = min(self._spacing, MAX_SPACING, max(MIN_SPACING, seconds))
        self._due = now + self._spacing
