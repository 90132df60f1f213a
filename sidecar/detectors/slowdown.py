"""`slowdown`: the job has run well below its own pace for a sustained time."""

from collections import deque
from statistics import median
from typing import NamedTuple

from sidecar.detectors.base import Detector, Run
from sidecar.detectors.stall.blame import loader_workers, waits_for_input
from sidecar.detectors.stall.cast import Actor, Cast
from sidecar.detectors.stall.wording import place, reword
from sidecar.model import Evidence, Incident, Kind, Severity
from sidecar.observations import Advance, LogGap, Observation, OutputBlocked
from sidecar.observations.processes import Inspection
from sidecar.rules.frames import FrameMeaning, built_in_frames
from sidecar.text import step_time

KEY = "slowdown"
SLOW_FACTOR = 2.0
RECOVERED_FACTOR = 1.4
SLOW_SHARE = 0.8
MIN_LAPS = 5
MIN_BASELINE_LAPS = 3
MAX_LAPS = 600
# A lap and the time that counts as sustained both grow with the history, between these bounds.
LAP_SECONDS, LAP_SHARE = (1.0, 30.0), 0.01
SUSTAINED_SECONDS, SUSTAINED_SHARE = (30.0, 300.0), 0.1
# The first steps come from a full prefetch queue, so a pace takes this many steps, or this long, to be believed.
BASELINE_STEPS, BASELINE_SECONDS = 30, 300.0
LOOKS = 5
LOOKS_SECONDS = 20.0
LOADER_SHARE = 0.5


class Lap(NamedTuple):
    seconds: float
    steps: int

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps


class SlowdownDetector(Detector):
    wants = (Advance, Inspection, LogGap, OutputBlocked)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._history: deque[Lap] = deque(maxlen=MAX_LAPS)
        self._history_seconds = 0.0
        self._usual: float | None = None
        self._recent: deque[Lap] = deque(maxlen=MAX_LAPS)
        """The laps since the pace last looked normal."""
        self._latest: deque[Lap] = deque(maxlen=MIN_LAPS)
        self._lap_began: float | None = None
        self._lap_steps = 0
        self._last_advance = 0.0
        self._output_blocked = False
        self._looking_since: float | None = None
        self._asked = 0
        self._sightings: list[Actor | None] = []
        """For each look, the trainer that was waiting for its loader."""

    def observe(self, observation: Observation) -> None:
        if not self.run.live:
            return
        match observation:
            case Advance(steps=steps) if steps and not self.run.catching_up and not self._output_blocked:
                self._advance(steps)
            case Inspection():
                if self._looking_since is not None:
                    trainers = Cast(observation, built_in_frames(), self.run.now).trainers
                    self._sightings.append(next(filter(waits_for_input, trainers), None))
            case OutputBlocked():
                self._output_blocked, self._lap_began = observation.blocked, None
            case _:  # an evaluation, old lines or lost ones: this lap's time is not training time
                self._lap_began = None

    def tick(self) -> None:
        if self._looking_since is None or self.run.exit:
            return
        can_look = self.run.sources_up.get("processes") and self.run.now - self._looking_since < LOOKS_SECONDS
        if len(self._sightings) >= LOOKS or not can_look:
            self._open()
        elif self._asked <= len(self._sightings):
            self._asked += 1
            self.run.inspections_wanted += 1

    def finish(self) -> None:
        if self._looking_since is not None:
            self._open()

    def _advance(self, steps: int) -> None:
        """A lap ends with the first report that comes late enough, together with the rest of its burst."""
        now = self.run.now
        if self._lap_began is None:
            self._lap_began, self._lap_steps = now, 0
        elif now > self._lap_began:
            seconds = self._last_advance - self._lap_began
            shortest = _between(LAP_SECONDS, LAP_SHARE * self._history_seconds)
            if seconds >= shortest and self._lap_steps and now > self._last_advance:
                self._add(Lap(seconds, self._lap_steps))
                self._lap_began, self._lap_steps = self._last_advance, 0
            self._lap_steps += steps
        self._last_advance = now

    def _add(self, lap: Lap) -> None:
        self._latest.append(lap)
        self._recent.append(lap)
        if self._usual is None:
            self._accept_recent()
        elif self.run.ledger.is_open(KEY) or self._looking_since is not None:
            if _pace(self._latest) < RECOVERED_FACTOR * self._usual:
                self.run.ledger.resolve(KEY)
                self._looking_since = None
                self._recent.clear()
        else:
            self._judge(self._usual)

    def _judge(self, usual: float) -> None:
        slow = [lap.seconds for lap in self._recent if lap.step_seconds >= SLOW_FACTOR * usual]
        if len(slow) < SLOW_SHARE * len(self._recent):
            self._accept_recent()
        # The longest lap is left out, since it may hold a checkpoint or a stall.
        elif len(slow) >= MIN_LAPS and sum(slow) - max(slow) >= self._sustained:
            self._looking_since, self._asked, self._sightings = self.run.now, 0, []

    @property
    def _sustained(self) -> float:
        return _between(SUSTAINED_SECONDS, SUSTAINED_SHARE * self._history_seconds)

    def _accept_recent(self) -> None:
        self._history.extend(self._recent)
        self._history_seconds += sum(lap.seconds for lap in self._recent)
        self._recent.clear()
        believable = (
            self._history_seconds >= BASELINE_SECONDS or sum(lap.steps for lap in self._history) >= BASELINE_STEPS
        )
        if len(self._history) >= MIN_BASELINE_LAPS and believable:
            self._usual = _pace(self._history)

    def _open(self) -> None:
        assert self._usual
        self._looking_since = None
        usual, now, lasted = self._usual, _pace(self._recent), sum(lap.seconds for lap in self._recent)
        waiting = [trainer for trainer in self._sightings if trainer]
        loader = len(waiting) > LOADER_SHARE * len(self._sightings)
        summary = f"Training is {now / usual:.1f} times slower than before"
        reason = f"The pace has stayed this low for {step_time(lasted)}."
        advice = (
            "Look for what changed: other work on the machine, a throttled GPU, a slow rank or network, a new phase."
        )
        if loader:
            summary += ", and the time goes to the data loader"
            reason += f" The trainer was waiting for a batch in {len(waiting)} of {len(self._sightings)} looks."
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
            step=self.run.tracker.progress.step,
            rank=ranks.pop() if loader and len(ranks) == 1 else None,
            details={"step_seconds": round(now, 4), "usual_step_seconds": round(usual, 4), "loader_bound": loader},
            evidence=_loader_lines(waiting) if loader else (),
        )
        self.run.ledger.open(KEY, incident)
        reword(self.run.ledger, KEY, incident)


def _loader_lines(trainers: list[Actor]) -> tuple[Evidence, ...]:
    actors = (actor for trainer in trainers for actor in (trainer, *loader_workers(trainer)))
    lines = (s.line for actor in actors for s in actor.strands if FrameMeaning.PRODUCER in s.meanings)
    places = dict.fromkeys(place(line) for line in lines if line)
    return tuple(Evidence("stacks", None, f"The loader was at {where}") for where in places)


def _pace(laps: deque[Lap]) -> float:
    return median(lap.step_seconds for lap in laps)


def _between(bounds: tuple[float, float], value: float) -> float:
    return min(bounds[1], max(bounds[0], value))
