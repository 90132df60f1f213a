"""Merges the readings of all sources into the run's progress."""

import math

from sidecar.detectors.recency import Origin, RecentTable
from sidecar.job.step_counter import BareBars, StepCounter
from sidecar.model import Number, Progress, to_number
from sidecar.observations import Advance, Reading
from sidecar.parsing.names import MAX_LOSS_NAMES, Standing, main_loss, standing_of

TAKE_OVER_SECONDS = 5.0
"""A log that keeps moving for this long while the leading source is silent becomes the leader."""
STALE_AFTER_READINGS = 64
"""A main loss that has not been printed for this long gives way to any other."""


class ProgressTracker:
    """Each origin counts its own steps. The one that is furthest leads, so a step seen three times is one step."""

    def __init__(self) -> None:
        self.steps_total: int | None = None
        """Training steps so far. It never goes back."""
        self.last_progress_at: float | None = None
        self.position = 0
        """How far the latest reading's own origin has come, in the units of `steps_total`."""
        self.step: int | None = None
        """The step that the latest reading belongs to, even if another line printed it."""
        self.epoch: int | float | None = None
        """Its epoch, likewise."""
        self.main_name: str | None = None
        """The loss that `progress.loss` shows."""
        self._step: int | None = None
        self._total: int | None = None
        self._epoch: int | float | None = None
        self._losses: dict[str, Number] = {}
        self._learning_rate: Number | None = None
        self._grad_norm: Number | None = None
        self._counters: RecentTable[Origin, StepCounter] = RecentTable()
        self._leader: StepCounter | None = None
        self._log_has_own_numbering = False
        self._loss_giver: StepCounter | None = None
        self._losses_at = 0
        self._main_at = 0
        self._main_missed = 0
        self._bars = BareBars()
        self._asides: RecentTable[tuple[str, int | None, int | None], object] = RecentTable()
        self._restored: tuple[Progress, int] | None = None

    @property
    def progress(self) -> Progress:
        return Progress(
            step=self._step,
            total_steps=self._total,
            epoch=self._epoch,
            loss=self._losses.get(self.main_name or ""),
            losses=dict(self._losses),
            learning_rate=self._learning_rate,
            grad_norm=self._grad_norm,
        )

    def restore(self, progress: Progress, steps_total: int | None) -> None:
        """Carries on from an earlier monitor."""
        self.steps_total, self._losses_at = steps_total, steps_total or 0
        self._restored = progress, steps_total or 0
        self._step, self._total, self._epoch = progress.step, progress.total_steps, progress.epoch
        self._losses = dict(progress.losses)
        self.main_name = main_loss(self._losses) if self._losses else None
        self._learning_rate, self._grad_norm = progress.learning_rate, progress.grad_norm

    def update(self, reading: Reading, now: float) -> Advance | None:
        """An advance only if the job has moved on since anything seen before."""
        steps = self._train(reading, now) if reading.training and self._bars.admit(reading) else self._aside(reading)
        if steps is None:
            return None
        self.last_progress_at = now
        return Advance(source=reading.source, steps=steps)

    def _aside(self, reading: Reading) -> int | None:
        """An evaluation or another bar is a sign of life if it moved."""
        key = reading.source, reading.rank, reading.total_steps
        state = reading.step, reading.epoch, repr(reading.losses) if reading.step is None else ""
        before, self._asides[key] = self._asides.get(key), state
        is_late = reading.from_file and reading.step is not None and reading.step + 1 < (self._step or 0)
        return 0 if state != before and reading.step != 0 and not is_late else None

    def _train(self, reading: Reading, now: float) -> int | None:
        counter = self._counters.get((reading.source, reading.rank)) or self._new_counter(reading)
        moved = counter.update(reading)
        if counter.step is None and self._step is not None:
            return 0 if self._accompany(counter, reading) and moved else None
        total, leader = self.steps_total or 0, self._leader
        if moved and leader and counter is not leader and self._must_take_over(counter, leader, now):
            counter.count = max(counter.count, total + 1)
            self._log_has_own_numbering |= leader.from_file
        self._log_has_own_numbering |= counter.restarts and not counter.from_file
        self.position, self.step, self.epoch = counter.count, counter.step, counter.epoch
        is_first = (self._step is None and counter.step is not None) or self.steps_total is None
        is_news = counter is leader or is_first or counter.count > total
        # At the same step a log says more than a file, and in the user's own numbers.
        if is_news or (counter.count == total and not counter.from_file and (leader is None or leader.from_file)):
            self._lead(counter)
        if is_news or counter is self._loss_giver or counter.count >= self._losses_at:
            self._take_values(counter, reading)
        if self._epoch is None:
            self._epoch = counter.epoch
        self.steps_total = max(total, counter.count)
        return self.steps_total - total if is_news and (moved or counter.count > total) else None

    def _new_counter(self, reading: Reading) -> StepCounter:
        counter = self._counters[reading.source, reading.rank] = StepCounter(from_file=reading.from_file)
        if self._restored and not reading.from_file:
            progress, counter.count = self._restored
            counter.resume(progress, has_steps=reading.step is not None)
        return counter

    def _accompany(self, counter: StepCounter, reading: Reading) -> bool:
        """Takes values without a step, as when a bar on stderr counts and stdout has the losses. False if they lag."""
        if counter.from_file:
            self.position, self.step, self.epoch = counter.count, None, counter.epoch
            if self._loss_giver not in (None, counter):
                return False
        else:
            counter.count = self.position = self.steps_total or 0
            self.step, self.epoch = self._step, self._epoch if counter.epoch is None else counter.epoch
        if reading.epoch is not None and (self._epoch is None or not counter.from_file):
            self._epoch = reading.epoch
        self._take_values(counter, reading)
        return True

    def _must_take_over(self, counter: StepCounter, leader: StepCounter, now: float) -> bool:
        """A log may count from further back: after a restart, or when the leader was only a preparatory bar."""
        if counter.from_file or counter.count > (self.steps_total or 0):
            return False
        if counter.has_losses and not leader.has_losses and self._bars.dismissed(leader.total):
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
                self._total = counter.total
        if counter.epoch is not None and not (counter.from_file and counter.epoch < (self._epoch or 0)):
            self._epoch = counter.epoch

    def _take_values(self, counter: StepCounter, reading: Reading) -> None:
        if reading.learning_rate is not None:
            self._learning_rate = to_number(reading.learning_rate)
        if reading.grad_norm is not None:
            self._grad_norm = to_number(reading.grad_norm)
        if not reading.losses:
            return
        self._loss_giver, self._losses_at = counter, counter.count
        self._choose_main(reading)
        for name, value in reading.losses.items():
            if name not in self._losses:
                if standing_of(self.main_name or "") < Standing.AVERAGE == standing_of(name):
                    continue
                if len(self._losses) >= MAX_LOSS_NAMES:
                    del self._losses[next(known for known in self._losses if known != self.main_name)]
            self._losses[name] = to_number(value)

    def _choose_main(self, reading: Reading) -> None:
        """Terms and summaries on lines of their own do not displace the loss, unless it is no longer printed."""
        name = next(iter(reading.losses))
        if standing_of(name) == Standing.TERM:  # with no total, a NaN in any term is the news
            name = next((term for term, value in reading.losses.items() if not math.isfinite(value)), name)
        if self.main_name is not None and self.main_name not in reading.losses:
            new, old = standing_of(name), standing_of(self.main_name)
            is_next_step = reading.step is not None and self.position > self._main_at
            self._main_missed += 1
            displaces = new < old or (new < Standing.AVERAGE and (new == old or is_next_step))
            if not displaces and self._main_missed < STALE_AFTER_READINGS:
                return
        self.main_name, self._main_at, self._main_missed = name, self.position, 0
