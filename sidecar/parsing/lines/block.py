"""The unit that log parsers work on."""

from sidecar.model import Evidence


def count_lines(data: bytes) -> int:
    """Every byte of a log passes here twice, and `replace` finds newlines more than twice as fast as `count`."""
    return len(data) - len(data.replace(b"\n", b""))


class Block:
    """Whole, cleaned lines of one log: valid UTF-8, no escape codes, each ending in a newline.

    Each redraw of a progress bar is a line here, but shares its line number with the other redraws.
    """

    __slots__ = ("_counted_lines", "_counted_to", "data", "first_line", "numbering", "own_lines", "position", "source")

    def __init__(self, source: str, data: bytes, first_line: int = 1, position: int = 0) -> None:
        """`data` has a carriage return wherever a line ends and the line number does not change."""
        self.source = source
        self.data = data.replace(b"\r", b"\n")
        self.first_line = first_line
        self.position = position
        """Cleaned bytes before this block. `position + offset` does not depend on where chunks were cut."""
        self.own_lines: list[tuple[int, str]] = []
        """What we wrote into the log ourselves, with the offset in `data` from which it was taken out."""
        self.numbering = data
        """The same bytes, with a newline only where the line number grows."""
        self._counted_to = 0
        self._counted_lines = 0

    def line_number(self, offset: int) -> int:
        """Cheap when it is asked for nearby or growing offsets."""
        if offset >= self._counted_to:
            self._counted_lines += count_lines(self.numbering[self._counted_to : offset])
        else:
            self._counted_lines -= count_lines(self.numbering[offset : self._counted_to])
        self._counted_to = offset
        return self.first_line + self._counted_lines

    def line_span(self, offset: int) -> tuple[int, int]:
        """Where the line that holds `offset` starts, and where its newline is."""
        return self.data.rfind(b"\n", 0, offset) + 1, self.data.index(b"\n", offset)

    def last_lines(self, count: int) -> list[Evidence]:
        """Those of the last `count` lines that are not blank."""
        found, end = [], len(self.data)
        for _ in range(count):
            if end:
                start = self.line_span(end - 1)[0]
                if text := self.data[start:end].decode().strip():
                    found.append(Evidence(self.source, self.line_number(start), text))
                end = start
        return found[::-1]
