"""Text as people save it, to UTF-8."""

import codecs
import re

_MARKS = {codecs.BOM_UTF8: None, codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_FROM_FIRST_HIGH_BYTE = re.compile(rb"[\x80-\xff][^\r\n]*")


class Utf8Transcoder:
    """Takes a stream in any pieces, drops its byte order mark, and converts it if the mark says UTF-16."""

    def __init__(self) -> None:
        self._start: bytes | None = b""
        self._decoder: codecs.IncrementalDecoder | None = None

    def feed(self, data: bytes) -> bytes:
        if self._start is not None:
            data = self._start + data
            if any(mark.startswith(data) and mark != data for mark in _MARKS):
                self._start = data
                return b""
            self._start = None
            for mark, encoding in _MARKS.items():
                if data.startswith(mark):
                    data = data[len(mark) :]
                    self._decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
                    break
        return self._decoder.decode(data).encode() if self._decoder else data


def repair_lines(lines: bytes) -> bytes:
    """Valid UTF-8. GBK has no mark and is often mixed with UTF-8 in one log, so each line is judged alone."""
    if lines.isascii():
        return lines
    try:
        lines.decode()
    except UnicodeDecodeError:
        return _FROM_FIRST_HIGH_BYTE.sub(_repaired, lines)
    return lines


def _repaired(match: re.Match[bytes]) -> bytes:
    text = match[0].decode(errors="replace")
    if "\ufffd" in text:
        chinese = match[0].decode("gbk", "replace")
        # GBK would swallow the letter after a stray byte, and that letter may begin "loss".
        if "\ufffd" not in chinese and chinese.encode("ascii", "ignore") == text.encode("ascii", "ignore"):
            text = chinese
    return text.encode()
