"""Follows one curve of the loss, and weighs the evidence that a rise of it has ruined the run."""

import math
from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from sidecar.job.loss_windows import LossPoint, LossWindow, median_of
from sidecar.parsing.names import LossPriority, loss_priority

BASELINE_WINDOWS = 8
MIN_BASELINE_WINDOWS = 3
NOISE_FACTOR, NOISE_FACTOR_WITH_NORM = 3, 1.5
LEAST_FALL = 0.2
"""A loss that has fallen by this share of its first level has learned something that it can lose."""
RISE, RISE_WITH_NORM = 0.75, 0.3
"""A rise is far if it adds this share of the best level..."""
FALL_UNDONE, FALL_UNDONE_WITH_NORM = 0.25, 0.1
"""...and undoes this share of the fall, so that a loss near 0 may double."""
RISE_WITHOUT_A_FALL = 1.5
STEADY = 0.5
"""A loss is steady if its noise is less than this share of its level."""
BACK_AT_START = 0.8
"""A rise that undoes this share of the fall has lost all that was learned."""
NORM_FACTOR = 10
BEYOND_FACTOR = 10
EXPLOSION_FACTOR, SURE_EXPLOSION_FACTOR = 100, 1e4
"""Times the highest level that the run had shown, or 1."""
MAY_RISE_FACTOR = 100
"""A loss that may rise by design must explode this many times more."""
COMING_DOWN = 0.05
"""A rise that has lately lost this share of its height is still being learned away."""
RATE_CHANGE_FACTOR = 2

WARNING_READINGS = 20
READINGS_AT_THE_END = 16
CRITICAL_READINGS, MAX_CRITICAL_READINGS = 60, 300
CRITICAL_SHARE = 0.02
"""Between those two bounds, a critical rise has lasted this share of the readings before it."""
STEPS_OF_A_SPARSE_READING = 20
SPARSE_WEIGHT = 2.5
"""A reading that stands for that many steps, or for an epoch, counts this many times."""
RECOVERY_WINDOWS = 3
TREND_WINDOWS = 48


class Proof(StrEnum):
    """Why a rise is critical."""

    EXPLODED = "exploded"
    GRADIENT = "gradient"
    BACK_AT_START = "back_at_start"
    BEYOND = "beyond"


class Baseline(NamedTuple):
    """The run at its best."""

    level: float
    noise: float
    grad_norm: float | None


