"""Puts back the line breaks that text loses on a web page, or in a quoted string."""

import re

from sidecar.rules.patterns import compiled

LONG_LINE_CHARS = 400
PREFIX_CHARS = 100
"""A line that is merely long keeps its prefix."""

_QUOTED_TRACEBACK = "(most recent call last):\\n"
_GLUED_TRACEBACK = re.compile(r'(?:most recent call (?:last|first)\):|", line \d+,? in \S+).{0,400}?(?:File "|Error: )')
_ONLY_TAGS = re.compile(r"(?:\S{1,30}[\]>]:|\(\w{1,40} pid=[^()]{1,40}\))?\s*")
# The alternatives are grouped by a test of one character, so that most places in a line are passed over at once.
_LINE_START = re.compile(
    r"""(?=[CDEFOTfst*\[])(?:
          (?<!C\+\+\ )(?<!Original\ )Traceback\ \(most\ recent | (?:C\+\+|Original)\ Traceback | File\ "
        | During\ handling\ of | The\ above\ exception | Exception\ (?:ignored|in\ thread) | Error\ Message\ Summary
        | \[Hint: | \[rank\d+\]: | \[\d+,\d+\]<std | \*\*\*\ [A-Z] | frame\ \#\d | (?:Current\ t|T)hread\ 0x
        | terminate\ called | Fatal\ Python | (?:slurmstepd|srun):
      ) | (?<![\w.'"(<])(?=[\w.]*+[(:])(?:\w+\.){0,8}(?:[A-Z_]\w{0,40})?(?:Error|Exception)(?:\(\w+\))?:[ ]
        | (?<=\s)(?:
          KeyboardInterrupt\b | (?=\S{0,300}\.cu)(?:\S{0,200}/)?[\w.]{1,60}\.cuh?:\d+:[ ]
        | \[?20\d\d-\d\d-\d\d[ T]\d\d: | [IWEF]\d{4}\ \d\d: | @\ +0x | \d{1,3}\ +(?=\w+::)
        | (?:Segmentation\ fault|Aborted|Bus\ error)\ \(core | Killed\s*$ | (?<!:\ )(?:\w{1,20}:\ +)?\d{1,3}%\|
        | (?:WARNING|ERROR|INFO): | (?:socket|cv2)\.error: | \(\w{1,40}\ pid=\d
      )""",
    re.VERBOSE,
)

_PASTED_TRACEBACK = compiled(r"most recent call last\): ")  # RE2 is several times faster than `in`
_LINE_WITH_PASTED_TRACEBACK = re.compile(rb"(?<![^\r\n])[^\r\n]*?most recent call last\): [^\r\n]*")


def with_breaks_restored(lines: bytes) -> bytes:
    """Splits each line that holds a whole traceback, so that all parsers see its parts in order.

    The parts are ended by carriage returns, and so share the line's number.
    """
    if not _PASTED_TRACEBACK.search(lines):
        return lines
    return _LINE_WITH_PASTED_TRACEBACK.sub(lambda line: "\r".join(original_lines(line[0].decode())).encode(), lines)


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
