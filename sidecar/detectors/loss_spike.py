"""`loss_spike`: the main loss leaps far beyond its own noise and comes back, or explodes.

A loss that steps up to a new level and goes on from there is another stage of training, and is left alone.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import islice, pairwise

from cachetools import FIFOCache
from msgspec.structs import replace

from sidecar.detectors.base import Context, Detector
from sidecar.job.steps import MAX_ORIGINS, Origin, Step, loss_in_words
from sidecar.model import Incident, Kind, Severity
from sidecar.observations import Observation
from sidecar.observations.stretch import Column
from sidecar.parsing.names import LossPriority, loss_priority
from sidecar.text import at_step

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
LEAP_FROM_ZERO = 1.0
"""A policy's loss hovers at zero, so it has no level to be far above. It must rise by this much."""
LONE_FACTOR = 2
"""A leap of a single reading must reach this many times the level."""
RETURN_READINGS = 20
EXPLOSION_FACTOR = 30
"""Times the largest value that the run had shown `RETURN_READINGS` ago."""
EARLY_EXPLOSION_FACTOR = 1e6
"""The same, before there are `MIN_READINGS`."""
UNFINISHED_FACTOR = 3
"""The same, for a leap that the run ends in."""
CALM_READINGS = 20


@dataclass(slots=True)
class _Leap:
    """A rise far above the recent level, followed until the loss comes back or stays."""

    before: Step
    peak: Step
    level: float
    back_below: float
    first: Step
    values: list[float] = field(default_factory=list)
    reported: bool = False


@dataclass(slots=True)
class _RecentLosses:
    """The recent values of one loss from one origin."""

    name: str
    last: Step
    values: deque[float] = field(default_factory=lambda: deque(maxlen=WINDOW_READINGS))
    lowest: float = math.inf
    highest: float = -math.inf
    ceiling: float = 0.0
    leap: _Leap | None = None

    @property
    def is_term(self) -> bool:
        return len(self.last.losses) > 1 and loss_priority(self.name) == LossPriority.TERM

    def add(self, value: float) -> None:
        self.values.append(value)
        self.lowest, self.highest = min(self.lowest, value), max(self.highest, value)
        self.ceiling = max(self.ceiling, abs(self.values[max(-len(self.values), -RETURN_READINGS)]))

    def extend(self, values: Column) -> None:
        """The same as adding each."""
        if len(values) > WINDOW_READINGS:
            old, values = values[:-WINDOW_READINGS], values[-WINDOW_READINGS:]
            lowest, highest = float(old.min()), float(old.max())
            self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, highest)
            self.ceiling = max(self.ceiling, -lowest, highest)
        new = values.tolist()
        self.lowest, self.highest = min(self.lowest, *new), max(self.highest, *new)
        recent = [*islice(self.values, max(0, len(self.values) - RETURN_READINGS), None), *new]
        self.ceiling = max(self.ceiling, *map(abs, recent[: max(1, len(recent) - RETURN_READINGS + 1)]))
        self.values.extend(new)

    def level_left_by(self, value: float) -> float | None:
        """The recent level, if the value is far above it."""
        if len(self.values) < MIN_READINGS:
            return None
        least = RANGE_FRACTION * (self.highest - self.lowest)
        if self.lowest <= 0 and self.highest < LEAP_FROM_ZERO:
            least = LEAP_FROM_ZERO
        if self.is_term and value <= self.highest:
            return None  # terms trade off against each other, as a GAN's do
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


