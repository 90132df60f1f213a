"""Reads a large block: tests the values of every line in bulk, and interprets the lines at which something happens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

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
from sidecar.parsing.progress.shapes import LineKind, NumberPlaces, Shape, analyse_shape, shape_filter
from sidecar.parsing.stretches import Columns, Mask, Rows, StretchFinder, lone_grad_norms

MAX_SERIES = 1024
_FEW_OVERFLOWS = 4
"""Fewer than `detectors.nan_gradient` needs at a low scale."""
MIN_LINES_PER_SERIES = 8
"""With more series than this allows, interpreting each line is the quicker way."""
_NOTHING = Shape()


class _SeriesKey(NamedTuple):
    kind: LineKind
    identity: tuple[float, ...]
    """The digits that tell lines of one shape apart: of the rank, the trial, and a name such as `loss_2`."""


class _LineSeries(NamedTuple):
    """A block's lines of one kind, rank and trial."""

    key: _SeriesKey
    lines: Rows
    columns: Columns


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

    def read(self, block: Block, stops: Sequence[int]) -> Iterator[tuple[int, Observation]]:
        lines = ShapedLines(block.data)
        landmarks = np.zeros(len(lines.starts), bool)
        offsets = np.array([*stops, *self._formats.own_matches(block.data)], np.intp)
        landmarks[np.searchsorted(lines.starts, offsets, "right").clip(1) - 1] = True
        may_matter = shape_filter(self._formats)
        shapes = [analyse_shape(shape, (), self._formats) if may_matter(shape) else _NOTHING for shape in lines.shapes]
        # A table's rows mean something else after a new header, so a header ends a part of the block.
        start = 0
        for end in [*_after_new_headers(lines, shapes), len(landmarks)]:
            yield from self._read_part(block, lines, shapes, slice(start, end), landmarks[start:end])
            start = end

    def _under_header(self, data: bytes, shape: Shape) -> Shape:
        header = self._interpreter.header
        return analyse_shape(data, header, self._formats) if header and shape.may_be_row else shape

    def _read_part(
        self, block: Block, lines: ShapedLines, all_shapes: list[Shape], part: slice, landmarks: Mask
    ) -> Iterator[tuple[int, Observation]]:
        starts, ends, numbers = lines.starts[part], lines.ends[part], lines.shape_numbers[part]
        used = np.flatnonzero(np.bincount(numbers, minlength=1))
        numbers = numbers if len(used) == len(lines.shapes) else np.searchsorted(used, numbers)
        shapes = [self._under_header(lines.shapes[n], all_shapes[n]) for n in used.tolist()]
        is_landmark = np.array([shape.is_landmark for shape in shapes], bool)[numbers]
        is_landmark[_routine_overflows(lines, starts, numbers, shapes)] = False
        landmarks = landmarks | is_landmark
        headings = np.flatnonzero(np.array([shape.announces_evaluation for shape in shapes], bool)[numbers])
        has_kind = np.array([shape.kind is not None for shape in shapes], bool)[numbers]
        readings = np.flatnonzero(has_kind)
        under_headings = np.searchsorted(readings, headings)[:, None] + np.arange(READINGS_UNDER_A_HEADING + 1)
        landmarks[readings[under_headings[under_headings < len(readings)]]] = True
        with np.errstate(all="ignore"):
            series = _series_of(lines, starts, numbers, shapes, readings, landmarks)
        if series is None:
            self._finders.clear()
        single = has_kind | landmarks if series is None else self._lines_to_interpret(series, landmarks)
        stretches = _Stretches(series or [], single)
        chosen = np.flatnonzero(single)
        for line, first, last in zip(chosen.tolist(), starts[chosen].tolist(), ends[chosen].tolist(), strict=True):
            observations = self._interpreter.read(block.data[first : last - 1], block.line_number(first))
            for observation in stretches.attach(line, observations):
                yield first, observation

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


