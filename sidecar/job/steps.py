"""Turns the readings of all logs, files and ranks into steps of one run."""

import math
import re
from typing import NamedTuple

from cachetools import FIFOCache

from sidecar.job.step_counter import StepCounter, TrainingBar
from sidecar.model import Evidence, Number, Progress, to_number
from sidecar.observations import Observation, Reading
from sidecar.observations.stretch import Stretch
from sidecar.parsing.names import MAX_LOSS_NAMES, LossPriority, loss_priority, main_loss

MAX_ORIGINS = 256
TAKE_OVER_SECONDS = 5.0
"""A log that keeps moving for this long while the leading source is silent becomes the leader."""
STALE_AFTER_READINGS = 64
"""A main loss that has not been printed for this long gives way to any other."""

_BAR = re.compile(r"%\||it/s|s/it|━|ETA: ")
_RATE = re.compile(r"(?<![\d.])([0-9]{1,9}(?:\.\d+)?) ?[a-z]+/s\b")


class Origin(NamedTuple):
    """Who printed or wrote a step. Values from one origin form one curve."""

    source: str
    rank: int | None
    attempt: int = 1
    host: str | None = None


class Step(Observation, frozen=True, kw_only=True):
    """One reading, placed in the run. An evaluation or another bar stands where training last stood."""

    origin: Origin
    training: bool
    late: bool
    """Its writer buffers, so it may tell of steps that are long past, or that the log has already shown."""
    position: int
    """How many training steps its origin has come, through all epochs and restarts."""
    number: int | None
    """The step in the job's own numbering, even if another line printed it."""
    numbered: bool
    """It printed a step number itself. Without one, a repeated value cannot be told from a new step."""
    epoch: int | float | None
    stage: int
    """Grows when its origin counts epochs afresh, or has another number of steps to go."""
    gained: int | None
    """The training steps that are new with it: 0 if only an evaluation or a value moved, None if nothing did."""
    shown: int
    """How many of those steps were printed, on its own line and in its stretch."""
    losses: dict[str, float]
    main_loss: str | None
    """The name of the loss that the run's progress shows."""
    grad_norm: float | None
    learning_rate: float | None
    printed: Reading
    """For the evidence."""

    @property
    def earlier(self) -> Stretch | None:
        """Where input is read in bulk, the values of this curve between the previous step and this one."""
        return self.printed.earlier

    @property
    def validation_losses(self) -> dict[str, float]:
        """An evaluation's own losses, or those printed beside a training loss."""
        return self.printed.validation_losses if self.training else self.losses

    def count_since(self, position: int) -> int:
        """How many different steps beyond that position this one and its stretch tell of."""
        return _count_printed(self.position - position, self.number, self.earlier)

    @property
    def evidence(self) -> Evidence:
        printed = self.printed
        values = {"step": printed.step, "epoch": printed.epoch, **printed.losses, "grad_norm": printed.grad_norm}
        text = printed.text or ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)
        return Evidence(printed.source, printed.line, text)

    @property
    def bar_rate(self) -> float | None:
        """The steps in a second that its progress bar shows: 0 for a bar that shows none, and None if it is no bar."""
        if not _BAR.search(self.printed.text):
            return None
        return float(rate[1]) if (rate := _RATE.search(self.printed.text)) else 0.0


def _count_printed(last: int, number: int | None, earlier: Stretch | None) -> int:
    """Of the `last` steps up to the one with this number."""
    if earlier is None or last <= 1:
        return 1 if last > 0 else 0
    if (steps := earlier.steps) is None or number is None:
        values = earlier.grad_norms if earlier.losses is None else earlier.losses
        return min(last, 1 if values is None else len(values) + 1)
    steps = steps[(steps > number - last) & (steps < number)]
    return 2 + len((steps[1:] != steps[:-1]).nonzero()[0]) if len(steps) else 1


class Count(NamedTuple):
    """How far the run has come, in its own numbers."""

    step: int | None
    total_steps: int | None
    epoch: int | float | None
    total_epochs: int | None
    restarts: bool
    """The step has been seen to start again."""


class _Position(NamedTuple):
    position: int = 0
    number: int | None = None
    epoch: int | float | None = None
    stage: int = 0


