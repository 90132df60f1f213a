"""When the run was at which step, so that a checkpoint can be placed before or after an event."""

import math
from bisect import bisect_right
from typing import NamedTuple

from sidecar.job.steps import Step

MAX_POINTS = 1024
OUTPUT_LAG_SECONDS = 2.0
"""A line reaches us no later than this, unless its writer buffers."""


class Moment(NamedTuple):
    """A place in the run, by whichever measures are known."""

    step: int | None = None
    """Counted through the whole run, even if the log starts again with each epoch."""
    epoch: int | float | None = None
    time: float | None = None
    attempt_began_at: float = -math.inf
    """What was saved before this comes earlier, whatever its step."""
    previous_step: int | None = None
    """The step that was printed before this one. A step that is estimated from the time can be off by that much."""


class _Point(NamedTuple):
    seen_at: float
    number: int | None
    """As the job prints it."""
    step: int | None
    epoch: int | float | None
    lap: int
    """Grows whenever the numbers start again, or the epoch changes."""
    late: bool
    gained: int


class Timeline:
    """Keeps a point for each batch of output, and fewer of the older ones. It also notes the first non-finite value."""

    def __init__(self, *, live: bool) -> None:
        self._live = live
        self._points: list[_Point] = []
        self._first_numbers: list[int] = []
        self._counts_each_epoch = False
        self._attempt, self._attempt_began_at = 1, -math.inf
        self.trial_began_at = -math.inf
        """Checkpoints from before this are of another trial's model."""
        self.earlier_attempt_had_nan = False
        self.loss_seen_at: float | None = None
        self._last_finite_loss: tuple[int | None, float | None] = None, None
        self._not_finite: dict[str, tuple[int, Moment]] = {}
        """For the loss and the gradient: the latest position that was not finite, and where that began."""

    @property
    def latest(self) -> Moment:
        return self._moment(self._points[-1]) if self._points else Moment()

    @property
    def last_finite_loss(self) -> Moment:
        """Exactly 0 does not count, since that is how Hugging Face shows a NaN."""
        step, seen_at = self._last_finite_loss
        return Moment(step, time=seen_at - OUTPUT_LAG_SECONDS if self._live and seen_at else None)

    @property
    def not_finite_since(self) -> list[Moment]:
        """This comes well before an incident, which waits until an overflow cannot be routine."""
        return [moment for _, moment in self._not_finite.values()]

    @property
    def resumed_within(self) -> range:
        """If the run's first steps show that it did not begin at 0: where the checkpoint that it loaded must be."""
        if len(self._first_numbers) < 2:
            return range(0)
        first, second = self._first_numbers
        return range(first - (second - first), first + 1) if first > second - first + 1 > 1 else range(0)

    def note(self, step: Step, now: float, *, in_trial: bool) -> None:
        if not step.training or step.origin.attempt < self._attempt:
            return
        if step.origin.attempt > self._attempt:
            self._begin_attempt(step.origin.attempt, now, is_trial=in_trial)
        if step.gained or not self._points:
            self._add_point(step, now)
            if len(self._first_numbers) < 2 and step.number:
                self._first_numbers.append(step.number)
        if (loss := step.losses.get(step.main_loss or "")) is not None:
            self.loss_seen_at = now
            if loss and math.isfinite(loss) and (step.gained or not step.late):
                self._last_finite_loss = self._points[-1].step, None if step.late else now
            if self._not_finite or not math.isfinite(loss):
                self._follow("loss", loss, step)
        if step.grad_norm is not None and (self._not_finite or not math.isfinite(step.grad_norm)):
            self._follow("gradient", step.grad_norm, step)

    def at_time(self, time: float) -> Moment:
        """Output comes in batches, and many jobs print few steps, so the step is taken from between two points."""
        index = bisect_right(self._points, time, key=lambda point: point.seen_at) if self._live else 0
        if not index:
            return Moment()
        before, after = self._points[index - 1], self._points[min(index, len(self._points) - 1)]
        if before.step is None or after.step is None or after.step <= before.step:
            return self._moment(before)
        share = (time - before.seen_at) / (after.seen_at - before.seen_at)
        return Moment(before.step + round(share * (after.step - before.step)), before.epoch, time)

    def at_number(self, number: int | None, epoch: float | None = None) -> Moment:
        """The latest passing of the step that the job printed so. Its time is the last at which it had not come.

        `epoch` is for a step that may lie several epochs back, in a log whose steps start again with each.
        """
        points, index = self._points, len(self._points) - 1
        if not points:
            return Moment(number)
        while epoch is not None and index and _has_passed(points[index - 1], number, epoch):
            index -= 1
        if number is not None:
            index = next((i for i in range(index, -1, -1) if (points[i].number or 0) >= number), index)
            while index and _was_past(points[index - 1], points[index], number):
                index -= 1
        point = points[index]
        step = point.step if number is None else number + (point.step or 0) - (point.number or 0)
        time = point.seen_at - OUTPUT_LAG_SECONDS
        if point.late:
            time = points[index - 1].seen_at if index else 0
        previous = None if step is None or point.late else step - point.gained
        return Moment(step, point.epoch, time if self._live else None, self._attempt_began_at, previous)

    def _begin_attempt(self, number: int, now: float, *, is_trial: bool) -> None:
        self.earlier_attempt_had_nan |= bool(self._not_finite)
        self._attempt, self._not_finite, self._counts_each_epoch = number, {}, False
        if self._live and self._points:
            self._attempt_began_at = max(self._points[-1].seen_at, now - OUTPUT_LAG_SECONDS)
            self.trial_began_at = self._attempt_began_at if is_trial else -math.inf

    def _moment(self, point: _Point) -> Moment:
        return Moment(point.step, point.epoch, point.seen_at if self._live else None)

    def _add_point(self, step: Step, now: float) -> None:
        points, number, lap = self._points, step.number, 0
        if points:
            last = points[-1]
            is_next_epoch = int(step.epoch or 0) > int(last.epoch or 0)
            went_back = number is not None and number <= (last.number or 0)
            self._counts_each_epoch |= went_back and is_next_epoch
            lap = last.lap + 1 if went_back or is_next_epoch else last.lap
            if last.seen_at == now and last.lap == lap:
                points.pop()
        counted = step.position if self._counts_each_epoch else number
        points.append(_Point(now, number, counted, step.epoch, lap, step.late, step.gained or 1))
        if len(points) > MAX_POINTS:
            del points[1 : MAX_POINTS // 2 : 2]

    def _follow(self, name: str, value: float, step: Step) -> None:
        position, since = self._not_finite.get(name, (-1, None))
        if not math.isfinite(value):
            self._not_finite[name] = max(position, step.position), since or self.at_number(step.number)
        elif step.position > position:  # and not a file that lags behind the log
            self._not_finite.pop(name, None)


def _has_passed(point: _Point, number: int | None, epoch: float) -> bool:
    if point.epoch is None:
        return False
    return point.epoch > epoch or (point.epoch == epoch and (number is None or (point.number or 0) >= number))


def _was_past(earlier: _Point, later: _Point, number: int) -> bool:
    has_restarted = earlier.lap != later.lap and (
        later.step != later.number or (earlier.number or 0) >= (later.number or 0)
    )
    return (earlier.number or 0) >= number and not has_restarted


def earliest(moments: list[Moment]) -> Moment | None:
    by_step = all(moment.step is not None for moment in moments)
    return min(moments, key=lambda moment: (moment.step if by_step else moment.time) or 0, default=None)
