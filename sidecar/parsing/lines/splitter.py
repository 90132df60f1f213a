"""Raw bytes, cut anywhere, to blocks of whole and cleaned lines."""

import re
from collections.abc import Callable

from sidecar.observations.errors import MASK
from sidecar.parsing.lines.block import Block, count_lines
from sidecar.parsing.lines.collectors import Unwrapper
from sidecar.parsing.lines.encoding import Utf8Transcoder
from sidecar.parsing.lines.own_lines import OwnLineRemover
from sidecar.parsing.lines.pasted import with_breaks_restored

MAX_LINE_BYTES = 16384
CUT_LINE_BYTES = MAX_LINE_BYTES * 7 // 8
"""The pieces of an overlong line are at least this long."""
_CUT_STEP_BYTES = 256

_TO_FIRST_COLUMN = re.compile(rb"\x1b\[[01]?G")
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\r\n]*(?:\x07|\x1b\\)|[()][0-B]|[78=>M])?")
_REWIND = re.compile(rb"\x08{8,}")  # how Keras redraws its bar
_RETURNS = re.compile(rb"\r\r+")
_LINE_WITH_BACKSPACE = re.compile(rb"(?<![^\r\n])[^\r\n\x08]*\x08[^\r\n]*")


class LineSplitter:
    """Holds back the unfinished last line of each chunk, and cleans the whole ones as a terminal would show them.

    The lines do not depend on where the chunks were cut. `mask` only guides where an overlong line is cut.
    """

    def __init__(self, source: str, mask: Callable[[str], str] = str) -> None:
        self._source, self._mask = source, mask
        self._transcoder = Utf8Transcoder()
        self._unwrapper = Unwrapper()
        self._own_lines = OwnLineRemover()
        self._pending = b""
        self._after_return = False
        self._line = 1
        self._position = 0

    def feed(self, data: bytes) -> Block | None:
        return self._split(self._unwrapper.feed(self._transcoder.feed(data)))

    def flush(self) -> Block | None:
        """The last line, though it never ended."""
        last_bytes = self._unwrapper.feed(self._transcoder.feed(b"", final=True)) + self._unwrapper.flush()
        rest, self._pending = self._pending + last_bytes, b""
        return self._split(rest if rest.endswith(b"\n") else rest + b"\r") if rest else None

    def flush_redraw(self) -> Block | None:
        """A progress bar's latest state. It has no end until the next redraw, which may be minutes away."""
        return self._split(b"\r") if self._after_return and self._pending else None

    def skip_line(self) -> None:
        """Forgets the unfinished line, whose end was lost."""
        self._unwrapper.flush()
        self._pending = b""

    def _split(self, data: bytes) -> Block | None:
        data = self._pending + data
        if b"\0" in data:
            data = data.replace(b"\0", b"")
        if b"\x08" in data:
            data = _REWIND.sub(b"\r", data)
        data = _cut_long_lines(data, self._mask)
        end = _last_line_end(data, 0, len(data))
        self._pending = data[end:]
        lines = self._clean(data[:end])
        if not lines:
            return None
        block = Block(self._source, lines, self._line, self._position)
        block.own_lines = self._own_lines.removed
        self._line += count_lines(lines)
        self._position += len(lines)
        return block

    def _clean(self, lines: bytes) -> bytes:
        if b"\x1b" in lines:
            lines = _ESCAPE.sub(b"", _TO_FIRST_COLUMN.sub(b"\r", lines))
        if b"\x08" in lines:
            lines = _LINE_WITH_BACKSPACE.sub(_overtyped, lines)
        if self._after_return:
            # A run of carriage returns and the newline after it end one line, also across blocks.
            lines = lines.lstrip(b"\r")
            if lines.startswith(b"\n"):
                lines, self._after_return = lines[1:], False
                self._line += 1
        if b"\r" in lines:
            lines = _RETURNS.sub(b"\r", lines).replace(b"\r\n", b"\n")
        if lines:
            self._after_return = lines.endswith(b"\r")
        return self._own_lines.remove(with_breaks_restored(lines))


def _last_line_end(data: bytes, start: int, end: int) -> int:
    newline = data.rfind(b"\n", start, end)
    return max(newline, data.rfind(b"\r", max(start, newline), end)) + 1


def _cut_long_lines(data: bytes, mask: Callable[[str], str]) -> bytes:
    """Ends overlong lines early. `data` begins at a line's start."""
    pieces, copied, start = [], 0, 0
    while len(data) - start > MAX_LINE_BYTES:
        limit = start + MAX_LINE_BYTES
        if not (end := _last_line_end(data, start, limit)):
            end = start + _place_to_cut(data[start:limit], mask)
            pieces.append(data[copied:end])
            copied = end
        start = end
    return b"\r".join([*pieces, data[copied:]]) if pieces else data


def _place_to_cut(line: bytes, mask: Callable[[str], str]) -> int:
    """Near the end, between words if possible, and neither in a secret nor between a secret and its name."""

    def masked(start: int, end: int) -> str:
        return mask(line[start:end].decode("ascii", "replace"))

    for limit in range(len(line) - _CUT_STEP_BYTES, CUT_LINE_BYTES, -_CUT_STEP_BYTES):
        cut = line.rfind(b" ", limit - _CUT_STEP_BYTES, limit) + 1 or _start_of_character(line, limit)
        start, end = cut - 2 * _CUT_STEP_BYTES, cut + _CUT_STEP_BYTES
        uncut = masked(start, end)
        if MASK not in uncut or uncut == masked(start, cut) + masked(cut, end):
            break
    return cut


def _start_of_character(data: bytes, at: int) -> int:
    while 0x80 <= data[at] < 0xC0:  # the later bytes of a character in UTF-8
        at -= 1
    return at


def _overtyped(match: re.Match[bytes]) -> bytes:
    """The line as a terminal would show it."""
    shown: list[str] = []
    column = 0
    for index, text in enumerate(match[0].decode().split("\b")):
        if index and column:
            column -= 1
        shown[column : column + len(text)] = text
        column += len(text)
    return "".join(shown).encode()