class StepTracker:
    """Resolves readings into steps, and keeps the run's progress.

    The same step often arrives several times: from each rank, and from the log and a metrics file. So each origin
    counts its own steps, and the origin that is furthest leads: only its readings move the run's progress.
    """

    def __init__(self, attempt: int = 1, host: str | None = None) -> None:
        self.steps_total: int | None = None
        self.last_progress_at: float | None = None
        self._attempt, self._host = attempt, host
        self._step: int | None = None
        self._total_steps: int | None = None
        self._epoch: int | float | None = None
        self._total_epochs: int | None = None
        self._values = _LatestValues()
        self._place = _Position()
        self._counters: FIFOCache[Origin, StepCounter] = FIFOCache(MAX_ORIGINS)
        self._leader: StepCounter | None = None
        self._log_has_own_numbering = False
        self._training_bar = TrainingBar()
        self._other_bars: FIFOCache[tuple[Origin, int | None], object] = FIFOCache(MAX_ORIGINS)
        self._restored: tuple[Progress, int] | None = None

    @property
    def progress(self) -> Progress:
        values = self._values
        return Progress(
            step=self._step,
            total_steps=self._total_steps,
            epoch=self._epoch,
            loss=values.losses.get(values.main_loss or ""),
            losses=dict(values.losses),
            learning_rate=values.learning_rate,
            grad_norm=values.grad_norm,
        )

    @property
    def count(self) -> Count:
        restarts = self._leader is not None and self._leader.restarts
        return Count(self._step, self._total_steps, self._epoch, self._total_epochs, restarts)

    def restore(self, progress: Progress, steps_total: int | None) -> None:
        """Carries on from an earlier monitor."""
        self.steps_total, self._restored = steps_total, (progress, steps_total or 0)
        self._step, self._total_steps, self._epoch = progress.step, progress.total_steps, progress.epoch
        self._values.restore(progress, steps_total or 0)

    def resolve(self, reading: Reading, now: float) -> Step:
        origin = Origin(reading.source, reading.rank, self._attempt, self._host)
        training = reading.training and self._training_bar.admits(reading)
        gained = self._take_training(origin, reading, now) if training else self._take_other(origin, reading)
        if gained is not None:
            self.last_progress_at = now
        return self._step_of(origin, reading, gained, training=training)

    def at_current_step(self, reading: Reading) -> Step:
        """Places a line that tells of no progress itself, such as a notice of an overflow."""
        origin = Origin(reading.source, reading.rank, self._attempt, self._host)
        return self._step_of(origin, reading, None, training=False)

    def _step_of(self, origin: Origin, reading: Reading, gained: int | None, *, training: bool) -> Step:
        place = self._place
        return Step(
            origin=origin,
            training=training,
            late=reading.from_file,
            position=place.position,
            number=place.number,
            numbered=reading.step is not None,
            epoch=place.epoch,
            stage=place.stage,
            gained=gained,
            shown=_count_printed(gained or 0, place.number, reading.earlier),
            losses=reading.losses,
            main_loss=self._values.main_loss,
            grad_norm=reading.grad_norm,
            learning_rate=reading.learning_rate,
            printed=reading,
        )

    def _take_other(self, origin: Origin, reading: Reading) -> int | None:
        """An evaluation or another bar is a sign of life if it moved."""
        key = origin, reading.total_steps
        state = reading.step, reading.epoch, repr(reading.losses) if reading.step is None else ""
        before, self._other_bars[key] = self._other_bars.get(key), state
        is_old = reading.from_file and reading.step is not None and reading.step + 1 < (self._step or 0)
        return 0 if state != before and reading.step != 0 and not is_old else None

    def _take_training(self, origin: Origin, reading: Reading, now: float) -> int | None:
        counter = self._counters.get(origin) or self._new_counter(origin, reading)
        moved = counter.update(reading)
        if reading.total_epochs is not None:
            self._total_epochs = reading.total_epochs
        if counter.step is None and self._step is not None:
            return 0 if self._take_unnumbered(counter, reading) and moved else None
        total, leader = self.steps_total or 0, self._leader
        if moved and leader and counter is not leader and self._must_take_over(counter, leader, now):
            counter.count = max(counter.count, total + 1)
            self._log_has_own_numbering |= leader.from_file
        self._log_has_own_numbering |= counter.restarts and not counter.from_file
        self._place = _Position(counter.count, counter.step, counter.epoch, counter.stage)
        is_first = (self._step is None and counter.step is not None) or self.steps_total is None
        is_news = counter is leader or is_first or counter.count > total
        # At the same step a log says more than a file, and in the user's own numbers.
        if is_news or (counter.count == total and not counter.from_file and (leader is None or leader.from_file)):
            self._lead(counter)
        if is_news or self._values.is_current(counter):
            self._values.take(counter, reading)
        if self._epoch is None:
            self._epoch = counter.epoch
        self.steps_total = max(total, counter.count)
        return self.steps_total - total if is_news and (moved or counter.count > total) else None

    def _new_counter(self, origin: Origin, reading: Reading) -> StepCounter:
        counter = self._counters[origin] = StepCounter(from_file=reading.from_file)
        if self._restored and not reading.from_file:
            progress, counter.count = self._restored
            counter.resume(progress, has_steps=reading.step is not None)
        return counter

    def _take_unnumbered(self, counter: StepCounter, reading: Reading) -> bool:
        """Takes values without a step, as when a bar on stderr counts and stdout has the losses. False if they lag."""
        if counter.from_file:
            self._place = _Position(counter.count, None, counter.epoch, counter.stage)
            if self._values.giver not in (None, counter):
                return False
        else:
            counter.count = self.steps_total or 0
            epoch = self._epoch if counter.epoch is None else counter.epoch
            self._place = _Position(counter.count, self._step, epoch, counter.stage)
        if reading.epoch is not None and (self._epoch is None or not counter.from_file):
            self._epoch = reading.epoch
        self._values.take(counter, reading)
        return True

    def _must_take_over(self, counter: StepCounter, leader: StepCounter, now: float) -> bool:
        """A log may count from further back: after a restart, or when the leader was only a preparatory bar."""
        if counter.from_file or counter.count > (self.steps_total or 0):
            return False
        if counter.has_losses and not leader.has_losses and self._training_bar.is_another(leader.total):
            return True
        if counter.trailing_at != self.steps_total:
            counter.trailing_at, counter.trailing_since = self.steps_total, now
        return now - counter.trailing_since >= TAKE_OVER_SECONDS

    def _lead(self, counter: StepCounter) -> None:
        self._leader = counter
        if counter.from_file and self._log_has_own_numbering:
            return  # a file counts through the whole run, where this log starts again with each epoch
        if counter.step is not None:
            self._step = counter.step
            if counter.total is not None or not counter.from_file:
                self._total_steps = counter.total
        if counter.epoch is not None and not (counter.from_file and counter.epoch < (self._epoch or 0)):
            self._epoch = counter.epoch


