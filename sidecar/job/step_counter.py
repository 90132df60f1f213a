"""Turns printed step numbers, which restart, repeat and jump back, into counts that only grow."""

import math
from collections import deque

from cachetools import FIFOCache

from sidecar.model import Progress
from sidecar.observations import Reading
from sidecar.observations.stretch import Stretch
from sidecar.parsing.names import MAX_COUNTER, MAX_LOSS_NAMES

LATE_RANK_READINGS = 4
"""A step among this many latest ones is another rank's late line, not a return to a checkpoint."""
MAX_BAR_TOTALS = 16
_STRETCH_TAIL = 64


class StepCounter:
    """The steps of one source and rank. Where it prints no step, each new loss or epoch is one."""

    def __init__(self, *, from_file: bool) -> None:
        self.from_file = from_file
        self.count = 0
        self.step: int | None = None
        self.total: int | None = None
        self.epoch: int | float | None = None
        self.stage = 0
        """Grows when epochs are counted afresh, or the total of steps changes."""
        self.restarts = False
        """The step number has been seen to start again, as it does with each epoch in many logs."""
        self.trailing_at: int | None = None
        self.trailing_since = 0.0
        """Since when this origin has been moving behind a leader that stands at `trailing_at`."""
        self._epoch_of_step: int | None = None
        self._counted_ahead = False
        self._recent: deque[int] = deque(maxlen=LATE_RANK_READINGS)
        self._losses: FIFOCache[str, float] = FIFOCache(MAX_LOSS_NAMES)

    @property
    def has_losses(self) -> bool:
        return bool(self._losses)

    def resume(self, progress: Progress, *, has_steps: bool) -> None:
        self.epoch = progress.epoch
        self._epoch_of_step = None if progress.epoch is None else int(progress.epoch)
        if has_steps:
            self.step, self.total = progress.step, progress.total_steps

    def update(self, reading: Reading) -> bool:
        """Takes a training reading. True if it shows anything new."""
        if reading.earlier:
            self._take_stretch(reading.earlier, next(iter(reading.losses), ""))
        if self._begins_stage(reading):
            self.stage += 1
        if reading.losses and not self._losses and self.step == self.total and reading.step not in (None, self.step):
            self.total = None  # that bar was only preparation
        new_losses = self._take_losses(reading)
        had_epoch, new_epoch = self.epoch is not None, reading.epoch not in (None, self.epoch)
        if new_epoch:
            self.epoch = reading.epoch
        if reading.step is not None:
            return self._take_step(reading.step, reading.total_steps) or new_losses
        if self.step is None:
            # Terms on lines of their own are one step, and so are an epoch's heading and its loss.
            if new_losses and next(iter(self._losses)) in reading.losses:
                if new_epoch or not self._counted_ahead:
                    self.count += 1
                self._counted_ahead = False
            elif new_epoch and had_epoch:
                self.count += 1
                self._counted_ahead = not reading.losses
        return new_epoch or new_losses

    def _take_stretch(self, stretch: Stretch, name: str) -> None:
        """Steps only grow in a stretch, so the last few say all. With none, each new loss is a step."""
        if stretch.steps is not None:
            last_steps = [step for step in dict.fromkeys(stretch.steps[-_STRETCH_TAIL:].tolist()) if step < MAX_COUNTER]
            for step in map(int, last_steps[-LATE_RANK_READINGS:]):
                if self.step is not None and step > self.step:
                    self.count, self.step = self.count + step - self.step, step
                    self._recent.append(step)
        elif self.step is None and stretch.losses is not None and name == next(iter(self._losses), None):
            losses, epochs = stretch.losses, stretch.epochs
            is_new = losses[1:] != losses[:-1]
            if epochs is not None:
                is_new |= epochs[1:] > epochs[:-1]
            self.count += int(is_new.sum())
            if losses[0] != self._losses[name] or (epochs is not None and epochs[0] != self.epoch):
                self.count += 1
            self._losses[name] = float(losses[-1])

    def _begins_stage(self, reading: Reading) -> bool:
        if reading.epoch is not None and self.epoch is not None and reading.epoch < self.epoch:
            return True
        return reading.total_steps is not None and self.total not in (None, reading.total_steps)

    def _take_losses(self, reading: Reading) -> bool:
        new = False
        for name, value in reading.losses.items():
            before = self._losses.get(name)
            self._losses[name] = value
            if math.isfinite(value):
                new = new or value != before
            else:  # one NaN looks like the next, so only a step can show that it is a repeat
                new = new or reading.step is None or before is None or math.isfinite(before)
        return new

    def _take_step(self, step: int, total: int | None) -> bool:
        epoch = None if self.epoch is None else int(self.epoch)
        if self.step is None:
            gained: int | None = max(0, step - self.count)
        elif step > self.step:
            gained = step - self.step
        else:
            gained = self._go_back(step, self.step, next_epoch=epoch != self._epoch_of_step)
        if gained is None:
            if step == self.step and total:
                self.total = total
            return False
        moved = step > 0 or self.step is not None
        self.count += gained
        self.step, self._epoch_of_step = step, epoch
        self.total = total or (self.total if step <= (self.total or 0) else None)
        self._recent.append(step)
        return moved

    def _go_back(self, step: int, last: int, *, next_epoch: bool) -> int | None:
        """The steps gained by a number that did not grow, or None if it is a repeat."""
        if step == last:
            # One line for each epoch, always `200/200`.
            starts_again = next_epoch and self._epoch_of_step is not None and len(self._recent) == 1 and step > 0
        else:
            starts_again = next_epoch or (last - step > 1 and (last == self.total or step * 2 <= last))
        if not starts_again and (step == last or step in self._recent):
            return None
        self._recent.clear()
        if not starts_again:
            return 1  # back to a checkpoint
        self.restarts = True
        return step + (max(0, self.total - last) if next_epoch and self.total else 0)


