"""Rows of numbers whose meaning comes from a header above them."""

import re
from dataclasses import replace

from sidecar.parsing.names import (
    COUNTERS,
    MAX_LOSS_NAMES,
    LossPriority,
    NameMeaning,
    Quantity,
    meaning_of,
)
from sidecar.parsing.numbers import INTEGER, TO_SHAPE, VALUE, Span
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.layouts import ReadingLayout, layouts_of, why_secondary
from sidecar.rules.progress import ProgressMeaning
from sidecar.rules.words import WORDS

Header = tuple[str, ...]

BY_HEADER = "progress.table"
ROW_HINT = r"(?:^|[\s,|│┃]|\]:|>:)0[0/,.]*[\s,|│┃](?:.*[\s,|│┃])?[-+]?(?:0|\.0|nan|inf)"
"""Two numbers in cells of their own."""

_MAX_ROW_CHARS = 600
_RULED_CELL = re.compile(r"(?<=[|│┃])[^|│┃]*+(?=[|│┃])")
_SPACED_CELL = re.compile(r"[^\s,]++(?: [^\s,]++)*+")
_WORD_CELL = re.compile(r"[^\s,|│┃]++")
_CELL_STYLES = (_RULED_CELL, _SPACED_CELL, _WORD_CELL)
_NUMBER_CELL = re.compile(rf" *+(?:(?P<count>{INTEGER})/(?P<total>{INTEGER})|(?P<value>{VALUE})) *+")
_TWO_NUMBER_CELLS = re.compile(ROW_HINT, re.IGNORECASE)
_BAR_AFTER_ROW = re.compile(r": {1,3}0{1,3}%")
_SPACY_COLUMNS = {"E": "epoch", "#": "step"}


def header_of(shape: str, formats: ProgressFormats) -> Header | None:
    """The column names, if this line names a counter and a loss and holds no values."""
    for _, found in formats.matches(ProgressMeaning.HEADER, shape):
        return tuple(found[0].split())
    if len(shape) > _MAX_ROW_CHARS or "=0" in shape:
        return None
    for style in _CELL_STYLES:
        names = tuple(cell.strip() for cell in style.findall(shape))
        known = [meaning.quantity for name in names if (meaning := _column_meaning(name, names))]
        if Quantity.LOSS in known and any(quantity in COUNTERS for quantity in known):
            is_sentence = style is _WORD_CELL and len(known) * 3 < len(names)
            return None if is_sentence or any(map(_NUMBER_CELL.fullmatch, names)) else names
    return None


def with_digits(header: Header, line: str) -> Header:
    """The names as `line` spells them. In its shape, `loss_1` and `loss_2` are one."""
    shape, names, end = line.encode().translate(TO_SHAPE).decode(), [], 0
    for name in header:
        if (start := shape.find(name, end)) >= 0:
            end = start + len(name)
        names.append(line[start:end] if start >= 0 else name)
    return tuple(names)


def may_be_row(shape: str) -> bool:
    """False for most lines, which then mean the same under any header."""
    return len(shape) <= _MAX_ROW_CHARS and _TWO_NUMBER_CELLS.search(shape) is not None


def row_layouts(shape: str, header: Header, formats: ProgressFormats) -> tuple[ReadingLayout, ...]:
    return _rows_by_rule(shape, header, formats) or _plain_row(shape, header, formats)


def _column_meaning(name: str, header: Header) -> NameMeaning | None:
    if name.lower() in WORDS.detection_losses and "cls" in header:
        return NameMeaning(Quantity.LOSS, preference=LossPriority.TOTAL if name == "total" else LossPriority.TERM)
    return meaning_of(_SPACY_COLUMNS.get(name, name))


def _loss_name(column: str) -> str:
    return column if meaning_of(column) else f"{column}_loss"


