"""What a job has shown of its own pace, and the limits on silence that follow from it."""

from collections import deque
from statistics import median

from sidecar.detectors.stall.classify import Condition

MIN_LIMIT = 20.0
UNPROVEN_LIMIT = 60.0
"""The limit until the job has been seen to advance."""
STEP_FACTOR = 3.0
MAX_STEP_LIMIT = 300.0
PAUSE_FACTOR = 2.0
PAUSE_MEMORY = 3 * 24 * 3600.0
MAX_PAUSES = 32
RECENT_GAPS = 15
BURST_SECONDS = 0.02

_IDLE = [condition for condition in Condition if condition is not Condition.WORKING]


class LongestRecentPause:
    """The longest of the pauses that are still remembered."""

    def __init__(self) -> None:
        self._pauses: deque[tuple[float, float]] = deque()  # when and how long, each shorter than the one before

    def add(self, now: float, seconds: float) -> None:
        while self._pauses and self._pauses[-1][1] <= seconds:
            self._pauses.pop()
        if len(self._pauses) < MAX_PAUSES:
            self._pauses.append((now, seconds))
        while now - self._pauses[0][0] > PAUSE_MEMORY:
            self._pauses.popleft()
            if not self._pauses:
                self._pauses.append((now, seconds))

    @property
    def seconds(self) -> float:
        return self._pauses[0][1] if self._pauses else 0.0


class StepTiming:
    """Learns how long the job's steps take, and how long it has paused and then gone on."""

    def __init__(self, stall_after: float | None) -> None:
        self.stall_after = stall_after
        self.reports = 0
        """How often the job has shown new steps, in old lines too."""
        self.peers_limit = 0.0
        """The limit of the node that shows the steps, if that is another and training has begun."""
        self.silences = LongestRecentPause()
        """Times without progress that the job came back from, busy or not."""
        self._watched = False
        """True once the time between two reports has been measured."""
        self._gaps: deque[tuple[float, int]] = deque(maxlen=RECENT_GAPS)
        self._pauses: dict[Condition, LongestRecentPause] = {each: LongestRecentPause() for each in _IDLE}

    @property
    def established(self) -> bool:
        """Whether progress can be expected of this job at all."""
        return self.reports >= 2

    def note_steps(self, steps: int, gap: float | None) -> None:
        """`gap` is the time since the last progress, if all of it was watched."""
        if not self.reports:
            self._forget_the_start()
        self.reports += 1
        if gap is None or self.reports == 1:
            return
        self._watched = True
        if gap < BURST_SECONDS and self._gaps:  # a metrics file hands over many steps at once
            gap, earlier_steps = self._gaps.pop()
            steps += earlier_steps
        self._gaps.append((gap, steps))

    def note_peers_limit(self, seconds: float) -> None:
        if seconds and not self.peers_limit:
            self._forget_the_start()
        self.peers_limit = seconds

    def _forget_the_start(self) -> None:
        """How long the start took says nothing about the steps."""
        self._pauses = {each: LongestRecentPause() for each in _IDLE}

    def note_pause(self, now: float, seconds: float, condition: Condition | None) -> None:
        """The job was idle for so long and went on. A healthy wait buys no patience with a deadlock, or the like."""
        for known, pauses in self._pauses.items():
            if condition in (None, known):
                pauses.add(now, seconds)

    @property
    def usual_gap(self) -> float:
        return median(gap for gap, _ in self._gaps) if self._gaps else 0.0

    @property
    def step_seconds(self) -> float | None:
        return median(gap / steps for gap, steps in self._gaps) if self._gaps else None

    def limit(self, condition: Condition | None = None, *, frozen: bool = False) -> float:
        """How long the job may be idle without progress. With no condition, the shortest limit that could apply."""
        if self.stall_after is not None:
            return self.stall_after
        proven = self._watched or (frozen and self.reports > 0) or self.peers_limit > 0
        pause = min(self._pauses[each].seconds for each in ([condition] if condition else _IDLE))
        steps = min(MAX_STEP_LIMIT, STEP_FACTOR * (self.step_seconds or 0))
        return max(MIN_LIMIT if proven else UNPROVEN_LIMIT, PAUSE_FACTOR * pause, steps, self.peers_limit)
