"""Reads a large block: tests the values of every line in bulk, and interprets the lines at which something happens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace

from sidecar.observations import Observation, Reading
from sidecar.observations.numerics import COLLAPSED_SCALE, LOW_SCALE
from sidecar.observations.stretch import Column, Stretch
from sidecar.parsing.lines.block import Block
from sidecar.parsing.progress.columns import ShapedLines
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.interpreter import READINGS_UNDER_A_HEADING, Interpreter
from sidecar.parsing.progress.shape_table import ShapeTable
from sidecar.parsing.progress.shapes import VALUE_FIELDS, LineKind, NumberPlaces
from sidecar.parsing.stretches import Columns, Mask, Rows, StretchFinder, lone_grad_norms

MAX_SERIES = 1024
_FEW_OVERFLOWS = 4
"""Fewer than `detectors.nan_gradient` needs at a low scale."""
MIN_LINES_PER_SERIES = 8
"""With more series than this allows, interpreting each line is the quicker way."""
_CLEAN_STEPS = 5
"""So many printed steps between two overflows end a series of them for `detectors.nan_gradient`."""


class _SeriesKey(NamedTuple):
    kind: LineKind
    identity: tuple[float, ...]
    """The digits that tell lines of one shape apart: of the rank, the trial, and a name such as `loss_2`."""


class _LineSeries(NamedTuple):
    """A block's lines of one kind, rank and trial."""

    key: _SeriesKey
    lines: Rows
    columns: Columns


class _BlockPart:
    """Consecutive lines of a block, with what their shapes say."""

    def __init__(self, lines: ShapedLines, table: ShapeTable, starts: Rows, shapes: Rows) -> None:
        self._lines, self._starts, self.shapes = lines, starts, shapes
        self.facts, self._spellings, self.kinds = table.facts(), table.spellings, list(table.kinds)
        self._has_field = self.facts.spellings[:, np.flatnonzero(np.bincount(shapes))].max(axis=1)

    def values(self, field: str, rows: Rows) -> "Column | None":
        """That field of `NumberPlaces` on each of these lines, or NaN. None if no line of the part has it."""
        number = NumberPlaces._fields.index(field)
        if not (self._has_field[number] and len(rows)):
            return None
        shapes = self.shapes[rows]
        offsets = self._starts[rows] + self.facts.offsets[number][shapes]
        return self._lines.numbers(offsets, self.facts.spellings[number][shapes], self._spellings)


