"""Everything that a line's shape says. A log has few shapes, so the work is done once and remembered."""

import re
from bisect import bisect_right
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

from sidecar.parsing.lines.ranks import rank_span
from sidecar.parsing.names import MAX_LOSS_NAMES, RAY_TAG, TRIAL_TAG
from sidecar.parsing.numbers import TO_SHAPE, Span, is_non_finite
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.layouts import BY_NAME, NAME_HINTS, POSITION_HINTS, ReadingLayout, SetAside, layouts_of
from sidecar.parsing.progress.tables import ROW_HINT, Header, header_of, may_be_row, row_layouts
from sidecar.rules.patterns import compiled
from sidecar.rules.progress import ProgressMeaning

MAX_CACHED_SHAPES, MAX_CACHED_LONG_SHAPES = 4096, 64
LONG_SHAPE_BYTES = 1024

_MAX_BULK_NUMBER_CHARS = 40
_HEADING_CHARS = 160
_LATER_DECIMALS = re.compile(r"""\.0(?<=0\.0)(0+)(?=[\s,"')}\]e]|$)""")
_NUMBER_NEAR_A_LOSS = re.compile(r"loss.{0,40}(?:0\.0|\bnan\b|\binf\b)")
_UNNAMED = SetAside(BY_NAME, "no number follows a name that means a loss")
VALUE_FIELDS = "step", "total_steps", "epoch", "loss", "grad_norm", "learning_rate"


class NumberPlace(NamedTuple):
    offset: int
    """In bytes, from the start of the line."""
    spelling: str
    """The number's own shape, such as `0.000e-00`."""


class NumberPlaces(NamedTuple):
    """Where the numbers stand that are read in bulk."""

    step: NumberPlace | None = None
    total_steps: NumberPlace | None = None
    epoch: NumberPlace | None = None
    loss: NumberPlace | None = None
    grad_norm: NumberPlace | None = None
    learning_rate: NumberPlace | None = None
    rank: NumberPlace | None = None
    name_digits: NumberPlace | None = None
    trial: NumberPlace | None = None
    scale: NumberPlace | None = None
    skipped: NumberPlace | None = None
    nan_steps: NumberPlace | None = None


class LineKind(NamedTuple):
    """What the lines have in common that one `print` call makes, whatever the widths of their numbers."""

    loss: str
    """The shape of the main loss's name, or nothing."""
    fields: tuple[str, ...]
    is_bar: bool
    has_losses: bool
    """It has a loss, or a value that may be one."""
    treatment: Hashable
    """All else by which the interpreter tells lines apart."""


class Shape(NamedTuple):
    """Where the values stand in all the lines that have one shape."""

    layouts: tuple[ReadingLayout, ...] = ()
    set_aside: SetAside | None = None
    rank: Span | None = None
    header: Header | None = None
    may_be_row: bool = False
    """Under a header, it may mean something else."""
    announces_evaluation: bool = False
    overflow: str = ""
    """The rule by which it tells of a skipped update."""
    scale: Span | None = None
    scale_is_log2: bool = False
    skipped: tuple[Span, Span] | None = None
    """Megatron's counts of the steps since its last line that were skipped, and that had a NaN loss."""

    kind: LineKind | None = None
    """Set if the line holds one reading that can be taken in bulk."""
    places: NumberPlaces = NumberPlaces()
    non_finite_losses: int = 0
    """A bit for each loss, and each value that may be one."""
    is_landmark: bool = False
    """It says something that cannot be taken in bulk."""


def shape_of(line: bytes, header: Header, formats: ProgressFormats) -> Shape:
    """`header` is that of the table that the line may be a row of."""
    return analyse_shape(line.translate(TO_SHAPE), header, formats)


def analyse_shape(data: bytes, header: Header, formats: ProgressFormats) -> Shape:
    analyse = _remembered if len(data) <= LONG_SHAPE_BYTES else _remembered_long
    shape = analyse(data, (), formats)
    return analyse(data, header, formats) if header and shape.may_be_row else shape


@cache
def shape_filter(formats: ProgressFormats) -> Callable[[bytes], object]:
    """A quick test that fails for most shapes that say nothing. In prose, or with a hash, each line is a new shape."""
    words = formats.hints(ProgressMeaning.OVERFLOW, ProgressMeaning.EVALUATION_HEADING, ProgressMeaning.HEADER)
    name_and_number = f"(?:{NAME_HINTS}).*(?:0|nan|inf)|0\\S{{0,3}} ?(?:{NAME_HINTS})"
    header = "loss|cost|cls"
    hints = [name_and_number, POSITION_HINTS, ROW_HINT, header, *map(re.escape, words)]
    search: Callable[[bytes], object] = compiled(f"(?i){'|'.join(hints)}").search
    return search


def _analyse(data: bytes, header: Header, formats: ProgressFormats) -> Shape:
    """A line means the same with any number of decimals, and Python's `repr` gives nearly each line other numbers."""
    text = data.decode(errors="replace")
    parts = _LATER_DECIMALS.split(text)
    understand = _understood if len(data) <= LONG_SHAPE_BYTES else _understood_long
    shape = understand(".0".join(parts[::2]), header, formats)
    if not shape.is_landmark:
        return shape
    if len(parts) > 1:
        shape = _with_decimals(shape, parts)
    if shape.overflow and shape.scale and not (shape.layouts or shape.scale_is_log2):
        return shape._replace(places=NumberPlaces(scale=_place(text, shape.scale)))
    is_plain = not (shape.header or shape.overflow or shape.announces_evaluation or shape.scale_is_log2)
    return _for_bulk(shape, text) if is_plain and len(shape.layouts) == 1 else shape


