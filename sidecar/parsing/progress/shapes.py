"""Everything that a line's shape says. A log has few shapes, so the work is done once and remembered."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from sidecar.parsing.lines.ranks import rank_span
from sidecar.parsing.numbers import TO_SHAPE, VALUE, Span, is_non_finite
from sidecar.parsing.progress.idioms import without_prefix
from sidecar.parsing.progress.layouts import Layout, layouts_of
from sidecar.parsing.progress.tables import Header, header_of, row_layouts

MAX_CACHED_SHAPES = 2048
MAX_CACHED_SHAPE_BYTES = 1024

_OVERFLOW = re.compile(
    r"gradient overflow|overflow!|overflow detected|overflow, (?:still|drop|skip)|overflow(?: cond)?:? (?:is )?true"
    r"|found inf or nan, current scale|grad(?:ient)?[ _]norm is (?:nan|inf)\W{1,9}skip"
    r"|found nan, decreased|reducing dynamic loss scale|(?:non-finite|nan|inf) grad(?:ient)?s?\b.{0,60}\bskip"
)
_NEW_SCALE = re.compile(
    rf"(?i:(?:reducing|adjust|decrease|scale|0) to|loss[ _]scale(?: is)?|scaling_sens):? ?({VALUE})"
)
_SCALE = re.compile(rf"(?i:(?:loss|grad|amp)[ _]scal(?:er?|ing))['\"]?[:= ]{{1,3}}['\"]?({VALUE})")
_SKIPPED = re.compile(r"number of skipped iterations: +(0+) \| number of nan iterations: +(0+)")
_HEADING = re.compile(
    r"(?<![\w/.-])(?:eval(?:uat(?:e|ing|ion))?|validat(?:e|ing|ion)|test(?:ing)?)"
    r"(?: (?:begin|start(?:ed)?|results?|metrics|performance|on [\w ]{1,30}|model))?[\s.:*=-]{0,80}$"
)


class Shape(NamedTuple):
    layouts: tuple[Layout, ...] = ()
    rank: Span | None = None
    header: Header | None = None
    announces_evaluation: bool = False
    overflow: bool = False
    scale: Span | None = None
    skipped: tuple[Span, Span] | None = None
    """Megatron's counts of the steps since its last line that were skipped, and that had a NaN loss."""
    non_finite: tuple[bool, bool] = False, False
    """Whether a training loss in it is not finite, and whether a gradient norm is not."""


_NOTHING = Shape()


def shape_of(line: bytes, header: Header) -> Shape:
    """`header` is that of the table that the line may be a row of."""
    analyse = _remembered if len(line) <= MAX_CACHED_SHAPE_BYTES else _analyse
    return analyse(line.translate(TO_SHAPE), header)


def _analyse(data: bytes, header: Header) -> Shape:
    shape = data.decode(errors="replace")
    lower, bare = shape.lower(), without_prefix(shape)

    def has(*words: str) -> bool:
        return any(map(lower.__contains__, words))

    def any_non_finite(spans: Iterable[Span | None]) -> bool:
        return any(span and is_non_finite(shape[slice(*span)]) for span in spans)

    layouts = (row_layouts(bare, header) or layouts_of(shape)) if has("0", "nan", "inf") else ()
    new_header = header_of(bare) if has("gpu_mem") or (not layouts and has("loss", "cls")) else None
    overflow = has("overflow", "nan", "skip") and _OVERFLOW.search(lower) is not None
    heading = not layouts and has("val", "test") and _HEADING.search(lower[-160:]) is not None
    if not (layouts or new_header or overflow or heading):
        return _NOTHING
    skipped = _SKIPPED.search(shape)
    training = [layout for layout in layouts if layout.training]
    scale_pattern = _NEW_SCALE if overflow or skipped else _SCALE if training and has("scal") else None
    scales = [found.span(1) for found in scale_pattern.finditer(shape)] if scale_pattern else []
    non_finite = (
        any_non_finite(value for layout in training for _, value in layout.losses),
        any_non_finite(layout.grad_norm for layout in training),
    )
    return Shape(
        layouts=layouts,
        rank=_rank(shape, layouts),
        header=new_header,
        announces_evaluation=heading,
        overflow=overflow,
        scale=scales[-1] if scales else None,
        skipped=(skipped.span(1), skipped.span(2)) if skipped else None,
        non_finite=non_finite,
    )


def _rank(shape: str, layouts: tuple[Layout, ...]) -> Span | None:
    """`100: loss 0.5` begins like a line that srun labelled, but with no other counter the number may be the step."""
    rank = rank_span(shape)
    if rank and layouts and not shape[: rank[0]].strip():
        return rank if any((layout.step or layout.epoch) not in (None, rank) for layout in layouts) else None
    return rank


_remembered = lru_cache(MAX_CACHED_SHAPES)(_analyse)