def _rows_by_rule(shape: str, header: Header, formats: ProgressFormats) -> tuple[ReadingLayout, ...]:
    """These are known even without their header, which a pasted excerpt often lacks."""
    rows = list(formats.matches(ProgressMeaning.ROW, shape))
    layouts = []
    for (rule, row), end in zip(rows, [*(row.start() for _, row in rows[1:]), len(shape)], strict=False):
        values = [cell.span() for cell in _WORD_CELL.finditer(shape, *row.span("losses"))]
        cells = [cell.span() for cell in _WORD_CELL.finditer(shape, *row.span())]
        if len(header) == len(cells):
            names = [name for name, cell in zip(header, cells, strict=True) if cell in values]
        else:
            names = [f"loss_{n + 1}" for n in range(len(values))]
        losses = sorted(zip(map(_loss_name, names), values, strict=True), key=lambda loss: loss[0] != "total_loss")
        layout = ReadingLayout(
            (row.start(), end),
            rule.id,
            epoch=row.span("epoch"),
            total_epochs=row.span("epochs"),
            losses=tuple(losses),
        )
        layouts.append(_with_bar(layout, shape, row.end(), formats))
    return tuple(layouts)


def _with_bar(row: ReadingLayout, shape: str, start: int, formats: ProgressFormats) -> ReadingLayout:
    """A row may be the description of a progress bar, which then counts the steps."""

    def moved(span: Span | None) -> Span | None:
        return span and (span[0] + start, span[1] + start)

    bars = [bar for bar in layouts_of(shape[start : row.text[1]], formats) if isinstance(bar, ReadingLayout)]
    return replace(row, step=moved(bars[0].step), total=moved(bars[0].total)) if bars and bars[0].step else row


def _plain_row(shape: str, header: Header, formats: ProgressFormats) -> tuple[ReadingLayout, ...]:
    if not header or len(shape) > _MAX_ROW_CHARS:
        return ()
    end = bar.start() if (bar := _BAR_AFTER_ROW.search(shape)) else len(shape)
    # Validation columns are blank in most rows of some tables.
    filled = tuple(name for name in header if not ((meaning := meaning_of(name)) and meaning.validation))
    for style in _CELL_STYLES:
        cells = [_NUMBER_CELL.fullmatch(shape, *cell.span()) for cell in style.finditer(shape, 0, end)]
        names = header if len(cells) == len(header) else filled
        if len(cells) == len(names) and (layout := _row_layout(len(shape), names, cells)):
            training = WORDS.validation.isdisjoint(_WORD_CELL.findall(shape[:end].lower()))  # a column names the split
            layout = replace(layout, training=training, secondary=why_secondary(shape, formats))
            return (_with_bar(layout, shape, end, formats),)
    return ()


def _row_layout(length: int, header: Header, cells: list[re.Match[str] | None]) -> ReadingLayout | None:
    columns = [
        (meaning, name, cell)
        for name, cell in zip(header, cells, strict=True)
        if cell and (meaning := _column_meaning(name, header)) and not meaning.validation
    ]
    columns.sort(key=lambda column: column[0].preference)
    best = {meaning.quantity: cell for meaning, _, cell in reversed(columns)}
    spans = {quantity: cell.span("count" if cell["count"] else "value") for quantity, cell in best.items()}
    losses = [(name, cell) for meaning, name, cell in columns if meaning.quantity is Quantity.LOSS and cell["value"]]
    step = best.get(Quantity.STEP)
    epoch = best.get(Quantity.EPOCH)
    counter = step or epoch
    if not (losses and counter and "0" in counter[0]) or (step and "." in step[0]):
        return None
    return ReadingLayout(
        (0, length),
        BY_HEADER,
        step=spans.get(Quantity.STEP),
        total=step.span("total") if step and step["total"] else None,
        epoch=spans.get(Quantity.EPOCH),
        total_epochs=epoch.span("total") if epoch and epoch["total"] else None,
        losses=tuple((_loss_name(name), cell.span("value")) for name, cell in losses[:MAX_LOSS_NAMES]),
        learning_rate=spans.get(Quantity.LEARNING_RATE),
        grad_norm=spans.get(Quantity.GRAD_NORM),
    )