class LossSpikeDetector(Detector):
    wants = (Step,)
    per_attempt = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._series: FIFOCache[tuple[Origin, str], _RecentLosses] = FIFOCache(MAX_ORIGINS)
        self._reported_to = -1
        self._calm = 0
        self._before_last: tuple[int, Incident | None] | None = None
        """The position of the last leap that was reported, and the incident as it was before that."""

    def observe(self, observation: Observation) -> None:
        if not isinstance(observation, Step) or not observation.training:
            return
        self._yield_to_divergence()
        step, name = observation, observation.main_loss or ""
        value = step.losses.get(name, math.nan)
        if not math.isfinite(value):
            return
        key = step.origin, name
        series = self._series.get(key)
        if series is None or step.stage != series.last.stage:
            series = self._series[key] = _RecentLosses(name, step)
            is_repeat = False
        elif step.earlier and step.earlier.losses is not None and name == next(iter(step.losses)):
            losses, steps = step.earlier.losses, step.earlier.steps
            self._take_stretch(series, losses, steps)
            is_repeat = steps is not None and (steps[-1], losses[-1]) == (step.number, value)
        else:
            is_repeat = step.position == series.last.position and value == series.last.losses[name]
        if not is_repeat:
            self._judge(series, step, value)
        series.last = step

    def finish(self) -> None:
        self._yield_to_divergence()
        for series in self._series.values():
            leap = series.leap
            if leap and not leap.reported and leap.values[-1] > UNFINISHED_FACTOR * series.ceiling:
                self._report(series, leap, series.last, "The run ended before it came back.")

    def _yield_to_divergence(self) -> None:
        """Takes back a leap that turned out to be the start of a divergence."""
        if self._before_last is None:
            return
        position, known = self._before_last
        rises = (incident for incident in self.job.incidents if incident.kind is Kind.DIVERGENCE)
        if any((rise.steps_trained or 0) <= position <= rise.details.get("until_steps_trained", -1) for rise in rises):
            self._before_last = None
            if known:
                self.store.put(KEY, replace(known, resolved=True))
            else:
                self.store.withdraw(KEY)

    def _take_stretch(self, series: _RecentLosses, losses: Column, steps: "Column | None") -> None:
        """No leap begins in a stretch, but a long one may end there."""
        if series.leap:
            is_back = losses <= series.leap.back_below
            if not is_back.any():
                return
            series.leap, losses = None, losses[is_back.argmax() :]
        elif steps is not None:  # a bar that is redrawn, or another rank, repeats a step's loss
            last = series.last.number, series.last.losses[series.name]
            is_new = (losses != last[1]) | (steps != last[0])
            is_new[1:] = (losses[1:] != losses[:-1]) | (steps[1:] > steps[:-1])
            losses = losses[is_new]
        if len(losses):
            series.extend(losses)
        self._calm_down(len(losses))

    def _judge(self, series: _RecentLosses, step: Step, value: float) -> None:
        factor = EXPLOSION_FACTOR if len(series.values) >= MIN_READINGS else EARLY_EXPLOSION_FACTOR
        exploded = bool(series.values) and value > factor * max(series.ceiling, 1)
        # A running mean starts each epoch from a single batch.
        restarted = step.number is not None and step.number < (series.last.number or 0)
        if series.leap is None:
            exploded = exploded and value > series.highest
            level = series.values[-1] if exploded else None if restarted else series.level_left_by(value)
            if level is None:
                series.add(value)
                self._calm_down()
                return
            back_below = level + RANGE_FRACTION * min(value - level, max(abs(level), series.highest - series.lowest))
            series.leap = _Leap(series.last, step, level, back_below, step)
        self._follow(series, series.leap, step, value, exploded)

    def _follow(self, series: _RecentLosses, leap: _Leap, step: Step, value: float, exploded: bool) -> None:
        leap.values.append(value)
        if value > leap.peak.losses[series.name]:
            leap.peak = step
        if exploded and not leap.reported:
            self._report(series, leap, step, "That is far above anything that this run has shown.")
        if value <= leap.back_below:
            is_one_hard_batch = len(leap.values) == 2 and leap.values[0] < LONE_FACTOR * leap.level
            if not (leap.reported or is_one_hard_batch):
                self._report(series, leap, step, f"That is far beyond its noise. It came back to {value:g}.")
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

    def _calm_down(self, readings: int = 1) -> None:
        if self._calm < CALM_READINGS <= self._calm + readings:
            self.store.resolve(KEY)
        self._calm += readings

    def _report(self, series: _RecentLosses, leap: _Leap, latest: Step, reason: str) -> None:
        leap.reported = True
        if leap.first.position <= self._reported_to:  # another rank or file tells of the same steps
            return
        if any(incident.kind is Kind.DIVERGENCE and not incident.resolved for incident in self.job.incidents):
            return
        self._before_last = leap.first.position, self.store.get(KEY)
        self._reported_to, self._calm = latest.position + 1, 0
        before, peak = leap.before.losses[series.name], leap.peak.losses[series.name]
        where = at_step(leap.first.number, rank=leap.peak.origin.rank)
        incident = Incident(
            kind=Kind.LOSS_SPIKE,
            severity=Severity.WARNING,
            summary=f"{loss_in_words(series.name)} leapt from {before:g} to {peak:g}{where}.",
            reason=f"It had been at or below {leap.level:g}. {reason}",
            advice=(
                "One spike that passes needs nothing. If the loss stays up or spikes keep coming, look at the batches "
                "around this step, lower the learning rate or clip gradients, and keep a checkpoint from before it."
            ),
            step=leap.first.number,
            steps_trained=leap.first.position,
            rank=leap.peak.origin.rank,
            details={"name": series.name, "before": before, "peak": peak},
            evidence=(leap.before.evidence, leap.peak.evidence),
        )
        self.store.repeat(KEY, incident)