@dataclass(slots=True)
class Rise:
    """A time in which the loss is far above its baseline."""

    baseline: Baseline
    line: float
    """The rise is over when the loss is back below this."""
    before: LossPoint
    onset: LossPoint
    abrupt: bool
    planned: bool
    """It came at once with a new epoch or another learning rate, as a new stage or a warm restart does."""
    learning_rates: tuple[float | None, float | None] = None, None
    """Just before it and at its start."""
    windows: deque[LossWindow] = field(default_factory=lambda: deque(maxlen=TREND_WINDOWS))
    readings: int = 0
    windows_below: int = 0
    told: bool = False
    proof: Proof | None = None

    @property
    def level(self) -> float:
        return median(window.level for window in self._last_third())

    @property
    def grad_norm(self) -> float | None:
        return median_of([window.grad_norm for window in self._last_third()])

    @property
    def weight(self) -> float:
        """How long it has lasted, in readings."""
        steps = self.windows[-1].position - self.onset.position
        is_by_epoch = self.onset.number is None and self.before.epoch != self.onset.epoch
        is_sparse = is_by_epoch or steps >= STEPS_OF_A_SPARSE_READING * self.readings
        return self.readings * SPARSE_WEIGHT if is_sparse else self.readings

    @property
    def is_coming_down(self) -> bool:
        earlier = median(window.level for window in list(self.windows)[: len(self._last_third())])
        return earlier - self.level > COMING_DOWN * (earlier - self.baseline.level)

    @property
    def is_clear(self) -> bool:
        """True if its height is far beyond its own noise. Noise grows with a loss that wanders; a collapse is quiet."""
        spread = median(window.high - window.low for window in self.windows)
        return self.level - self.baseline.level > NOISE_FACTOR * spread

    def _last_third(self) -> list[LossWindow]:
        return list(self.windows)[-max(1, len(self.windows) // 3) :]


class Course:
    """The history of one curve: where it began, the best level that it held, and the rise that it may now be in.

    A rise begins with a window that is far above the baseline. It is *told* once it has lasted, and gets a `Proof`
    once it has lasted longer, is not coming down, and shows one of four strong signs. A run that has come back from
    a rise by itself is given twice that time for the next. A rise without proof that outlasts all that came before
    it is the run's new baseline.
    """

    def __init__(self, first: LossWindow) -> None:
        self.stage, self.start = first.stage, first.level
        self.ceiling = max(abs(first.points()[0].loss), abs(first.low))
        """The highest level before the latest windows."""
        self.rise: Rise | None = None
        self._is_term = loss_priority(first.name) == LossPriority.TERM
        self._recent: deque[LossWindow] = deque(maxlen=BASELINE_WINDOWS)
        self._best: Baseline | None = None
        self._departure: tuple[LossWindow, LossWindow] | None = None
        """The two windows between which the loss began its present climb."""
        self._readings = 0
        self._longest_rise = 0.0

    def add(self, window: LossWindow) -> None:
        if self.rise is None:
            self.rise = self._rise_at(window) if self._recent else None
        if self.rise:
            self._follow(self.rise, window)
        else:
            self._add_calm(window)

    def finish(self) -> None:
        """At the run's end no job can be stopped by mistake, and no more evidence will come."""
        if (rise := self.rise) and rise.told and not rise.windows_below:
            proof = self._proof(rise)
            is_long = proof is not Proof.BACK_AT_START or rise.weight >= 2 * WARNING_READINGS
            if proof and is_long and rise.readings >= READINGS_AT_THE_END:
                rise.proof = rise.proof or proof

    def _add_calm(self, window: LossWindow) -> None:
        recent, best = self._recent, self._best
        if best is None or window.level <= best.level + best.noise:
            self._departure = None
        elif self._departure is None or (self._departure[0] not in recent and not self._is_climbing(window, best)):
            self._departure = recent[-1], window
        if len(recent) == BASELINE_WINDOWS:
            self.ceiling = max(self.ceiling, abs(recent[0].low), abs(recent[0].high))
        recent.append(window)
        self._readings += window.size
        if len(recent) >= MIN_BASELINE_WINDOWS and (best is None or window.level < best.level):
            level = median([one.level for one in recent])
            if best is None or level < best.level:
                spread = median([one.high - one.low for one in recent])
                swing = max(after.level - before.level for before, after in pairwise(list(recent)[:-1]))
                self._best = Baseline(level, max(spread, swing), median_of([one.grad_norm for one in recent]))

    def _is_climbing(self, window: LossWindow, best: Baseline) -> bool:
        return window.level > self._recent[0].level + best.noise

    def _rise_at(self, window: LossWindow) -> Rise | None:
        last, best = self._recent[-1], self._best
        if best and window.low <= best.level + best.noise:
            return None
        line = self._explosion_line(window, EXPLOSION_FACTOR)
        if best and not window.may_rise:
            line = min(line, self._far_line(window, best))
        if window.low <= line:
            return None
        best = best or Baseline(last.level, last.high - last.low, last.grad_norm)
        return self._describe_rise(window, best, line)

    def _explosion_line(self, window: LossWindow, factor: float) -> float:
        return factor * max(self.ceiling, 1) * (MAY_RISE_FACTOR if window.may_rise else 1)

    def _far_line(self, window: LossWindow, best: Baseline) -> float:
        """The level above which the loss is far from its best."""
        with_norm, fall = _has_exploded(window.grad_norm, best), self.start - best.level
        rise, undone = (RISE_WITH_NORM, FALL_UNDONE_WITH_NORM) if with_norm else (RISE, FALL_UNDONE)
        # One huge first loss must not hide all that follows.
        margin = max(rise * best.level, min(undone * fall, max(BEYOND_FACTOR * best.level, 1)))
        if self._has_fallen(best):
            margin = min(margin, BACK_AT_START * fall)
        elif not with_norm:
            # A running sum climbs from its start, and so does a value function. A run that was resumed is steady.
            if not (self._is_steady(best) and self._is_abrupt(window, best)):
                return math.inf
            margin = max(margin, RISE_WITHOUT_A_FALL * best.level)
        return best.level + max(margin, (NOISE_FACTOR_WITH_NORM if with_norm else NOISE_FACTOR) * best.noise)

    def _has_fallen(self, best: Baseline) -> bool:
        return self.start - best.level > LEAST_FALL * self.start > 0

    def _is_steady(self, best: Baseline) -> bool:
        return max(best.noise, abs(best.level - self.start)) < STEADY * best.level

    def _is_abrupt(self, window: LossWindow, best: Baseline) -> bool:
        """The window before may already hold the first high values, so the one before that is compared."""
        level = min(one.level for one in list(self._recent)[-2:])
        return level - best.level < (window.level - best.level) / 4

    def _describe_rise(self, window: LossWindow, best: Baseline, line: float) -> Rise:
        windows = [*list(self._recent)[-2:], window]
        calm, abrupt = min(windows[:-1], key=lambda one: one.level), self._is_abrupt(window, best)
        has_crept = not abrupt and calm.level > best.level + NOISE_FACTOR * best.noise
        if self._departure and has_crept:
            windows, above = list(self._departure), best.level + best.noise
        else:
            above = calm.level + max(NOISE_FACTOR * best.noise, (min(window.level, line) - calm.level) / 10)
        points = [point for one in windows for point in one.points()]
        first = _first_above(points, above)
        before, onset = points[first - 1], points[first]
        rates = [rate for rate in (calm.learning_rate, window.learning_rate) if rate]
        new_rate = bool(rates) and max(rates) >= RATE_CHANGE_FACTOR * min(rates)
        new_epoch = onset.number is not None and int(onset.epoch or 0) != int(before.epoch or 0)
        has_several_in_epoch = any(a.epoch == b.epoch for a, b in pairwise(points))
        planned = abrupt and (new_rate or (new_epoch and has_several_in_epoch))
        return Rise(best, line, before, onset, abrupt, planned, (calm.learning_rate, window.learning_rate))

    def _follow(self, rise: Rise, window: LossWindow) -> None:
        if window.level <= rise.line:
            rise.windows_below += 1
            if rise.windows_below >= (RECOVERY_WINDOWS if rise.told else 1):
                self._longest_rise = max(self._longest_rise, rise.weight if rise.windows else 0)
                self.rise, self._departure = None, None if rise.told else self._departure
                self._add_calm(window)
            return
        rise.windows_below = 0
        rise.windows.append(window)
        rise.readings += window.size
        if rise.proof or rise.weight < max(WARNING_READINGS, 2 * self._longest_rise):
            return
        proof = self._proof(rise)
        rise.told = rise.told or proof is not None or self._is_worth_a_warning(rise)
        if proof and rise.weight >= self._readings_for(proof):
            rise.proof = proof
        elif not proof and rise.readings >= max(self._readings, MAX_CRITICAL_READINGS) and self._is_new_level(rise):
            self._accept(rise)

    def _is_worth_a_warning(self, rise: Rise) -> bool:
        if rise.level > self._explosion_line(rise.windows[-1], EXPLOSION_FACTOR):
            return True
        is_alarming = _has_exploded(rise.grad_norm, rise.baseline) or rise.level > 2 * max(self.ceiling, self.start)
        # A collapse overshoots, and then comes down only as far as chance.
        stays = rise.is_clear and (self._is_back_at_start(rise) or not rise.is_coming_down)
        return rise.weight >= CRITICAL_READINGS and (is_alarming or stays)

    def _is_back_at_start(self, rise: Rise) -> bool:
        best = rise.baseline
        return self._has_fallen(best) and rise.level - best.level >= BACK_AT_START * (self.start - best.level)

    def _is_new_level(self, rise: Rise) -> bool:
        is_rising = rise.level - rise.windows[0].level > COMING_DOWN * (rise.level - rise.baseline.level)
        return not is_rising and rise.level < self.start

    def _accept(self, rise: Rise) -> None:
        self.rise, self._best, self._departure = None, None, None
        self.ceiling = max(self.ceiling, rise.level)
        self._readings += rise.readings
        self._recent.extend(rise.windows)

    def _proof(self, rise: Rise) -> Proof | None:
        level, best, window = rise.level, rise.baseline, rise.windows[-1]
        if level > self._explosion_line(window, SURE_EXPLOSION_FACTOR):
            return Proof.EXPLODED
        if window.may_rise or rise.is_coming_down:
            return None
        is_back = self._is_back_at_start(rise)
        if _has_exploded(rise.grad_norm, best) and (is_back or not rise.planned):
            return Proof.GRADIENT
        # A new stage that starts from chance would soon learn, as the first did.
        is_stuck = is_back and level < 2 * self.start - best.level and rise.weight >= MAX_CRITICAL_READINGS
        if self._is_term or (rise.planned and not is_stuck):
            return None
        if (is_back or (rise.abrupt and self._is_steady(best))) and level > BEYOND_FACTOR * max(
            self.ceiling, 1 / BEYOND_FACTOR
        ):
            return Proof.BEYOND
        # A curriculum, or a penalty that is phased in, also brings a loss back to its start, but slowly.
        return Proof.BACK_AT_START if is_back and rise.abrupt and rise.is_clear else None

    def _readings_for(self, proof: Proof) -> float:
        if proof is Proof.EXPLODED:
            return WARNING_READINGS
        readings = min(MAX_CRITICAL_READINGS, max(CRITICAL_READINGS, CRITICAL_SHARE * self._readings))
        return readings if proof is Proof.GRADIENT else 2 * readings


def _has_exploded(grad_norm: float | None, best: Baseline) -> bool:
    return grad_norm is not None and grad_norm >= NORM_FACTOR * (best.grad_norm or 0) > 0


def _first_above(points: list[LossPoint], level: float) -> int:
    """The index that best splits the points into those below the level and those above it. It is at least 1."""
    misfits, fewest, first = 0, 0, 1
    for index, point in enumerate(points[1:-1], start=2):
        misfits += 1 if point.loss > level else -1
        if misfits < fewest:
            fewest, first = misfits, index
    return first
