"""The rank that a launcher or logger put in front of a line."""

import re

_HEAD_CHARS = 160

# The most exact first: torchrun's `[default0]` counts within one node, PyTorch's own `[rank8]` across all.
_TAGS = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?i)\[(?:global[ _])?rank[ :=_]{0,2}(\d{1,6})(?:/\d{1,6})?\]",
        r"\[PG [^\]]{0,80} Rank (\d{1,6})\]",
        r"\[\d{1,6},(\d{1,6})\]<std(?:out|err)>",
        r"\[(\d{1,6})\]<std(?:out|err)>",
        # srun's label. Darknet starts a line with its iteration in the same way, but goes on with "loss, loss avg".
        r"^ {0,5}(\d{1,5}): (?!\S{1,24}, \S{1,24} avg)",
        r"\[(?:default|trainer|worker)(\d{1,6})\]:",
        r"(?i)^rank[ :=_]{0,2}(\d{1,6})\b",
    )
)


def rank_span(line: str) -> tuple[int, int] | None:
    """Where the digits of the rank are."""
    head = line[:_HEAD_CHARS]
    for tag in _TAGS:
        if found := tag.search(head):
            return found.span(1)
    return None


def rank_of(line: str) -> int | None:
    """The rank in a prefix of torchrun, PyTorch, srun, mpirun or Horovod, if the line has one."""
    span = rank_span(line)
    return int(line[span[0] : span[1]]) if span else None
