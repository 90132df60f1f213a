"""`not_learning`: the loss never moves, or the learning rate is 0 throughout."""

import re
from dataclasses import dataclass, field
from statistics import median

from cachetools import FIFOCache

from sidecar.detectors.base import Context, Detector
from sidecar.job.loss_windows import MAX_CURVES, LossPoint, LossWindow
from sidecar.job.steps import Origin, loss_in_words
from sidecar.model import Incident, Kind, Severity
from sidecar.observations import Observation
from sidecar.parsing.names import LossPriority, loss_priority

KEY = "loss:flat"

FLAT_STEPS, FLAT_READINGS = 500, 48
NO_RATE_STEPS, NO_RATE_READINGS = 100, 20
EPOCHS = 20
"""Enough for either, in a log with one loss for each epoch."""
FLAT_DRIFT, FLAT_NOISE = 0.002, 0.02
"""As shares of the loss's level."""
MOVED, NOISE_OF_A_MOVE = 0.02, 2
"""A loss that has left its first level by this share, and this many times its noise, is learning."""
WARM_UP_RATE = 1e-6
"""timm, and the many scripts that use its schedules, hold the rate here for the first epoch or two."""
MAX_WINDOWS = 256
"""A curve that is neither flat nor moving after these is left alone."""

# `lr 0.0000` is how 1e-5 looks with four decimals.
_ROUNDED_ZERO = re.compile(r"(?i)(?:lr|rate)\W{1,6}0\.0{2,7}(?![\de])")


@dataclass(slots=True)
class _Start:
    """A curve for as long as it has not moved."""

    first: LossPoint
    is_whole: bool
    """It begins at the run's first steps. A run that was resumed may have converged long ago."""
    rate_is_zero: bool
    levels: list[float] = field(default_factory=list)
    spreads: list[float] = field(default_factory=list)
    readings: int = 0
    highest_rate: float = 0.0
    is_warming_up: bool = False
    is_settled: bool = False
    """It needs no more judging."""

    def add(self, window: LossWindow) -> None:
        rate = window.learning_rate or 0.0
        self.is_warming_up, self.highest_rate = rate > self.highest_rate, max(self.highest_rate, rate)
        if rate == self.highest_rate == WARM_UP_RATE and self.first.epoch is not None:
            self.is_warming_up |= (window.last_point().epoch or 0) - self.first.epoch < 2
        self.rate_is_zero = self.rate_is_zero and not rate
        self.levels.append(window.level)
        self.spreads.append(window.high - window.low)
        self.readings += window.size


class FlatLossDetector(Detector):
    """A loss that stays where it began. With a learning rate of 0 it need not be steady, only show no trend."""

    wants = (LossWindow,)
    per_attempt = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._starts: FIFOCache[tuple[Origin, str], _Start] = FIFOCache(MAX_CURVES)

    def observe(self, observation: Observation) -> None:
        if not isinstance(observation, LossWindow):
            return
        window, key = observation, (observation.origin, observation.name)
        if known := self.store.get(KEY):
            if _ends(known, window):
                self.store.retire(KEY)
                for start in self._starts.values():
                    start.is_settled = True
            return
        start = self._starts.get(key) or self._starts.setdefault(key, _start_at(window))
        if not start.is_settled:
            start.add(window)
            self._judge(start, window)

    def _judge(self, start: _Start, window: LossWindow) -> None:
        third = max(1, len(start.levels) // 3)
        level, noise = median(start.levels[:third]), median(start.spreads)
        drift = abs(median(start.levels[-third:]) - level)
        is_own_loss = not window.may_rise and loss_priority(window.name) != LossPriority.TERM
        is_steady = is_own_loss and start.is_whole and noise <= FLAT_NOISE * level
        if start.rate_is_zero:
            is_flat = drift <= max(noise / 2, FLAT_DRIFT * abs(level))
            is_long = _has_lasted(start, window, NO_RATE_STEPS, NO_RATE_READINGS)
        else:
            is_flat = is_steady and drift <= FLAT_DRIFT * level and not start.is_warming_up
            is_long = is_flat and _has_lasted(start, window, FLAT_STEPS, FLAT_READINGS)
        if is_flat and is_long and level != 0:
            self.store.put(KEY, _describe(start, window, level, noise))
        cannot_be_flat = not (is_steady or start.rate_is_zero) and start.readings >= FLAT_READINGS
        start.is_settled = cannot_be_flat or drift > _move(level, noise) or len(start.levels) >= MAX_WINDOWS


def _start_at(window: LossWindow) -> _Start:
    first, second, *_ = window.points()
    is_whole = (first.number or 0) <= 2 * (second.position - first.position) and (first.epoch or 0) <= 1
    rate_is_zero = window.learning_rate == 0 and not _ROUNDED_ZERO.search(first.evidence.text)
    return _Start(first, is_whole and window.stage == 0, rate_is_zero)


def _has_lasted(start: _Start, window: LossWindow, steps: int, readings: int) -> bool:
    first = start.first
    if first.number is None and first.epoch is not None and (window.last_point().epoch or 0) - first.epoch >= EPOCHS:
        return True
    return window.position - first.position + 1 >= steps and start.readings >= readings


def _move(level: float, noise: float) -> float:
    return MOVED * abs(level) + NOISE_OF_A_MOVE * noise


def _ends(known: Incident, window: LossWindow) -> bool:
    details = known.details
    if (details["name"], known.rank) != (window.name, window.origin.rank):
        return False
    if details["sign"] == "no_learning_rate" and window.learning_rate:
        return True
    return bool(abs(window.level - details["level"]) > _move(details["level"], details["noise"]))


def _describe(start: _Start, window: LossWindow, level: float, noise: float) -> Incident:
    steps = window.position - start.first.position + 1
    span = f"{start.readings:,} readings" if start.first.number is None else f"{steps:,} steps"
    stayed = f"has stayed at about {level:.4g} for the first {span}"
    if start.rate_is_zero:
        sign, summary = "no_learning_rate", f"The learning rate has been 0 throughout, and the loss {stayed}."
        reason = "An update with a learning rate of 0 changes nothing."
        advice = (
            "Check the scheduler: its total and warm-up steps, that it is stepped, and that it was not restored from a "
            "finished run. With fp16, a scaler that skips every update can hold the rate at 0 too."
        )
    else:
        sign, summary = "flat", f"{loss_in_words(window.name)} {stayed}."
        reason = "A model that learns lowers its loss fastest at the start."
        advice = (
            "Check that the optimizer holds the model's parameters and is stepped, that they are not frozen or "
            "detached, that the labels belong to their inputs, and that the learning rate is not far too low or high."
        )
    return Incident(
        kind=Kind.NOT_LEARNING,
        severity=Severity.WARNING,
        summary=summary,
        reason=reason,
        advice=advice,
        step=start.first.number,
        steps_trained=start.first.position,
        rank=window.origin.rank,
        details={"name": window.name, "sign": sign, "level": level, "noise": noise},
        evidence=(start.first.evidence,),
    )
