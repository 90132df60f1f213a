"""`slowdown`: the job has run well below its own pace for a sustained time."""

from collections import deque
from statistics import median
from typing import NamedTuple

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.stall.classify import waits_for_input
from sidecar.detectors.stall.message import place
from sidecar.detectors.stall.process_roles import Process, ProcessRoles
from sidecar.job.steps import Step
from sidecar.model import Evidence, Incident, Kind, Severity
from sidecar.observations import LogGap, Observation, OutputBlocked
from sidecar.observations.processes import Inspection
from sidecar.rules.frames import FrameMeaning
from sidecar.text import step_time

KEY = "slowdown"
SLOW_FACTOR = 2.0
RECOVERED_FACTOR = 1.4
SLOW_SHARE = 0.8
MIN_STRETCHES = 5
MIN_BASELINE_STRETCHES = 3
MAX_STRETCHES = 600
# A stretch and the time that counts as sustained both grow with the history, between these bounds.
STRETCH_SECONDS, STRETCH_SHARE = (1.0, 30.0), 0.01
SUSTAINED_SECONDS, SUSTAINED_SHARE = (30.0, 300.0), 0.1
# The first steps come from a full prefetch queue, so a pace takes this many steps, or this long, to be believed.
BASELINE_STEPS, BASELINE_SECONDS = 30, 300.0
INSPECTIONS = 5
INSPECTIONS_SECONDS = 20.0
LOADER_SHARE = 0.5


class TimedSteps(NamedTuple):
    seconds: float
    steps: int

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps


