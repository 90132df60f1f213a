"""What a log's shapes say, as arrays, so that a block costs Python only for the shapes that are new in it."""

import re
from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidecar.observations.stretch import Column
from sidecar.parsing.numbers import is_non_finite, read_logged_number
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.shapes import (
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


class Spelling(NamedTuple):
    """How to get the value of any number that has one shape, such as `-0.000e-00`."""

    worths: Column
    """What the digit at each place is worth, if the mantissa is read as one integer."""
    unit: float = 1.0
    """The sign and the worth of the mantissa's last digit: `-0.01k` is -10."""
    exponent_worths: "Column | None" = None
    constant: float | None = None
    """Set if it has no digits to read."""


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
        self.spellings = [Spelling(np.empty(0), constant=np.nan)]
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
            self.spellings.append(_read_spelling(spelling))
        return self._spelling_numbers[spelling]


def _read_spelling(spelling: str) -> Spelling:
    parts = _PARTS.fullmatch(spelling)
    if is_non_finite(spelling) or parts is None:
        return Spelling(np.empty(0), constant=read_logged_number(spelling))
    mantissa, exponent = parts["whole"] + parts["fraction"], parts["exponent"]
    unit = read_logged_number("1".join(mantissa.rsplit("0", 1))) or 1
    exponent_worths = _worths(exponent.rjust(len(spelling))) * (-1 if "-" in exponent else 1) if exponent else None
    return Spelling(_worths(mantissa.ljust(len(spelling))), unit, exponent_worths)


def _worths(spelling: str) -> Column:
    return np.array([10.0 ** spelling.count("0", at + 1) if mark == "0" else 0 for at, mark in enumerate(spelling)])