class BulkReader:
    """Gives the result of interpreting every line, at the cost of interpreting few.

    A block's lines fall into series, one for each kind of line and rank. `StretchFinder` tests all values of each
    series for events. The interpreter then reads the events, the lines that have no series (headers, overflows, users'
    formats), and around each of those the last and the next line of every series, so that whatever happens is judged
    with the steps and losses that a reading line by line would show there. The values of the lines in between ride on
    the next reading of their curve, as a `Stretch`.
    """

    def __init__(self, interpreter: Interpreter, formats: ProgressFormats) -> None:
        self._interpreter, self._formats = interpreter, formats
        self._finders: LRUCache[_SeriesKey, StretchFinder] = LRUCache(MAX_SERIES)
        self._table = ShapeTable(formats)

    def read(self, block: Block, stops: Sequence[int]) -> Iterator[tuple[int, Observation]]:
        if self._table.is_full:
            self._table = ShapeTable(self._formats)
        lines = ShapedLines(block.data, self._table)
        landmarks = np.zeros(len(lines.starts), bool)
        offsets = np.array([*stops, *self._formats.own_matches(block.data)], np.intp)
        landmarks[np.searchsorted(lines.starts, offsets, "right").clip(1) - 1] = True
        is_numbered = np.frombuffer(block.numbering, np.uint8)[lines.ends - 1] == ord("\n")
        line_numbers = np.cumsum(is_numbered) - is_numbered + block.first_line
        # A table's rows mean something else after a new header, so a header ends a part of the block.
        headers = np.flatnonzero(self._table.facts().is_header[lines.shape_numbers])
        ends = headers[np.diff(lines.shape_numbers[headers], prepend=-1) != 0] + 1
        for start, end in pairwise(sorted({0, *ends.tolist(), len(landmarks)})):
            part = _BlockPart(
                lines, self._table, lines.starts[start:end], self._under_header(lines.shape_numbers[start:end])
            )
            with np.errstate(all="ignore"):
                series, chosen = self._choose(part, landmarks[start:end])
            stretches = _Stretches(series, chosen, line_numbers[start:end])
            places = (column[start + chosen].tolist() for column in (lines.starts, lines.ends, line_numbers))
            for index, (first, last, line_number) in enumerate(zip(*places, strict=True)):
                observations = self._interpreter.read(block.data[first : last - 1], line_number)
                for observation in stretches.attach(index, observations):
                    yield first, observation

    def _under_header(self, shapes: Rows) -> Rows:
        if not (header := self._interpreter.header):
            return shapes
        may_be_row = self._table.facts().may_be_row
        meanings = np.arange(len(may_be_row))
        for shape in np.flatnonzero(np.bincount(shapes, minlength=len(may_be_row)) * may_be_row).tolist():
            meanings[shape] = self._table.under_header(shape, header)
        return meanings[shapes]

    def _choose(self, part: _BlockPart, landmarks: Mask) -> tuple[list[_LineSeries], Rows]:
        """The part's series, and the lines that are to be interpreted."""
        facts, shapes = part.facts, part.shapes
        readings = np.flatnonzero(facts.kind[shapes])
        headings = np.flatnonzero(facts.announces_evaluation[shapes])
        under_headings = np.searchsorted(readings, headings)[:, None] + np.arange(READINGS_UNDER_A_HEADING + 1)
        landmarks[readings[under_headings[under_headings < len(readings)]]] = True
        series = _series_of(part, readings, landmarks)
        is_landmark = facts.is_landmark[shapes] > 0
        is_landmark[_routine_overflows(part, series or [])] = False
        landmarks |= is_landmark
        if series is None:
            self._finders.clear()
            landmarks[readings] = True
            return [], np.flatnonzero(landmarks)
        return series, np.flatnonzero(self._lines_to_interpret(series, landmarks))

    def _lines_to_interpret(self, series: list[_LineSeries], landmarks: Mask) -> Mask:
        events = landmarks.copy()
        for one in series:
            finder = self._finders[one.key] = self._finders.get(one.key) or StretchFinder()
            events[one.lines[finder.events(one.columns)]] = True
        if any(one.columns.step is not None for one in series):
            # A NaN on a line without a step is counted at the step of the line before it.
            for one in series:
                for column in (one.columns.loss, one.columns.grad_norm) if one.columns.step is None else ():
                    if column is not None:
                        events[one.lines[~np.isfinite(column)]] = True
        single = events.copy()
        _add_neighbours(single, series, np.flatnonzero(events), following=True)
        # A loss on a line without a step takes the step of the line before it.
        unnumbered = [one.lines[single[one.lines]] for one in series if one.key.kind.loss and one.columns.step is None]
        if unnumbered:
            counters = [one for one in series if not one.key.kind.loss or one.columns.step is not None]
            _add_neighbours(single, counters, np.concatenate(unnumbered), following=False)
        return single


def _routine_overflows(part: _BlockPart, series: list[_LineSeries]) -> Rows:
    """The lines that tell of overflows after which the scale rose or training went on, and that were not stuck low."""
    rows = np.flatnonzero(part.facts.is_overflow[part.shapes])
    if (scales := part.values("scale", rows)) is None:
        return rows
    has_ended = scales[1:] > scales[:-1]
    for one in series:
        if one.key.kind.loss and (steps := one.columns.step) is not None:
            has_ended |= np.diff(np.searchsorted(one.lines[1:][steps[1:] > steps[:-1]], rows)) >= _CLEAN_STEPS
    is_routine = np.zeros(len(rows), bool)
    for first, last in pairwise((np.flatnonzero(has_ended) + 1).tolist()):
        lowest = scales[last - 1]
        is_routine[first:last] = lowest > LOW_SCALE or (lowest >= COLLAPSED_SCALE and last - first <= _FEW_OVERFLOWS)
    # The routine ones next to any others show the detector where those began and ended.
    return rows[1:-1][is_routine[:-2] & is_routine[1:-1] & is_routine[2:]]


def _add_neighbours(single: Mask, series: list[_LineSeries], events: Rows, *, following: bool) -> None:
    """Marks each series' first and last line, and its lines next to each event."""
    for one in series:
        after = np.searchsorted(one.lines, events)
        single[one.lines[after - 1]] = single[one.lines[0]] = single[one.lines[-1]] = True
        if following:
            single[one.lines.take(after, mode="clip")] = True


