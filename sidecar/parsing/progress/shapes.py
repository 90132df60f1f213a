"""Everything that a line's shape says. A log has few shapes, so the work is done once and remembered."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from sidecar.parsing.lines.ranks import rank_span
from sidecar.parsing.numbers import TO_SHAPE, Span, is_non_finite
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.layouts import BY_NAME, ReadingLayout, SetAside, layouts_of
from sidecar.parsing.progress.tables import Header, header_of, row_layouts
from sidecar.rules.progress import ProgressMeaning

MAX_CACHED_SHAPES = 2048
MAX_CACHED_SHAPE_BYTES = 1024

_HEADING_CHARS = 160
_NUMBER_NEAR_A_LOSS = re.compile(r"loss.{0,40}(?:0\.0|\bnan\b|\binf\b)")
_UNNAMED = SetAside(BY_NAME, "no number follows a name that means a loss")


class Shape(NamedTuple):
    """Where the values stand in all the lines that have one shape."""

    layouts: tuple[ReadingLayout, ...] = ()
    set_aside: SetAside | None = None
    rank: Span | None = None
    header: Header | None = None
    announces_evaluation: bool = False
    overflow: str = ""
    """The rule by which it tells of a skipped update."""
    scale: Span | None = None
    scale_is_log2: bool = False
    skipped: tuple[Span, Span] | None = None
    """Megatron's counts of the steps since its last line that were skipped, and that had a NaN loss."""
    non_finite: tuple[bool, bool] = False, False
    """Whether a training loss in it is not finite, and whether a gradient norm is not."""


def shape_of(line: bytes, header: Header, formats: ProgressFormats) -> Shape:
    """`header` is that of the table that the line may be a row of."""
    analyse = _remembered if len(line) <= MAX_CACHED_SHAPE_BYTES else _analyse
    return analyse(line.translate(TO_SHAPE), header, formats)


def _analyse(data: bytes, header: Header, formats: ProgressFormats) -> Shape:
    shape = data.decode(errors="replace")
    lower, bare = shape.lower(), formats.overwritten(ProgressMeaning.PREFIX, shape, " ")

    def has(*words: str) -> bool:
        return any(map(lower.__contains__, words))

    def any_non_finite(spans: Iterable[Span | None]) -> bool:
        return any(span and is_non_finite(shape[slice(*span)]) for span in spans)

    found = (row_layouts(bare, header, formats) or layouts_of(shape, formats)) if has("0", "nan", "inf") else ()
    layouts = tuple(layout for layout in found if isinstance(layout, ReadingLayout))
    new_header = header_of(bare) if has("gpu_mem") or (not layouts and has("loss", "cls")) else None
    overflow = formats.first(ProgressMeaning.OVERFLOW, shape)
    heading = not layouts and formats.first(ProgressMeaning.EVALUATION_HEADING, shape[-_HEADING_CHARS:]) is not None
    if not (layouts or new_header or overflow or heading):
        set_aside = next((reason for reason in found if isinstance(reason, SetAside)), None)
        return Shape(set_aside=set_aside or (_UNNAMED if _NUMBER_NEAR_A_LOSS.search(lower) else None))
    skipped = next((match for _, match in formats.matches(ProgressMeaning.SKIPPED_STEPS, shape)), None)
    training = [layout for layout in layouts if layout.training]
    scales = []
    if overflow or skipped or training:
        meaning = ProgressMeaning.NEW_SCALE if overflow or skipped else ProgressMeaning.SCALE
        scales = [match.span("scale") for _, match in formats.matches(meaning, shape)]
    non_finite = (
        any_non_finite(value for layout in training for _, value in layout.losses),
        any_non_finite(layout.grad_norm for layout in training),
    )
    return Shape(
        layouts=layouts,
        rank=_rank(shape, layouts),
        header=new_header,
        announces_evaluation=heading,
        overflow=overflow.id if overflow else "",
        scale=scales[-1] if scales else None,
        scale_is_log2=formats.first(ProgressMeaning.LOG2_SCALE, shape) is not None,
        skipped=(skipped.span("skipped"), skipped.span("nan")) if skipped else None,
        non_finite=non_finite,
    )


def _rank(shape: str, layouts: tuple[ReadingLayout, ...]) -> Span | None:
    """`100: loss 0.5` begins like a line that srun labelled, but with no other counter the number may be the step."""
    rank = rank_span(shape)
    if rank and layouts and not shape[: rank[0]].strip():
        return rank if any((layout.step or layout.epoch) not in (None, rank) for layout in layouts) else None
    return rank


_remembered = lru_cache(MAX_CACHED_SHAPES)(_analyse)
