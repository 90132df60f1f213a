"""Takes the values of all of a block's lines with array arithmetic. A shape says where their digits stand."""

import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sidecar.observations.stretch import Column
from sidecar.parsing.progress.shape_table import Integers, ShapeTable, Spelling
from sidecar.parsing.stretches import Rows

Bytes = NDArray[np.uint8]

_ZERO, _NEWLINE = b"0\n"
_FEW_LENGTHS = 8


class ShapedLines:
    """A block's lines, each as the number of its shape."""

    def __init__(self, data: bytes, table: ShapeTable) -> None:
        text = np.frombuffer(data, np.uint8)
        self._digits = text - _ZERO
        self._digits *= (self._digits < 10).view(np.uint8)
        shaped = text - self._digits
        self.ends: Rows = np.flatnonzero(text == _NEWLINE) + 1
        self.starts: Rows = np.concatenate([[0], self.ends[:-1]])
        numbers = _shapes_by_length(shaped, self.starts, self.ends - self.starts, table)
        if numbers is None:
            numbers = np.fromiter(map(table.__getitem__, io.BytesIO(shaped.data)), np.intp, len(self.ends))
        self.shape_numbers: Rows = numbers

    def numbers(self, offsets: Rows, spelt: Integers, spellings: Sequence[Spelling]) -> Column:
        """The number at each offset, given the number of its spelling."""
        used = np.flatnonzero(np.bincount(spelt))
        if len(used) == 1:
            return self._numbers_spelt(offsets, spellings[used[0]])
        values = np.empty(len(offsets))
        for number in used.tolist():
            rows = np.flatnonzero(spelt == number)
            values[rows] = self._numbers_spelt(offsets[rows], spellings[number])
        return values

    def _numbers_spelt(self, offsets: Rows, spelling: Spelling) -> Column:
        if spelling.constant is not None:
            return np.full(len(offsets), spelling.constant)
        digits = _slices(self._digits, offsets, len(spelling.worths)).astype(float)
        values: Column = digits @ spelling.worths
        if spelling.exponent_worths is not None:
            values *= 10.0 ** (digits @ spelling.exponent_worths)
        return values * spelling.unit if abs(spelling.unit) >= 1 else values / round(1 / spelling.unit)


def _slices(data: Bytes, offsets: Rows, length: int) -> Bytes:
    """A row of `length` bytes from each offset. Each is copied as one item, many times faster than byte by byte."""
    items: NDArray[np.void] = np.ndarray(len(data) - length + 1, f"V{length}", data.data, strides=(1,))
    return items[offsets].view(np.uint8).reshape(-1, length)


def _shapes_by_length(shaped: Bytes, starts: Rows, lengths: Rows, table: ShapeTable) -> Rows | None:
    """In a flood, lines of one length have one shape, and checking that is quicker than hashing. None if not."""
    distinct = np.flatnonzero(np.bincount(lengths))
    if len(distinct) > _FEW_LENGTHS:
        return None
    numbers = []
    for length in distinct.tolist():
        rows = _slices(shaped, starts[lengths == length], length).tobytes()
        if not rows.startswith(memoryview(rows)[length:]):
            return None
        numbers.append(table[rows[:length]])
    return np.array(numbers, np.intp)[np.searchsorted(distinct, lengths)]
