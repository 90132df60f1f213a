"""All that is known about the job, and the read-only view of it that detectors get."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Protocol

from msgspec.structs import replace

from sidecar.job.attempts import AttemptTracker
from sidecar.job.checkpoints import CheckpointTracker
from sidecar.job.lifecycle import Lifecycle, LifecycleTracker
from sidecar.job.resources import Resources
from sidecar.job.steps import Step
from sidecar.model import STALL_KINDS, Incident, Progress, Report
from sidecar.observations import CatchingUp, JobExit, LogEnd, Observation, OutputBlocked, Reading, SourceStatus
from sidecar.observations.errors import Elaboration, Finding, Milestone
from sidecar.observations.nodes import PeerFacts


class JobView(Protocol):
    """What a detector may know. It already takes in the observation that the detector is handed."""

    @property
    def live(self) -> bool: ...

    @property
    def started_at(self) -> float: ...

    @property
    def now(self) -> float:
        """Unix seconds that never go back. The time jumps over a suspension, and stands still under `scan`."""

    @property
    def lifecycle(self) -> Lifecycle: ...

    @property
    def progress(self) -> Progress: ...

    @property
    def steps_total(self) -> int | None:
        """Training steps so far. It never goes back."""

    def at_current_step(self, reading: Reading) -> Step:
        """Places a line that tells of no progress itself, such as a notice of an overflow."""

    @property
    def last_progress_at(self) -> float | None: ...

    @property
    def checkpoints(self) -> CheckpointTracker:
        """Those of the whole run, through all attempts. Detectors only read it."""

    @property
    def catching_up(self) -> bool:
        """A source is still reading what was written before we came."""

    @property
    def output_blocked(self) -> bool:
        """The user's terminal or pipe is not taking the job's output."""

    @property
    def sources_up(self) -> Mapping[str, bool]: ...

    @property
    def peers(self) -> PeerFacts:
        """What the nodes of the job have seen between them."""

    @property
    def oom_ruled_out(self) -> bool:
        """The kernel counts out-of-memory kills, and has counted none lately."""

    @property
    def incidents(self) -> tuple[Incident, ...]:
        """The attempt's incidents as they stood before this observation, whatever the order of the detectors."""

    @property
    def stalled(self) -> bool:
        """A stall is critical."""


class JobState:
    """Takes each observation before the detectors do. Only the engine changes it."""

    def __init__(self, *, started_at: float, live: bool) -> None:
        self.started_at = self.now = started_at
        self.live = live
        self.attempts = AttemptTracker()
        self.steps_total: int | None = None
        self.last_progress_at: float | None = None
        self.resources = Resources()
        self.checkpoints = CheckpointTracker(live=live)
        self.ended_at: datetime | None = None
        self.output_blocked = False
        self.peers = PeerFacts()
        self.sources_up: dict[str, bool] = {}
        self.incidents: tuple[Incident, ...] = ()
        self._lifecycle = LifecycleTracker(live=live)
        self._pace_from: tuple[float, int] | None = None
        self._catching_up: set[str] = set()
        self._newest_attempt = 1, False

    def restore(self, report: Report, steps_total: int | None) -> None:
        """Carries on from an earlier monitor."""
        self.attempts.restore(report.attempts)
        self.attempts.current.steps.restore(report.progress, steps_total)
        self.checkpoints.restore(report.checkpoints)
        self.steps_total = steps_total

    def set_time(self, now: float) -> None:
        self.now = max(self.now, now)

    def tick(self) -> None:
        self._lifecycle.tick(self.now)

    def timestamp(self) -> datetime | None:
        return datetime.fromtimestamp(int(self.now), UTC) if self.live else None

    def resolve(self, reading: Reading) -> Step:
        attempt = self.attempts.route(reading)
        self._follow_attempts()
        is_first = not attempt.steps.steps_total
        step = attempt.steps.resolve(reading, self.now)
        if is_first and step.gained and attempt.number > 1 and attempt.start == "launch":
            step = replace(step, gained=1, shown=1)  # it resumes from a checkpoint, whose steps have been counted
        if attempt.steps.steps_total is not None:
            self.steps_total = (self.steps_total or 0) + (step.gained or 0)
        if step.gained is not None:
            self.last_progress_at = self.now
            # The steps before a resumption, and those read from an old log, took none of the time that we watched.
            if not self._pace_from or self._pace_from[0] == self.now or self.catching_up:
                self._pace_from = self.now, self.steps_total or 0
        self.attempts.note_step(attempt, step)
        self._lifecycle.note_step(step, self.attempts.shown.steps.count, self.now)
        self.checkpoints.timeline.note(step, self.now, in_trial=attempt.announced)
        return step

    def note(self, observation: Observation) -> None:
        match observation:
            case Finding():
                self.attempts.note_finding(observation)
            case Elaboration():
                self.attempts.note_crash(observation.finding)
            case Milestone():
                self.attempts.note_milestone(observation)
            case LogEnd() if not self.live and (self.attempts.current.has_errors or len(self.attempts.all) > 1):
                self.attempts.close()
        self._follow_attempts()
        self._lifecycle.note(observation, self.now)
        self.resources.note(observation, self.now)
        self.checkpoints.note(observation)
        match observation:
            case SourceStatus():
                self.sources_up[observation.source] = observation.up
            case CatchingUp(catching_up=True):
                self._catching_up.add(observation.source)
            case CatchingUp():
                self._catching_up.discard(observation.source)
            case OutputBlocked():
                self.output_blocked = observation.blocked
            case PeerFacts():
                self.peers = observation
            case JobExit():
                self.ended_at = self.timestamp()

    def _follow_attempts(self) -> None:
        attempt = self.attempts.current
        if (attempt.number, attempt.announced) > self._newest_attempt:
            if attempt.number - 1 in self.attempts.all:
                self.attempts.all[attempt.number - 1].ended_at = self.timestamp()
            self._newest_attempt = attempt.number, attempt.announced
            self._lifecycle.begin_attempt(is_trial=attempt.announced)

    @property
    def lifecycle(self) -> Lifecycle:
        return self._lifecycle.current

    @property
    def progress(self) -> Progress:
        return self.attempts.shown.steps.progress

    def at_current_step(self, reading: Reading) -> Step:
        return self.attempts.current.steps.at_current_step(reading)

    @property
    def seconds_per_step(self) -> float | None:
        if not (self._pace_from and self.last_progress_at and self.steps_total):
            return None
        since, steps_then = self._pace_from
        steps = self.steps_total - steps_then
        return (self.last_progress_at - since) / steps if steps else None

    @property
    def catching_up(self) -> bool:
        return bool(self._catching_up)

    @property
    def oom_ruled_out(self) -> bool:
        return self.resources.rules_out_oom_kill(self.now, self.last_progress_at)

    @property
    def stalled(self) -> bool:
        return any(incident.failing and incident.kind in STALL_KINDS for incident in self.incidents)