class TrainingBar:
    """Tells which of the bars with neither a loss nor an epoch is the training loop. A bar is known by its total."""

    def __init__(self) -> None:
        self._settled = False
        self._training: int | None = None
        self._running = False
        """The bar that is taken for training is part of the way through."""
        self._once_led: deque[int] = deque(maxlen=MAX_BAR_TOTALS)
        self._latest = 0, 0
        self._longest_in_epoch: int | None = None
        """The largest total since a line that announced an epoch, in a log that has such lines."""

    def admits(self, reading: Reading) -> bool:
        """False for a bar that must not count as training."""
        step, total = reading.step, reading.total_steps
        if reading.from_file:
            return True
        if reading.losses or (reading.epoch is not None and step is not None):
            self._learn(step, total)
            return True
        if step is None and reading.epoch is not None:
            self._longest_in_epoch = 0
        if step is None or total is None:
            return True
        if self._longest_in_epoch is not None:
            if total < self._longest_in_epoch and self._longest_in_epoch == self._training:
                return False  # the epoch's validation
            self._longest_in_epoch = max(self._longest_in_epoch, total)
        self._latest = step, total
        if total != self._training:
            if self._settled or (self._running and total not in self._once_led):
                return False
            self._training = total
            self._once_led.append(total)
        self._running = 0 < step < total
        return True

    def is_another(self, total: int | None) -> bool:
        """True if the bar with this total is known not to be the training loop."""
        return self._settled and total is not None and total != self._training

    def _learn(self, step: int | None, total: int | None) -> None:
        """A loss that is printed while a bar runs belongs to that bar, unless it counts steps of its own."""
        bar_step, bar_total = self._latest
        if step is None:
            if bar_step < bar_total and not (self._settled and self._running):
                self._settled, self._training = True, bar_total
        elif total is None and bar_step < bar_total and abs(step - bar_step) <= 1:
            self._settled, self._training = True, bar_total
        else:
            self._settled, self._training = True, total
            self._running = total is None or step < total
