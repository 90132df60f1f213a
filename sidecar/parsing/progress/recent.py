"""The last few blocks of a log, addressed by position so that it does not matter where they were cut."""

import functools
from collections import deque
from collections.abc import Iterator

import hyperscan

from sidecar.parsing.lines.block import Block


class RecentLines:
    def __init__(self, needles: tuple[bytes, ...]) -> None:
        """Only these can be searched for."""
        self._needles = needles
        self._blocks: deque[Block] = deque()
        self._needles_in: dict[Block, set[bytes]] = {}
        self.end = 0

    def add(self, block: Block) -> None:
        self._blocks.append(block)
        self.end = block.position + len(block.data)

    def forget_before(self, position: int) -> None:
        while self._blocks and self._blocks[0].position + len(self._blocks[0].data) <= position:
            self._needles_in.pop(self._blocks.popleft(), None)

    def rfind(self, needle: bytes, start: int, end: int) -> int | None:
        for block in reversed(self._blocks):
            if block.position < end and self._holds(block, needle):
                found = block.data.rfind(needle, max(0, start - block.position), end - block.position)
                if found >= 0:
                    return block.position + found
            if block.position <= start:
                break
        return None

    def line_at(self, position: int) -> tuple[int, bytes]:
        """Where the line that holds this position starts, and its text."""
        block = next(block for block in reversed(self._blocks) if block.position <= position)
        start, end = block.line_span(position - block.position)
        return block.position + start, block.data[start:end]

    def lines(self, start: int, end: int) -> Iterator[tuple[int, int, bytes]]:
        """The position, number and text of each line that has a byte from `start` up to `end`."""
        for block in self._blocks:
            first, last = max(0, start - block.position), min(len(block.data), end - block.position) - 1
            if first > last:
                continue
            offset = block.line_span(first)[0]
            for line in block.data[offset : block.line_span(last)[1]].split(b"\n"):
                yield block.position + offset, block.line_number(offset), line
                offset += len(line) + 1

    def _holds(self, block: Block, needle: bytes) -> bool:
        """One pass rules out all the needles that a flood lacks, many times faster than a search for each."""
        if block not in self._needles_in:
            found = self._needles_in[block] = set()
            _finder(self._needles).scan(block.data, lambda number, *_: found.add(self._needles[number]))
        return needle in self._needles_in[block]


@functools.cache
def _finder(needles: tuple[bytes, ...]) -> hyperscan.Database:
    database = hyperscan.Database()
    database.compile(list(needles), ids=list(range(len(needles))), flags=hyperscan.HS_FLAG_SINGLEMATCH, literal=True)
    return database
