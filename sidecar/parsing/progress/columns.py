"""Takes the values of all of a block's lines with array arithmetic. A shape says where their digits stand."""

import io

import numpy as np
from numpy.typing import NDArray

from sidecar.observations.stretch import Column
from sidecar.parsing.progress.shape_table import Integers, ShapeTable, Spellings
from sidecar.parsing.progress.shapes import MAX_BULK_NUMBER_CHARS
from sidecar.parsing.stretches import Rows

Bytes = NDArray[np.uint8]

_ZERO, _NEWLINE = b"0\n"
_FEW_LENGTHS = 8


class ShapedLines:
    """A block's lines, each as the number of its shape."""

    def __init__(self, data: bytes, table: ShapeTable) -> None:
        text = np.frombuffer(data, np.uint8)
        self._digits = np.empty(len(text) + MAX_BULK_NUMBER_CHARS, np.uint8)  # a slice may reach past the last line
        digits = np.subtract(text, _ZERO, out=self._digits[: len(text)])
        digits *= (digits < 10).view(np.uint8)
        shaped = text - digits
        self.ends: Rows = np.flatnonzero(text == _NEWLINE) + 1
        self.starts: Rows = np.concatenate([[0], self.ends[:-1]])
        numbers = _shapes_by_length(shaped, self.starts, self.ends - self.starts, table)
        if numbers is None:
            numbers = np.fromiter(map(table.__getitem__, io.BytesIO(shaped.data)), np.intp, len(self.ends))
        self.shape_numbers: Rows = numbers

    def numbers(self, offsets: Rows, spelt: Integers, spellings: Spellings) -> Column:
        """The number at each offset, given the number of its spelling."""
        used = np.flatnonzero(np.bincount(spelt))
        width = int(spellings.width[used].max())
        digits = _slices(self._digits, offsets, width).astype(float)
        own = used if len(used) == 1 else spelt

        def integers(weights: Column) -> Column:
            weights = np.ascontiguousarray(weights[:, :width]).take(own, axis=0)
            result: Column = digits @ weights[0] if len(own) == 1 else np.einsum("ij,ij->i", digits, weights)
            return result

        values = integers(spellings.weights)
        if spellings.has_exponent[used].any():
            values *= 10.0 ** integers(spellings.exponent_weights)
        return values * spellings.multiplier[own] / spellings.divisor[own] + spellings.constant[own]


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
