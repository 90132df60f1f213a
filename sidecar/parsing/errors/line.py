"""One line of a log that may tell of an error, as it was before a web page or a quoted string lost its breaks."""

import re
from collections.abc import Callable
from functools import cached_property

from msgspec.structs import replace

from sidecar.model import Evidence
from sidecar.observations.errors import MASK
from sidecar.parsing.lines.ranks import rank_of

LONG_LINE_CHARS = 400
PREFIX_CHARS = 100
"""A line that is merely long keeps its prefix."""

_QUOTED_TRACEBACK = "(most recent call last):\\n"
_GLUED_TRACEBACK = re.compile(r'(?:most recent call (?:last|first)\):|", line \d+,? in \S+).{0,400}?(?:File "|Error: )')
_ONLY_TAGS = re.compile(r"(?:\S{1,30}[\]>]:|\(\w{1,40} pid=[^()]{1,40}\))?\s*")
_LINE_START = re.compile(
    r"""(?<!C\+\+\ )(?<!Original\ )Traceback\ \(most\ recent | (?:C\+\+|Original)\ Traceback | File\ "
      | During\ handling\ of | The\ above\ exception | Exception\ (?:ignored|in\ thread) | Error\ Message\ Summary
      | (?<![\w.'"(<])(?:\w+\.){0,8}(?:[A-Z_]\w{0,40})?(?:Error|Exception)(?:\(\w+\))?:\ | (?<=\s)KeyboardInterrupt\b
      | (?<=\s)(?:\S{0,200}/)?[\w.]{1,60}\.cuh?:\d+:\ | \[Hint: | \[rank\d+\]: | \[\d+,\d+\]<std
      | (?<=\s)\[?20\d\d-\d\d-\d\d[ T]\d\d: | (?<=\s)[IWEF]\d{4}\ \d\d: | \*\*\*\ [A-Z] | frame\ \#\d
      | (?<=\s)@\ +0x | (?<=\s)\d{1,3}\ +(?=\w+::) | (?:Current\ t|T)hread\ 0x | terminate\ called | Fatal\ Python
      | (?<=\s)(?:Segmentation\ fault|Aborted|Bus\ error)\ \(core | (?<=\s)Killed\s*$ | (?:slurmstepd|srun):
      | (?<=\s)(?:WARNING|ERROR|INFO): | (?<=\s)(?:socket|cv2)\.error: | (?<=\s)\(\w{1,40}\ pid=\d
    """,
    re.VERBOSE,
)


class LogLine:
    """Rules match `text`, as the job printed it, so that masking never changes a diagnosis.

    Whatever a finding quotes comes from `evidence` or `masked_part`. The line is masked whole, and only when quoted.
    """

    def __init__(self, source: str, number: int, text: str, mask: Callable[[str], str]) -> None:
        self.source, self.number, self.text = source, number, text
        self._mask = mask

    @cached_property
    def rank(self) -> int | None:
        return rank_of(self.text)

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.source, self.number, self._mask(self.text))

    @property
    def stripped_evidence(self) -> Evidence:
        return replace(self.evidence, text=self.evidence.text.strip())

    def with_text(self, text: str) -> "LogLine":
        return LogLine(self.source, self.number, text, self._mask)

    def masked_part(self, start: int, end: int) -> str:
        """`text[start:end]`, with a mask in place of any part of a secret."""
        masked = self.evidence.text
        if masked == self.text:
            return masked[start:end]
        # What stands between the masks is unchanged, and so can be found again in the text.
        kept, *rest = masked.split(MASK)
        parts, at = [kept[start:end]], len(kept)
        for number, kept in enumerate(rest, 1):
            kept_at = len(self.text) - len(kept) if number == len(rest) else self.text.find(kept, at + 1)
            if start < kept_at and at < end:
                parts.append(MASK)
            parts.append(kept[max(0, start - kept_at) : max(0, end - kept_at)])
            at = kept_at + len(kept)
        return "".join(parts)


def original_lines(line: str) -> list[str]:
    """The line itself, unless it is long or holds a traceback."""
    if _QUOTED_TRACEBACK in line:
        return line.replace('\\"', '"').split("\\n")
    glued = _GLUED_TRACEBACK.search(line)
    if len(line) < LONG_LINE_CHARS and not glued:
        return [line]
    starts = [0]
    for found in _LINE_START.finditer(line, 0 if glued else PREFIX_CHARS):
        if not _ONLY_TAGS.fullmatch(line, starts[-1], found.start()):
            starts.append(found.start())
    return [line[start:end] for start, end in zip(starts, [*starts[1:], len(line)], strict=True)]
