"""What a log's shapes say, as arrays, so that a block costs Python only for the shapes that are new in it."""

import re
from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidecar.parsing.numbers import is_non_finite, read_logged_number
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.shapes import (
    MAX_BULK_NUMBER_CHARS,
    LineKind,
    NumberPlaces,
    Shape,
    analyse_shape,
    shape_filter,
)
from sidecar.parsing.progress.tables import Header

MAX_TABLE_BYTES = 8 << 20
_BYTES_PER_ENTRY = 400
_PARTS = re.compile(r"(?P<whole>[^.eE]*)(?P<fraction>[^eE]*)(?P<exponent>.*)")

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


class ShapeFacts(NamedTuple):
    """Each array has an entry for each shape's number. 0 stands for no, or none."""

    is_landmark: Integers
    announces_evaluation: Integers
    is_overflow: Integers
    is_header: Integers
    may_be_row: Integers
    kind: Integers
    non_finite_losses: Integers
    offsets: Integers
    spellings: Integers
    """These two have a row for each field of `NumberPlaces`."""


class Spellings(NamedTuple):
    """For each spelling, how to get from its digits to its value."""

    width: Floats
    multiplier: Floats
    divisor: Floats
    constant: Floats
    """NaN or infinity for a spelling that has no digits, and NaN for the absent spelling 0."""
    has_exponent: Floats
    weights: Floats
    exponent_weights: Floats
    """These two hold what the digit at each place is worth."""


class ShapeTable(dict[bytes, int]):
    """Gives the number of a line's shape, newline included. Shapes that say the same have the same number."""

    def __init__(self, formats: ProgressFormats) -> None:
        self._formats, self._may_matter = formats, shape_filter(formats)
        self._bytes = 0
        self._numbers: dict[tuple[tuple[int, ...], bytes], int] = {}
        self._facts = array("q")
        self._rows: dict[int, bytes] = {}
        """The shapes that may be rows of a table."""
        self._under_headers: dict[tuple[int, Header], int] = {}
        self.kinds: dict[LineKind | None, int] = {None: 0}
        self._spelling_numbers = {"": 0}
        self._spellings = array("d", _weights_of(""))
        self._add(Shape(), b"")

    def __missing__(self, line: bytes) -> int:
        data = line[:-1]
        self[line] = self._add(analyse_shape(data, (), self._formats), data) if self._may_matter(data) else 0
        self._bytes += len(line) + _BYTES_PER_ENTRY
        return self[line]

    @property
    def is_full(self) -> bool:
        return self._bytes > MAX_TABLE_BYTES

    def under_header(self, number: int, header: Header) -> int:
        """The number of what a shape that may be a row says under that header."""
        if (number, header) not in self._under_headers:
            data = self._rows[number]
            self._under_headers[number, header] = self._add(analyse_shape(data, header, self._formats), data)
            self._bytes += _BYTES_PER_ENTRY
        return self._under_headers[number, header]

    def facts(self) -> ShapeFacts:
        fields = len(NumberPlaces._fields)
        columns = np.array(self._facts).reshape(len(self._numbers), -1).T
        return ShapeFacts._make([*columns[: -2 * fields], columns[-2 * fields : -fields], columns[-fields:]])

    def spellings(self) -> Spellings:
        rows, width = np.array(self._spellings).reshape(len(self._spelling_numbers), -1), MAX_BULK_NUMBER_CHARS
        return Spellings._make([*rows[:, : -2 * width].T, rows[:, -2 * width : -width], rows[:, -width:]])

    def _add(self, shape: Shape, data: bytes) -> int:
        facts = (
            shape.is_landmark,
            shape.announces_evaluation,
            bool(shape.overflow and shape.places.scale),
            shape.header is not None,
            shape.may_be_row,
            self.kinds.setdefault(shape.kind, len(self.kinds)),
            shape.non_finite_losses,
            *[place.offset if place else 0 for place in shape.places],
            *[self._number_of_spelling(place.spelling) if place else 0 for place in shape.places],
        )
        key = facts, data if shape.may_be_row or shape.header is not None else b""
        if key not in self._numbers:
            if shape.may_be_row:
                self._rows[len(self._numbers)] = data
            self._numbers[key] = len(self._numbers)
            self._facts.extend(facts)
        return self._numbers[key]

    def _number_of_spelling(self, spelling: str) -> int:
        if spelling not in self._spelling_numbers:
            self._spelling_numbers[spelling] = len(self._spelling_numbers)
            self._spellings.extend(_weights_of(spelling))
        return self._spelling_numbers[spelling]


def _weights_of(spelling: str) -> list[float]:
    """One entry of `Spellings`, for a number's own shape such as `-0.000e-00`."""
    parts = _PARTS.fullmatch(spelling)
    if not spelling or is_non_finite(spelling) or parts is None:
        constant = read_logged_number(spelling)
        return [1, 1, 1, np.nan if constant is None else constant, 0, *_worths(""), *_worths("")]
    mantissa, exponent = parts["whole"] + parts["fraction"], parts["exponent"]
    # With its last digit a 1, the spelling gives the sign and the worth of that digit: `-0.01k` is -10.
    unit = read_logged_number("1".join(mantissa.rsplit("0", 1))) or 1
    scale = (unit, 1) if abs(unit) >= 1 else (1, round(1 / unit))
    exponent_worths = [-worth if "-" in exponent else worth for worth in _worths(" " * len(mantissa) + exponent)]
    return [len(spelling), *scale, 0, bool(exponent), *_worths(mantissa), *exponent_worths]


def _worths(spelling: str) -> list[float]:
    """What a digit is worth at each place, if all the digits are read as one integer."""
    worths = [10.0 ** spelling.count("0", at + 1) if mark == "0" else 0.0 for at, mark in enumerate(spelling)]
    return worths + [0.0] * (MAX_BULK_NUMBER_CHARS - len(worths))