class SlowdownDetector(Detector):
    """Times the job in stretches of several steps, and compares the recent ones with the median of all before.

    Before it reports a slowdown, it inspects the job a few times to see whether the time goes to the data loader.
    """

    wants = (Step, Inspection, LogGap, OutputBlocked)
    needs_clock = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._history: deque[TimedSteps] = deque(maxlen=MAX_STRETCHES)
        self._history_seconds = 0.0
        self._usual: float | None = None
        self._recent: deque[TimedSteps] = deque(maxlen=MAX_STRETCHES)
        """The stretches since the pace last looked normal."""
        self._latest: deque[TimedSteps] = deque(maxlen=MIN_STRETCHES)
        self._stretch_began: float | None = None
        self._stretch_steps = 0
        self._last_advance = 0.0
        self._rules = context.rules
        self._inspecting_since: float | None = None
        self._asked = 0
        self._waiting_trainers: list[Process | None] = []
        """For each inspection, the trainer that was waiting for its loader."""

    def observe(self, observation: Observation) -> None:
        match observation:
            case Step() if observation.gained is None:
                pass
            case Step() if observation.gained and not self.job.catching_up and not self.job.output_blocked:
                self._advance(observation.gained)
            case Inspection():
                if self._inspecting_since is not None:
                    trainers = ProcessRoles(observation, self._rules.frames, self.job.now).trainers
                    self._waiting_trainers.append(next(filter(waits_for_input, trainers), None))
            case _:  # an evaluation, or old, lost or blocked output: this is not training time
                self._stretch_began = None

    def tick(self) -> None:
        if self._inspecting_since is None or self.job.lifecycle.exit:
            return
        can_inspect = (
            self.job.sources_up.get("processes") and self.job.now - self._inspecting_since < INSPECTIONS_SECONDS
        )
        if len(self._waiting_trainers) >= INSPECTIONS or not can_inspect:
            self._open()

    def wants_inspection(self) -> bool:
        if self._inspecting_since is None or self.job.lifecycle.exit or self._asked > len(self._waiting_trainers):
            return False
        self._asked += 1
        return True

    def finish(self) -> None:
        if self._inspecting_since is not None:
            self._open()

    def _advance(self, steps: int) -> None:
        """A stretch ends with the first report that comes late enough, together with the rest of its burst."""
        now = self.job.now
        if self._stretch_began is None:
            self._stretch_began, self._stretch_steps = now, 0
        elif now > self._stretch_began:
            seconds = self._last_advance - self._stretch_began
            shortest = _between(STRETCH_SECONDS, STRETCH_SHARE * self._history_seconds)
            if seconds >= shortest and self._stretch_steps and now > self._last_advance:
                self._add(TimedSteps(seconds, self._stretch_steps))
                self._stretch_began, self._stretch_steps = self._last_advance, 0
            self._stretch_steps += steps
        self._last_advance = now

    def _add(self, stretch: TimedSteps) -> None:
        self._latest.append(stretch)
        self._recent.append(stretch)
        if self._usual is None:
            self._accept_recent()
        elif self.store.is_open(KEY) or self._inspecting_since is not None:
            if _median_step_seconds(self._latest) < RECOVERED_FACTOR * self._usual:
                self.store.resolve(KEY)
                self._inspecting_since = None
                self._recent.clear()
        else:
            self._judge(self._usual)

    def _judge(self, usual: float) -> None:
        slow = [stretch.seconds for stretch in self._recent if stretch.step_seconds >= SLOW_FACTOR * usual]
        if len(slow) < SLOW_SHARE * len(self._recent):
            self._accept_recent()
        # The longest stretch is left out, since it may hold a checkpoint or a stall.
        elif len(slow) >= MIN_STRETCHES and sum(slow) - max(slow) >= self._sustained:
            self._inspecting_since, self._asked, self._waiting_trainers = self.job.now, 0, []

    @property
    def _sustained(self) -> float:
        return _between(SUSTAINED_SECONDS, SUSTAINED_SHARE * self._history_seconds)

    def _accept_recent(self) -> None:
        self._history.extend(self._recent)
        self._history_seconds += sum(stretch.seconds for stretch in self._recent)
        self._recent.clear()
        believable = (
            self._history_seconds >= BASELINE_SECONDS
            or sum(stretch.steps for stretch in self._history) >= BASELINE_STEPS
        )
        if len(self._history) >= MIN_BASELINE_STRETCHES and believable:
            self._usual = _median_step_seconds(self._history)

    def _open(self) -> None:
        assert self._usual
        self._inspecting_since = None
        usual, now, lasted = (
            self._usual,
            _median_step_seconds(self._recent),
            sum(stretch.seconds for stretch in self._recent),
        )
        waiting = [trainer for trainer in self._waiting_trainers if trainer]
        inspections = len(self._waiting_trainers)
        loader = len(waiting) > LOADER_SHARE * inspections
        summary = f"Training is {now / usual:.1f} times slower than before"
        reason = f"The pace has stayed this low for {step_time(lasted)}."
        advice = (
            "Look for what changed: other work on the machine, a throttled GPU, a slow rank or network, a new phase."
        )
        if loader:
            summary += ", and the time goes to the data loader"
            reason += f" The trainer was waiting for a batch in {len(waiting)} of {inspections} inspections."
            advice = (
                "Check the storage that the data comes from and the cost of preparing a sample, or add loader workers."
            )
        ranks = {trainer.rank for trainer in waiting}
        incident = Incident(
            kind=Kind.SLOWDOWN,
            severity=Severity.WARNING,
            summary=f"{summary}: a step takes {step_time(now)}, up from {step_time(usual)}.",
            reason=reason,
            advice=advice,
            step=self.job.progress.step,
            rank=ranks.pop() if loader and len(ranks) == 1 else None,
            details={
                "step_seconds": round(now, 4),
                "usual_step_seconds": round(usual, 4),
                "slow_seconds": round(lasted),
                "loader_bound": loader,
            },
            evidence=_loader_lines(waiting) if loader else (),
        )
        self.store.reword(KEY, incident)


def _loader_lines(trainers: list[Process]) -> tuple[Evidence, ...]:
    processes = (process for trainer in trainers for process in (trainer, *trainer.loader_workers))
    lines = (s.line for process in processes for s in process.threads if FrameMeaning.PRODUCER in s.meanings)
    places = dict.fromkeys(place(line) for line in lines if line)
    return tuple(Evidence("stacks", None, f"The loader was at {where}") for where in places)


def _median_step_seconds(stretches: deque[TimedSteps]) -> float:
    return median(stretch.step_seconds for stretch in stretches)


def _between(bounds: tuple[float, float], value: float) -> float:
    return min(bounds[1], max(bounds[0], value))
