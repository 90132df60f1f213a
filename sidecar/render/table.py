"""Lays out a table, within a terminal's width if there is one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

_GAP = "  "


class Narrowing(NamedTuple):
    """One way to save room: cut a column's cells down, to no less than `width`. At 0 the column is left out."""

    heading: str
    width: int


def table(rows: Sequence[Sequence[str]], room: int | None, narrowings: Iterable[Narrowing]) -> list[str]:
    """The first row holds the headings. The narrowings are used in their order, and only as far as needed."""
    cells = dict(zip(rows[0], zip(*rows, strict=True), strict=True))
    widths = {heading: max(map(cell_len, column)) for heading, column in cells.items()}
    for heading, least in narrowings if room else ():
        excess = sum(widths.values()) + len(_GAP) * (len(widths) - 1) - (room or 0)
        if excess > 0 and least:
            widths[heading] = min(widths[heading], max(least, widths[heading] - excess))
        elif excess > 0:
            del widths[heading]
    columns = ([_fitted(cell, width) for cell in cells[heading]] for heading, width in widths.items())
    lines = map(_GAP.join, zip(*columns, strict=True))
    return [(set_cell_size(line, room) if room else line).rstrip() for line in lines]


def _fitted(text: str, width: int) -> str:
    """The middle gives way, because names and paths differ at both ends."""
    if cell_len(text) > width:
        start = set_cell_size(text, (width - 1) // 3).rstrip() + "…"
        text = start + set_cell_size(text[::-1], width - cell_len(start)).rstrip()[::-1]
    return set_cell_size(text, width)
