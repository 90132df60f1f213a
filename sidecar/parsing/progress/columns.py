"""Takes the values of all of a block's lines with array arithmetic. A shape says where their digits stand."""

import io
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sidecar.observations.stretch import Column
from sidecar.parsing.numbers import is_non_finite, read_logged_number
from sidecar.parsing.progress.shapes import NumberPlace
from sidecar.parsing.stretches import Rows

Bytes = NDArray[np.uint8]

_ZERO, _NEWLINE = b"0\n"
_FEW_LENGTHS = 8
_PARTS = re.compile(r"(?P<whole>[^.eE]*)(?P<fraction>[^eE]*)(?P<exponent>.*)")


class ShapedLines:
    """A block's lines, each as the number of its shape."""

    def __init__(self, data: bytes) -> None:
        text = np.frombuffer(data, np.uint8)
        self._digits = text - _ZERO
        self._digits *= (self._digits < 10).view(np.uint8)
        shaped = text - self._digits
        self.ends: Rows = np.flatnonzero(text == _NEWLINE) + 1
        lengths = np.diff(self.ends, prepend=0)
        self.starts: Rows = self.ends - lengths
        shapes, self.shape_numbers = _shapes_by_length(shaped, self.starts, lengths) or _shapes_by_hash(shaped)
        self.shapes = [shape[:-1] for shape in shapes]

    def numbers(self, starts: Rows, shapes: Rows, places: Sequence[NumberPlace | None]) -> "Column | None":
        """One number of each line that begins at `starts`, from `places[shapes[line]]`. NaN where that is None."""
        spellings: defaultdict[str, int] = defaultdict(itertools.count().__next__)
        spelling_numbers = [spellings[place.spelling] if place else -1 for place in places]
        if not spellings:
            return None
        offsets = starts + np.array([place.offset if place else 0 for place in places])[shapes]
        if len(set(spelling_numbers)) == 1:
            return self._numbers_spelt(next(iter(spellings)), offsets)
        column, spelt = np.full(len(starts), np.nan), np.array(spelling_numbers)[shapes]
        for spelling, number in spellings.items():
            lines = np.flatnonzero(spelt == number)
            column[lines] = self._numbers_spelt(spelling, offsets[lines])
        return column

    def _numbers_spelt(self, spelling: str, offsets: Rows) -> Column:
        """The numbers at these offsets, which all have one shape such as `-0.000e-00`."""
        parts = _PARTS.fullmatch(spelling)
        if is_non_finite(spelling) or parts is None:
            return np.full(len(offsets), read_logged_number(spelling))
        mantissa = parts["whole"] + parts["fraction"]
        # With its last digit a 1, the spelling gives the sign and the worth of that digit: `-0.01k` is -10.
        unit = read_logged_number("1".join(mantissa.rsplit("0", 1))) or 1
        values = self._integers(mantissa, offsets)
        if parts["exponent"]:
            exponents = self._integers(parts["exponent"], offsets + len(mantissa))
            values *= 10.0 ** (-exponents if "-" in parts["exponent"] else exponents)
        return values * unit if abs(unit) >= 1 else values / round(1 / unit)

    def _integers(self, spelling: str, offsets: Rows) -> Column:
        digits = _slices(self._digits, offsets, len(spelling))
        values = np.zeros(len(offsets))
        for index, character in enumerate(spelling):
            if character == "0":
                values *= 10
                values += digits[:, index]
        return values


def _slices(data: Bytes, offsets: Rows, length: int) -> Bytes:
    """A row of `length` bytes from each offset. Each is copied as one item, many times faster than byte by byte."""
    items: NDArray[np.void] = np.ndarray(len(data) - length + 1, f"V{length}", data.data, strides=(1,))
    return items[offsets].view(np.uint8).reshape(-1, length)


def _shapes_by_length(shaped: Bytes, starts: Rows, lengths: Rows) -> tuple[list[bytes], Rows] | None:
    """In a flood, lines of one length have one shape, and checking that is quicker than hashing. None if not."""
    distinct = np.flatnonzero(np.bincount(lengths))
    if len(distinct) > _FEW_LENGTHS:
        return None
    shapes = []
    for length in distinct.tolist():
        rows = _slices(shaped, starts[lengths == length], length).tobytes()
        if not rows.startswith(memoryview(rows)[length:]):
            return None
        shapes.append(rows[:length])
    return shapes, np.searchsorted(distinct, lengths)


def _shapes_by_hash(shaped: Bytes) -> tuple[list[bytes], Rows]:
    numbers: defaultdict[bytes, int] = defaultdict(itertools.count().__next__)
    shape_numbers = np.fromiter(map(numbers.__getitem__, io.BytesIO(shaped.data)), np.intp)
    return list(numbers), shape_numbers