def _with_decimals(shape: Shape, parts: list[str]) -> Shape:
    """Moves the spans to where they are in the whole line. Every other one of `parts` had been left out."""
    cuts = list(accumulate(len(kept) + len(".0") for kept in parts[:-1:2]))
    left_out = [0, *accumulate(map(len, parts[1::2]))]

    def move(span: Span) -> Span:
        start, end = span
        return start + left_out[bisect_right(cuts, start)], end + left_out[bisect_right(cuts, end)]

    return shape._replace(
        layouts=tuple(layout.moved(move) for layout in shape.layouts),
        rank=shape.rank and move(shape.rank),
        scale=shape.scale and move(shape.scale),
        skipped=shape.skipped and (move(shape.skipped[0]), move(shape.skipped[1])),
    )


def _understand(text: str, header: Header, formats: ProgressFormats) -> Shape:
    lower, bare = text.lower(), formats.overwritten(ProgressMeaning.PREFIX, text, " ")
    has_number = "0" in lower or "nan" in lower or "inf" in lower
    found = (row_layouts(bare, header, formats) or layouts_of(text, formats)) if has_number else ()
    layouts = tuple(layout for layout in found if isinstance(layout, ReadingLayout))
    names_a_loss = not layouts and ("loss" in lower or "cls" in lower or "cost" in lower)
    may_be_header = names_a_loss or formats.candidates(ProgressMeaning.HEADER, bare)
    new_header = header_of(bare, formats) if may_be_header else None
    overflow = formats.first(ProgressMeaning.OVERFLOW, text)
    may_be_heading = not any(layout.training or layout.losses for layout in layouts)
    heading = may_be_heading and formats.first(ProgressMeaning.EVALUATION_HEADING, text[-_HEADING_CHARS:]) is not None
    is_row = has_number and may_be_row(bare)
    if not (layouts or new_header or overflow or heading):
        set_aside = next((reason for reason in found if isinstance(reason, SetAside)), None)
        return Shape(
            set_aside=set_aside or (_UNNAMED if _NUMBER_NEAR_A_LOSS.search(lower) else None), may_be_row=is_row
        )
    skipped = next((match for _, match in formats.matches(ProgressMeaning.SKIPPED_STEPS, text)), None)
    scales = []
    if overflow or skipped or any(layout.training for layout in layouts):
        meaning = ProgressMeaning.NEW_SCALE if overflow or skipped else ProgressMeaning.SCALE
        scales = [match.span("scale") for _, match in formats.matches(meaning, text)]
    return Shape(
        layouts=layouts,
        rank=_rank(text, layouts),
        header=new_header,
        may_be_row=is_row,
        announces_evaluation=heading,
        overflow=overflow.id if overflow else "",
        scale=scales[-1] if scales else None,
        scale_is_log2=bool(scales) and formats.first(ProgressMeaning.LOG2_SCALE, text) is not None,
        skipped=(skipped.span("skipped"), skipped.span("nan")) if skipped else None,
        is_landmark=True,
    )


def _place(text: str, span: Span | None) -> NumberPlace | None:
    if span is None or span[1] - span[0] > _MAX_BULK_NUMBER_CHARS:
        return None
    return NumberPlace(len(text[: span[0]].encode()), text[span[0] : span[1]])


def _for_bulk(shape: Shape, text: str) -> Shape:
    (layout,) = shape.layouts
    losses = layout.losses + layout.validation_losses
    names = [name if isinstance(name, str) else text[name[0] : name[1]] for name, _ in losses]
    name, loss = layout.losses[0] if layout.losses else ("", None)

    values = layout.step, layout.total, layout.epoch, loss, layout.grad_norm, layout.learning_rate
    name_digits = None
    if not isinstance(name, str) and "0" in names[0]:
        name_digits = name[0] + names[0].index("0"), name[0] + names[0].rindex("0") + 1
    skipped, nan_steps = shape.skipped or (None, None)
    trial = None
    if tag := TRIAL_TAG.search(text):
        trial = tag.span(2)
    elif tag := RAY_TAG.search(text):
        trial = tag.start(1) + len("pid="), tag.end(1)
    spans = [*values, shape.rank, name_digits, trial, shape.scale, skipped, nan_steps]
    places = NumberPlaces(*[span and _place(text, span) for span in spans])
    if places.count(None) > spans.count(None):
        return shape
    if digits := places.name_digits:
        spelling = re.sub(b"[^0]", b",", digits.spelling.encode()).decode()
        places = places._replace(name_digits=digits._replace(spelling=spelling))
    watched = [span for _, span in (*losses, *layout.unnamed)]
    fields = tuple(field for field, span in zip(VALUE_FIELDS, values, strict=True) if span)
    return shape._replace(
        kind=LineKind(
            names[0] if names else "", fields, layout.bar is not None, bool(watched), (*names, layout.treatment)
        ),
        places=places,
        non_finite_losses=sum(
            1 << n % MAX_LOSS_NAMES for n, span in enumerate(watched) if is_non_finite(text[slice(*span)])
        ),
        is_landmark=False,
    )


def _rank(text: str, layouts: tuple[ReadingLayout, ...]) -> Span | None:
    """`100: loss 0.5` begins like a line that srun labelled, but with no other counter the number may be the step."""
    rank = rank_span(text)
    if rank and any(layout.losses or layout.step for layout in layouts) and not text[: rank[0]].strip():
        return rank if any((layout.step or layout.epoch) not in (None, rank) for layout in layouts) else None
    return rank


_remembered, _remembered_long = lru_cache(MAX_CACHED_SHAPES)(_analyse), lru_cache(MAX_CACHED_LONG_SHAPES)(_analyse)
_understood = lru_cache(MAX_CACHED_SHAPES)(_understand)
_understood_long = lru_cache(MAX_CACHED_LONG_SHAPES)(_understand)
