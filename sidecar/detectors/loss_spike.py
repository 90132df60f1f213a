"""`loss_spike`: the main loss leaps far beyond its own noise and comes back, or explodes.

A loss that steps up to a new level and goes on from there is another stage of training, and is left alone.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import islice, pairwise

from sidecar.detectors.base import Detector, Run
from sidecar.detectors.phrases import at_step, evidence_of, subject
from sidecar.detectors.recency import RecentTable
from sidecar.model import Incident, Kind, Severity
from sidecar.observations import Observation, Reading

KEY = "loss:spike"

WINDOW_READINGS = 100
MIN_READINGS = 15
LEVEL_READINGS = 10
NOISE_FACTOR = 4
"""A spike rises this many times the largest rise in the window..."""
NOISE_POWER = 1.5
"""...and, since small losses are noisy in proportion, its largest ratio to this power..."""
LEVEL_FRACTION = 0.5
RANGE_FRACTION = 0.2
"""...and these fractions of the loss's level and of all the ground that it has covered."""
RETURN_READINGS = 20
EXPLOSION_FACTOR = 30
"""Times the largest value that the run had shown `RETURN_READINGS` ago."""
EARLY_EXPLOSION_FACTOR = 1e6
"""The same, before there are `MIN_READINGS`."""
UNFINISHED_FACTOR = 3
"""The same, for a leap that the run ends in."""
GAP_FACTOR = 20
CALM_READINGS = 20


@dataclass(slots=True)
class _Leap:
    before: Reading
    peak: Reading
    level: float
    back_below: float
    step: int | None
    position: int
    values: list[float] = field(default_factory=list)
    reported: bool = False


@dataclass(slots=True)
class _Series:
    name: str
    last: Reading
    position: int
    readings_needed: int
    spacing: int = 0
    values: deque[float] = field(default_factory=lambda: deque(maxlen=WINDOW_READINGS))
    lowest: float = math.inf
    highest: float = -math.inf
    ceiling: float = 0.0
    leap: _Leap | None = None

    def add(self, value: float) -> None:
        self.values.append(value)
        self.lowest, self.highest = min(self.lowest, value), max(self.highest, value)
        self.ceiling = max(self.ceiling, abs(self.values[max(-len(self.values), -RETURN_READINGS)]))

    def level_left_by(self, value: float) -> float | None:
        """The recent level, if the value is far above it."""
        if len(self.values) < self.readings_needed:
            return None
        least = RANGE_FRACTION * (self.highest - self.lowest)
        if value - self.values[-1] <= max(least, LEVEL_FRACTION * abs(self.values[-1])):
            return None
        level = max(islice(reversed(self.values), LEVEL_READINGS))
        if value - level <= max(least, LEVEL_FRACTION * abs(level)) or self.highest == self.lowest == 0:
            return None
        if value - level <= NOISE_FACTOR * max(after - before for before, after in pairwise(self.values)):
            return None
        if min(self.values) > 0:
            ratio = max(math.log(after) - math.log(before) for before, after in pairwise(self.values))
            if math.log(value) - math.log(level) <= NOISE_POWER * ratio:
                return None
        return level


class SpikeDetector(Detector):
    wants = (Reading,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._series: RecentTable[tuple[str, int | None, str], _Series] = RecentTable()
        self._reported_to = -1
        self._calm = 0

    def observe(self, observation: Observation) -> None:
        if not isinstance(observation, Reading) or not observation.training:
            return
        name = self.run.tracker.main_name or ""
        value = observation.losses.get(name, math.nan)
        if not math.isfinite(value):
            return
        key, position = (observation.source, observation.rank, name), self.run.tracker.position
        series = self._series.get(key)
        if series is None or _is_new_stage(series, observation):
            series = self._series[key] = _Series(name, observation, position, MIN_READINGS)
        elif position - series.position > GAP_FACTOR * series.spacing > 0:
            # A few readings from the middle of a huge log say too little about its noise.
            series = self._series[key] = _Series(name, observation, position, WINDOW_READINGS)
        elif position == series.position and value == series.last.losses[name]:
            return
        self._judge(series, observation, value)
        series.last, series.position = observation, position

    def finish(self) -> None:
        for series in self._series.values():
            leap = series.leap
            if leap and not leap.reported and leap.values[-1] > UNFINISHED_FACTOR * series.ceiling:
                self._report(series, leap, "The run ended before it came back.")

    def _judge(self, series: _Series, reading: Reading, value: float) -> None:
        series.spacing = self.run.tracker.position - series.position or series.spacing
        factor = EXPLOSION_FACTOR if len(series.values) >= MIN_READINGS else EARLY_EXPLOSION_FACTOR
        exploded = bool(series.values) and value > factor * max(series.ceiling, 1)
        # A running mean starts each epoch from a single batch.
        restarted = (reading.step or 0) < (series.last.step or 0)
        if series.leap is None:
            level = series.values[-1] if exploded else None if restarted else series.level_left_by(value)
            if level is None:
                series.add(value)
                self._calm_down()
                return
            tracker = self.run.tracker
            back_below = level + RANGE_FRACTION * min(value - level, max(abs(level), series.highest - series.lowest))
            series.leap = _Leap(series.last, reading, level, back_below, tracker.step, tracker.position)
        self._follow(series, series.leap, reading, value, exploded)

    def _follow(self, series: _Series, leap: _Leap, reading: Reading, value: float, exploded: bool) -> None:
        leap.values.append(value)
        if value > leap.peak.losses[series.name]:
            leap.peak = reading
        if exploded and not leap.reported:
            self._report(series, leap, "That is far above anything that this run has shown.")
        if value <= leap.back_below:
            if not leap.reported:
                self._report(series, leap, f"That is far beyond its noise. It came back to {value:g}.")
            series.leap = None
            series.add(value)
        elif len(leap.values) >= RETURN_READINGS:
            if leap.reported:
                del leap.values[0]
                return
            series.leap = None
            series.values.clear()
            for held in leap.values:
                series.add(held)

    def _calm_down(self) -> None:
        self._calm += 1
        if self._calm == CALM_READINGS:
            self.run.ledger.resolve(KEY)

    def _report(self, series: _Series, leap: _Leap, reason: str) -> None:
        leap.reported = True
        if leap.position <= self._reported_to:  # another rank or file tells of the same steps
            return
        self._reported_to, self._calm = self.run.tracker.position + 1, 0
        before, peak = leap.before.losses[series.name], leap.peak.losses[series.name]
        where = at_step(leap.step, rank=leap.peak.rank)
        incident = Incident(
            kind=Kind.LOSS_SPIKE,
            severity=Severity.WARNING,
            summary=f"{subject(series.name)} leapt from {before:g} to {peak:g}{where}.",
            reason=f"It had been at or below {leap.level:g}. {reason}",
            advice=(
                "One spike that passes needs nothing. If the loss stays up or spikes keep coming, look at the batches "
                "around this step, lower the learning rate or clip gradients, and keep a checkpoint from before it."
            ),
            step=leap.step,
            rank=leap.peak.rank,
            details={"name": series.name, "before": before, "peak": peak},
            evidence=(evidence_of(leap.before), evidence_of(leap.peak)),
        )
        self.run.ledger.open(KEY, incident)


def _is_new_stage(series: _Series, reading: Reading) -> bool:
    """Epochs counted afresh, or another number of steps to go."""
    last = series.last
    if reading.epoch is not None and last.epoch is not None and reading.epoch < last.epoch:
        return True
    return reading.total_steps is not None and last.total_steps not in (None, reading.total_steps)