def _after_new_headers(lines: ShapedLines, shapes: list[Shape]) -> list[int]:
    """The line after each header that differs from the one before it."""
    headers = np.flatnonzero(np.array([shape.header is not None for shape in shapes])[lines.shape_numbers])
    ends: list[int] = (headers[np.diff(lines.shape_numbers[headers], prepend=-1) != 0] + 1).tolist()
    return ends


def _routine_overflows(lines: ShapedLines, starts: Rows, numbers: Rows, shapes: list[Shape]) -> Rows:
    """The lines that tell of overflows after which the loss scale rose again, without having been stuck low."""
    places = [shape.places.scale if shape.overflow else None for shape in shapes]
    rows = np.flatnonzero(np.array([place is not None for place in places], bool)[numbers])
    with np.errstate(all="ignore"):
        scales = lines.numbers(starts[rows], numbers[rows], places)
    if scales is None:
        return rows
    rises = np.flatnonzero(scales[1:] > scales[:-1]) + 1
    is_routine = np.zeros(len(rows), bool)
    for first, last in pairwise(rises.tolist()):
        lowest = scales[last - 1]
        is_routine[first:last] = lowest > LOW_SCALE or (lowest >= COLLAPSED_SCALE and last - first <= _FEW_OVERFLOWS)
    return rows[is_routine]


def _add_neighbours(single: Mask, series: list[_LineSeries], events: Rows, *, following: bool) -> None:
    """Marks each series' first and last line, and its lines next to each event."""
    for one in series:
        after = np.searchsorted(one.lines, events)
        single[one.lines[after - 1]] = single[one.lines[0]] = single[one.lines[-1]] = True
        if following:
            single[one.lines.take(after, mode="clip")] = True


def _series_of(
    lines: ShapedLines, starts: Rows, numbers: Rows, shapes: list[Shape], rows: Rows, landmarks: Mask
) -> list[_LineSeries] | None:
    """Sorts the lines `rows` into series; None if there are too many. Adds skipped updates to the `landmarks`."""
    if not len(rows):
        return []
    known = [shape for shape in shapes if shape.kind]
    shape_of_row = (np.cumsum([shape.kind is not None for shape in shapes]) - 1)[numbers[rows]]
    kinds = {kind: number for number, kind in enumerate(dict.fromkeys(shape.kind for shape in known if shape.kind))}
    kind_of_row = np.array([kinds[shape.kind] for shape in known if shape.kind], np.int32)[shape_of_row]
    places = zip(*(shape.places for shape in known), strict=True)
    row_starts = starts[rows]
    values = dict(zip(NumberPlaces._fields, (lines.numbers(row_starts, shape_of_row, p) for p in places), strict=True))
    if (scale := values["scale"]) is not None:
        landmarks[rows[scale < COLLAPSED_SCALE]] = True
    for count in values["skipped"], values["nan_steps"]:
        if count is not None:
            landmarks[rows[count > 0]] = True

    identities = [
        np.zeros(len(rows)) if column is None else np.nan_to_num(column, nan=-1)
        for column in (values["rank"], values["trial"], values["name_digits"])
    ]
    keys = [key for key in (*identities, kind_of_row) if key.min() != key.max()]
    order = np.lexsort(keys) if keys else np.arange(len(rows))
    edges = np.flatnonzero(np.any([np.diff(key[order]) for key in keys], axis=0)) + 1 if keys else np.empty(0, np.intp)
    if len(edges) * MIN_LINES_PER_SERIES > len(rows):
        return None
    non_finite = np.array([shape.non_finite_losses for shape in known], np.int64)[shape_of_row]
    series, all_kinds = [], list(kinds)
    for first, last in pairwise([0, *edges.tolist(), len(rows)]):
        head, part = order[first], order[first:last] if keys else slice(None)
        kind = all_kinds[kind_of_row[head]]
        own = {field: column[part] for field in kind.fields if (column := values[field]) is not None}
        columns = Columns(
            last - first, **own, other_losses=non_finite[part] if kind.has_losses else None, is_bar=kind.is_bar
        )
        key = _SeriesKey(kind, tuple(float(column[head]) for column in identities))
        series.append(_LineSeries(key, rows[part], columns))
    return series