def _series_of(part: _BlockPart, rows: Rows, landmarks: Mask) -> list[_LineSeries] | None:
    """Sorts the lines `rows` into series; None if there are too many. Adds skipped updates to the `landmarks`."""
    if not len(rows):
        return []
    if (scale := part.values("scale", rows)) is not None:
        landmarks[rows[scale < COLLAPSED_SCALE]] = True
    for count in part.values("skipped", rows), part.values("nan_steps", rows):
        if count is not None:
            landmarks[rows[count > 0]] = True

    kind_of_row = part.facts.kind[part.shapes[rows]]
    tags = [part.values(field, rows) for field in ("rank", "trial", "name_digits")]
    identities = [None if column is None else np.nan_to_num(column, nan=-1) for column in tags]
    keys = [key for key in (*identities, kind_of_row) if key is not None and key.min() != key.max()]
    order = np.lexsort(keys) if keys else np.arange(len(rows))
    edges = np.flatnonzero(np.any([np.diff(key[order]) for key in keys], axis=0)) + 1 if keys else np.empty(0, np.intp)
    if len(edges) * MIN_LINES_PER_SERIES > len(rows):
        return None
    rows = rows[order]
    non_finite = part.facts.non_finite_losses[part.shapes[rows]]
    values = {field: part.values(field, rows) for field in VALUE_FIELDS}
    series = []
    for first, last in pairwise([0, *edges.tolist(), len(rows)]):
        head = order[first]
        kind = cast(LineKind, part.kinds[kind_of_row[head]])
        own = {field: column[first:last] for field in kind.fields if (column := values[field]) is not None}
        other_losses = non_finite[first:last] if kind.has_losses else None
        key = _SeriesKey(kind, tuple(-1 if column is None else float(column[head]) for column in identities))
        columns = Columns(last - first, **own, other_losses=other_losses, is_bar=kind.is_bar)
        series.append(_LineSeries(key, rows[first:last], columns))
    return series


@dataclass(slots=True)
class _Unread:
    """The rows of one series that have been neither interpreted nor handed on."""

    series: _LineSeries
    curve: list["_Unread"]
    """All the series with its rank and loss."""
    first: int = 0
    counts: bool = False
    """Its last interpreted line counted as training. The lines after it are alike."""


class _Stretches:
    """Hands the values of the lines that are not interpreted to the next reading of the same rank and loss."""

    def __init__(self, series: list[_LineSeries], chosen: Rows, line_numbers: Rows) -> None:
        self._line_numbers = line_numbers
        self._lines: list[int] = chosen.tolist()
        self._places: list[tuple[_Unread, int] | None] = [None] * len(chosen)
        """The series and the row of each chosen line."""
        curves: defaultdict[tuple[str, tuple[float, ...]], list[_Unread]] = defaultdict(list)
        for one in series:
            unread = _Unread(one, curves[one.key.kind.loss, one.key.identity])
            unread.curve.append(unread)
            indices = np.searchsorted(chosen, one.lines)
            rows = np.flatnonzero(chosen[indices] == one.lines)  # a series' last line is always chosen
            for index, row in zip(indices[rows].tolist(), rows.tolist(), strict=True):
                self._places[index] = unread, row
        self._lone_norms = {
            one.key.identity: [(one.lines, one.columns)]
            for one in series
            if not one.key.kind.loss and one.columns.grad_norm is not None
        }

    def attach(self, index: int, observations: list[Observation]) -> list[Observation]:
        """The observations of that one of the chosen lines, its reading now with the stretch before it."""
        if (place := self._places[index]) is None:
            return observations
        unread, row = place
        key, reading = unread.series.key, observations[0] if observations else None
        counts = isinstance(reading, Reading) and reading.training and bool(reading.losses) == bool(key.kind.loss)
        if counts and reading and (stretch := self._take(unread, row, self._lines[index])):
            observations[0] = replace(reading, earlier=stretch)
        unread.first, unread.counts = row + 1, counts
        return observations

    def _take(self, own: _Unread, row: int, line: int) -> Stretch | None:
        parts = []
        for unread in own.curve:
            lines, first = unread.series.lines, unread.first
            if unread.counts and first < len(lines) and lines.item(first) < line:
                unread.first = row if unread is own else int(lines.searchsorted(line))
                parts.append((unread.series, slice(first, unread.first)))
        if not parts:
            return None
        one, rows = parts[0] if len(parts) == 1 else (_merged(parts), slice(None))
        kinds = self._lone_norms.get(one.key.identity) if one.key.kind.loss else None
        lines = one.lines[rows]
        lines_back = self._line_numbers[line] - self._line_numbers[lines]
        return one.columns.stretch(rows, lines_back, lone_grad_norms(kinds, lines) if kinds else None)


def _merged(parts: Sequence[tuple[_LineSeries, slice]]) -> _LineSeries:
    """Those rows of several series, in the order of their lines. A step or an epoch that some lack is NaN there."""
    lines = np.concatenate([one.lines[rows] for one, rows in parts])
    order = lines.argsort()
    merged: dict[str, Any] = {}
    for field in {field for one, _ in parts for field in one.key.kind.fields} - {"total_steps"}:
        values, is_printed, end = np.full(len(lines), np.nan), np.zeros(len(lines), bool), 0
        for one, rows in parts:
            start, end = end, end + rows.stop - rows.start
            if (column := getattr(one.columns, field)) is not None:
                values[start:end], is_printed[start:end] = column[rows], True
        merged[field] = values[order if field in ("step", "epoch") else order[is_printed[order]]]
    return _LineSeries(parts[0][0].key, lines[order], Columns(len(lines), **merged))
