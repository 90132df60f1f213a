"""Reads many rows of a table at once. Import this only when there are many, since it loads NumPy."""

import io
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from sidecar.observations.stretch import Column, Stretch
from sidecar.parsing.names import MAX_COUNTER, reading_from
from sidecar.parsing.stretches import Columns, StretchFinder, lone_grad_norms

MAX_ROW_KINDS = 16
_EMPTY_CELL = -1.25e-300
"""Written into empty cells, which NumPy does not accept. NaN cannot stand for them: it is what we look for."""


class KeptLine(NamedTuple):
    """A line to be read in the ordinary way."""

    position: int
    earlier: Stretch | None
    """The values of the lines of its kind that are not kept, since the last one that was."""


class BulkTable:
    """Tests every value of a block of lines with NumPy, and picks the lines at which something happens.

    Lightning gives the loss, the learning rate and each validation a row of their own. Rows with the same empty cells
    are one kind, and each kind is a curve with its own `StretchFinder`.
    """

    def __init__(self, separator: str, width: int, columns: Mapping[str, int]) -> None:
        """`columns` has the name and position of each column that says something about progress."""
        self._separator, self._width = separator.encode(), width
        self._names, self._positions = list(columns), list(columns.values())
        self._finders: LRUCache[bytes, StretchFinder] = LRUCache(MAX_ROW_KINDS)

    def kept_lines(self, lines: list[bytes]) -> list[KeptLine] | None:
        """In order. None unless every line is a plain row of numbers."""
        if (values := self._values(lines)) is None or (kinds := _kinds(values != _EMPTY_CELL)) is None:
            return None
        events = np.zeros(len(lines), bool)
        curves = []
        for filled, rows in kinds:
            columns = self._columns(filled, values[rows])
            if columns is None:
                events[rows] = True
            else:
                events[rows] = self._finders.setdefault(filled.tobytes(), StretchFinder()).events(columns)
            curves.append((rows, columns))
        event_rows = np.flatnonzero(events)
        return sorted(line for rows, columns in curves for line in _kept(rows, columns, event_rows, curves))

    def _values(self, lines: list[bytes]) -> NDArray[np.float64] | None:
        text, separator = b"\n%b\n" % b"\n".join(lines), self._separator
        codes = np.frombuffer(text, np.uint8)
        separators_before = np.searchsorted(np.flatnonzero(codes == separator[0]), np.flatnonzero(codes == ord("\n")))
        if b'"' in text or b"\n\n" in text or np.any(np.diff(separators_before) != self._width - 1):
            return None
        if separator != b",":
            text = text.replace(b",", b".")
        # Matches do not overlap, so a run of empty cells takes two passes.
        for left, right in (separator, separator), (separator, separator), (b"\n", separator), (separator, b"\n"):
            text = text.replace(left + right, b"%b%r%b" % (left, _EMPTY_CELL, right))
        try:
            return np.loadtxt(
                io.StringIO(text.decode("latin-1")),
                delimiter=separator.decode(),
                comments=None,
                usecols=self._positions,
                ndmin=2,
            )
        except ValueError:
            return None

    def _columns(self, filled: NDArray[np.bool_], values: NDArray[np.float64]) -> Columns | None:
        """None for a kind of row that is not about training, or whose counters are not all plain counts."""
        # Given each column's number as its value, the reading says which column is the step, which the loss, and so on.
        numbers = {name: float(index + 1) for index, name in enumerate(self._names) if filled[index]}
        roles = reading_from(numbers, source="")
        if roles is None or not roles.training:
            return None

        def column(number: float | None) -> "Column | None":
            return None if number is None else values[:, int(number) - 1]

        for counter in column(roles.step), column(roles.epoch), column(roles.total_steps):
            if counter is not None and not 0 <= counter.min() <= counter.max() < MAX_COUNTER:
                return None
        if (steps := column(roles.step)) is not None and np.any(steps % 1):  # `1.500` may be 1500
            return None
        return Columns(
            rows=len(values),
            step=column(roles.step),
            total_steps=column(roles.total_steps),
            epoch=column(roles.epoch),
            loss=column(next(iter(roles.losses.values()), None)),
            grad_norm=column(roles.grad_norm),
            learning_rate=column(roles.learning_rate),
            other_losses=~np.isfinite(values) @ np.arange(1, len(filled) + 1) ** 2,
        )


def _kinds(filled: NDArray[np.bool_]) -> list[tuple[NDArray[np.bool_], NDArray[np.intp]]] | None:
    """For each kind of row, which of its cells are filled and where its rows are. None if there are too many kinds."""
    kinds: list[tuple[NDArray[np.bool_], NDArray[np.intp]]] = []
    left = np.arange(len(filled))
    while len(left):
        if len(kinds) == MAX_ROW_KINDS:
            return None
        same = (filled[left] == filled[left[0]]).all(axis=1)
        kinds.append((filled[left[0]], left[same]))
        left = left[~same]
    return kinds


def _kept(
    rows: NDArray[np.intp],
    columns: Columns | None,
    event_rows: NDArray[np.intp],
    kinds: list[tuple[NDArray[np.intp], Columns | None]],
) -> list[KeptLine]:
    """Of one kind's rows: its first, its last, and those on both sides of any kind's event, which no stretch spans."""
    at = np.searchsorted(rows, event_rows)
    kept = np.unique(np.concatenate([[0, len(rows) - 1], at - 1, at]).clip(0, len(rows) - 1))
    lines, done = [], 0
    for index in kept.tolist():
        stretch = None
        if columns and index > done:
            lone = None if columns.loss is None else lone_grad_norms(kinds, rows[done:index])
            stretch = columns.stretch(slice(done, index), rows[index] - rows[done:index], lone)
        lines.append(KeptLine(int(rows[index]), stretch))
        done = index + 1
    return lines