class _Stretches:
    """Hands the values of the lines that are not interpreted to the next reading of the same rank and loss."""

    def __init__(self, series: list[_LineSeries], single: Mask) -> None:
        self._series = series
        self._series_of_line = np.full(len(single), -1, np.int32)
        self._curves: defaultdict[tuple[str, tuple[float, ...]], list[int]] = defaultdict(list)
        self._skipped: list[Rows] = []
        """For each series, those of its rows that are not interpreted, and not yet handed on."""
        self._skipped_lines: list[Rows] = []
        self._counts = [False] * len(series)
        """For each series, whether its last interpreted line counted as training. The lines after it are alike."""
        self._lone_norms = {
            one.key.identity: [(one.lines, one.columns)]
            for one in series
            if not one.key.kind.loss and one.columns.grad_norm is not None
        }
        for number, one in enumerate(series):
            self._series_of_line[one.lines] = number
            self._skipped.append(np.flatnonzero(~single[one.lines]))
            self._skipped_lines.append(one.lines[self._skipped[-1]])
            self._curves[_curve_of(one.key)].append(number)

    def attach(self, line: int, observations: list[Observation]) -> list[Observation]:
        """The observations of an interpreted line, its reading now with the stretch before it."""
        number = self._series_of_line.item(line)
        if number < 0:
            return observations
        key, reading = self._series[number].key, observations[0] if observations else None
        counts = isinstance(reading, Reading) and reading.training and bool(reading.losses) == bool(key.kind.loss)
        if counts and reading and (stretch := self._take(self._curves[_curve_of(key)], line)):
            observations[0] = replace(reading, earlier=stretch)
        self._counts[number] = counts
        return observations

    def _take(self, curve: list[int], line: int) -> Stretch | None:
        parts = []
        for number in curve:
            lines = self._skipped_lines[number]
            if len(lines) and lines.item(0) < line:
                count = lines.searchsorted(line)
                if self._counts[number]:
                    parts.append((self._series[number].columns, self._skipped[number][:count], lines[:count]))
                self._skipped[number], self._skipped_lines[number] = self._skipped[number][count:], lines[count:]
        if not parts:
            return None
        key, lone_norms = self._series[curve[0]].key, None
        if key.kind.loss and (kinds := self._lone_norms.get(key.identity)):
            lone_norms = lone_grad_norms(kinds, np.sort(np.concatenate([lines for _, _, lines in parts])))
        return Stretch(
            lone_grad_norms=lone_norms,
            steps=_merged([(columns.step, rows, lines) for columns, rows, lines in parts], fill=True),
            epochs=_merged([(columns.epoch, rows, lines) for columns, rows, lines in parts], fill=True),
            losses=_merged([(columns.loss, rows, lines) for columns, rows, lines in parts]),
            grad_norms=_merged([(columns.grad_norm, rows, lines) for columns, rows, lines in parts]),
            learning_rates=_merged([(columns.learning_rate, rows, lines) for columns, rows, lines in parts]),
        )


def _curve_of(key: _SeriesKey) -> tuple[str, tuple[float, ...]]:
    return key.kind.loss, key.identity


def _merged(parts: Sequence[tuple["Column | None", Rows, Rows]], *, fill: bool = False) -> "Column | None":
    """Those rows of several columns in the order of their lines. With `fill`, a missing column gives NaNs."""
    if all(column is None for column, _, _ in parts):
        return None
    pieces = [
        (np.full(len(rows), np.nan) if column is None else column[rows], lines)
        for column, rows, lines in parts
        if fill or column is not None
    ]
    if len(pieces) == 1:
        return pieces[0][0]
    order = np.argsort(np.concatenate([lines for _, lines in pieces]), kind="stable")
    return np.concatenate([values for values, _ in pieces])[order]