class _LatestValues:
    """The losses, learning rate and gradient norm that the run's progress shows."""

    def __init__(self) -> None:
        self.losses: dict[str, Number] = {}
        self.main_loss: str | None = None
        self.learning_rate: Number | None = None
        self.grad_norm: Number | None = None
        self.giver: StepCounter | None = None
        """The origin of the latest losses."""
        self._losses_at = 0
        self._main_at = 0
        self._main_missed = 0

    def restore(self, progress: Progress, position: int) -> None:
        self.losses, self._losses_at = dict(progress.losses), position
        self.main_loss = main_loss(self.losses) if self.losses else None
        self.learning_rate, self.grad_norm = progress.learning_rate, progress.grad_norm

    def is_current(self, counter: StepCounter) -> bool:
        """True if that origin's values are no older than these."""
        return counter is self.giver or counter.count >= self._losses_at

    def take(self, counter: StepCounter, reading: Reading) -> None:
        if reading.learning_rate is not None:
            self.learning_rate = to_number(reading.learning_rate)
        if reading.grad_norm is not None:
            self.grad_norm = to_number(reading.grad_norm)
        if not reading.losses:
            return
        self.giver, self._losses_at = counter, counter.count
        self._choose_main(reading, counter.count)
        for name, value in reading.losses.items():
            if name not in self.losses:
                if loss_priority(self.main_loss or "") < LossPriority.AVERAGE == loss_priority(name):
                    continue
                if len(self.losses) >= MAX_LOSS_NAMES:
                    del self.losses[next(known for known in self.losses if known != self.main_loss)]
            self.losses[name] = to_number(value)

    def _choose_main(self, reading: Reading, position: int) -> None:
        """Terms and summaries on lines of their own do not displace the loss, unless it is no longer printed."""
        name = next(iter(reading.losses))
        if loss_priority(name) == LossPriority.TERM:  # with no total, a NaN in any term is the news
            name = next((term for term, value in reading.losses.items() if not math.isfinite(value)), name)
        if self.main_loss is not None and self.main_loss not in reading.losses:
            new, old = loss_priority(name), loss_priority(self.main_loss)
            is_next_step = reading.step is not None and position > self._main_at
            self._main_missed += 1
            displaces = new < old or (new < LossPriority.AVERAGE and (new == old or is_next_step))
            if not displaces and self._main_missed < STALE_AFTER_READINGS:
                return
        self.main_loss, self._main_at, self._main_missed = name, position, 0


def loss_in_words(name: str) -> str:
    """The subject of a sentence about that loss."""
    if loss_priority(name) == LossPriority.TERM:
        return f"The loss term {name}"
    return "The training loss" if name.lower() == "loss" else f"The training loss ({name})"
