"""Tests columns of readings in bulk, to find the few at which something happens. The others form stretches."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidecar.observations.stretch import Column, Stretch

Rows = NDArray[np.intp]
Mask = NDArray[np.bool_]

ROWS_AFTER_A_CHANGE = 130
"""Enough for any detector to open or resolve an incident about a value that turned, or stopped being, NaN or 0."""
ROWS_AFTER_A_LEAP = 40

# A leap here is smaller in every way than a spike is to `detectors.loss_spike`, so that no spike lies in a stretch.
_LEVEL_ROWS, _LEVEL_FRACTION = 10, 0.4
_NOISE_ROWS, _NOISE_FACTOR = 15, 3
_GROWTH_ROWS, _GROWTH_FACTOR = 20, 10


class Columns(NamedTuple):
    """The values of many readings of one kind, in order. A column is None if that kind lacks the value."""

    rows: int
    step: "Column | None" = None
    total_steps: "Column | None" = None
    epoch: "Column | None" = None
    loss: "Column | None" = None
    """The main one."""
    grad_norm: "Column | None" = None
    learning_rate: "Column | None" = None
    other_losses: NDArray[np.int64] | None = None
    """Any number that changes whenever another loss turns, or stops being, finite."""
    is_bar: bool = False

    @property
    def has_values(self) -> bool:
        return any(column is not None for column in (self.loss, self.grad_norm, self.other_losses))

    def stretch(self, rows: slice, lines_back: Rows, lone_grad_norms: "Column | None") -> Stretch:
        return Stretch(
            steps=None if self.step is None else self.step[rows],
            epochs=None if self.epoch is None else self.epoch[rows],
            losses=None if self.loss is None else self.loss[rows],
            lines_back=lines_back,
            grad_norms=None if self.grad_norm is None else self.grad_norm[rows],
            learning_rates=None if self.learning_rate is None else self.learning_rate[rows],
            lone_grad_norms=lone_grad_norms,
        )


class StretchFinder:
    """Follows one kind of reading, such as one format of one rank, from chunk to chunk.

    A row is an *event* if a counter goes back, a total or the epoch changes, a value turns or stops being finite or
    zero, or the loss leaps. After the last two, so are the next rows, in which a detector sees whether that lasts.
    """

    def __init__(self) -> None:
        self._state: int | None = None
        self._events_owed = 0
        self._last_losses: Column = np.empty(0)

    def events(self, columns: Columns) -> Mask:
        with np.errstate(all="ignore"):
            events = np.zeros(columns.rows, bool)
            events[1:] = _counter_events(columns)
            self._mark(events, np.zeros(1, np.intp), self._take_owed())
            if columns.has_values:
                self._mark(events, self._changes(columns), ROWS_AFTER_A_CHANGE)
            if columns.loss is not None:
                self._mark(events, self._leaps(columns.loss), ROWS_AFTER_A_LEAP)
        return events

    def _take_owed(self) -> int:
        owed, self._events_owed = self._events_owed, 0
        return owed

    def _mark(self, events: Mask, starts: Rows, length: int) -> None:
        """Makes events of `length` rows from each start on. Those beyond the chunk are owed to the next."""
        for start in starts.tolist():
            events[start : start + length] = True
        if len(starts):
            self._events_owed = max(self._events_owed, int(starts[-1]) + length - len(events))

    def _changes(self, columns: Columns) -> Rows:
        state = np.zeros(columns.rows, np.int64) if columns.other_losses is None else columns.other_losses
        for column in columns.loss, columns.grad_norm:
            state = state << 2
            if column is not None and not 0 < column.min() <= column.max() < np.inf:
                state |= np.select([np.isnan(column), np.isinf(column), column == 0], [1, 2, 3])
        changed = np.append(state[0] != self._state, state[1:] != state[:-1])
        self._state = int(state[-1])
        return np.flatnonzero(changed)

    def _leaps(self, losses: Column) -> Rows:
        before = self._last_losses if len(self._last_losses) else np.full(_GROWTH_ROWS, losses[0])
        values = np.concatenate([before, losses])
        self._last_losses = values[-_GROWTH_ROWS:].copy()
        previous, long_ago = values[_GROWTH_ROWS - 1 : -1], values[:-_GROWTH_ROWS]
        leaps = losses > _GROWTH_FACTOR * np.maximum(np.abs(long_ago), 1)
        leaps &= losses < np.inf
        rising = np.flatnonzero(losses - previous > _LEVEL_FRACTION * np.abs(previous))
        if len(rising):
            windows = values[rising[:, None] + np.arange(_GROWTH_ROWS - _NOISE_ROWS, _GROWTH_ROWS)]
            level, noise = windows[:, -_LEVEL_ROWS:].max(axis=1), np.diff(windows).max(axis=1)
            leaps[rising] |= losses[rising] - level > np.maximum(_LEVEL_FRACTION * np.abs(level), _NOISE_FACTOR * noise)
        return np.flatnonzero(leaps)


def lone_grad_norms(kinds: Iterable[tuple[Rows, "Columns | None"]], loss_lines: Rows) -> "Column | None":
    """For each line of a loss, the last gradient norm before it from the kind of line that has one and no loss."""
    for lines, columns in kinds:
        if columns and columns.loss is None and columns.grad_norm is not None:
            return columns.grad_norm.take(np.searchsorted(lines, loss_lines) - 1, mode="clip")
    return None


def _counter_events(columns: Columns) -> Mask:
    """For each row but the first, whether its counters do anything but go on, or its learning rate meets 0."""
    events = np.zeros(columns.rows - 1, bool)
    step, total, epoch = columns.step, columns.total_steps, columns.epoch
    if step is not None:
        # The bars of several ranks share a log, and are never quite level.
        is_shared = columns.is_bar and columns.loss is None
        events |= (step[1:] * 2 <= step[:-1]) & (step[:-1] - step[1:] > 1) if is_shared else step[1:] < step[:-1]
    if (rate := columns.learning_rate) is not None:
        events |= (rate[1:] == 0) != (rate[:-1] == 0)
    if total is not None:
        events |= total[1:] != total[:-1]
    if epoch is not None:
        events |= epoch[1:] < epoch[:-1]
        if step is not None or columns.loss is None:  # otherwise the epoch is the step
            events |= np.floor(epoch[1:]) != np.floor(epoch[:-1])
    return events
