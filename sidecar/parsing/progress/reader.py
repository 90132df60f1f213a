"""Finds the training values in one log. No line is skipped, however large the log."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from sidecar.observations import Observation
from sidecar.parsing.lines.block import Block
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.interpreter import Interpreter

if TYPE_CHECKING:
    from sidecar.parsing.progress.bulk import BulkReader

BULK_BLOCK_BYTES = 32 * 1024
BULK_AFTER_BYTES = 256 * 1024
"""For less than this, loading NumPy would cost more than it saves."""


class ProgressReader:
    """Reads a small block line by line, and a large one in bulk. The run's report is the same either way."""

    def __init__(self, source: str, formats: ProgressFormats, *, explain: bool = False) -> None:
        self._interpreter = Interpreter(source, formats, explain=explain)
        self._formats, self._explain = formats, explain
        self._bulk: BulkReader | None = None

    def read(self, block: Block, stops: Sequence[int] = ()) -> list[tuple[int, Observation]]:
        """Observations with their lines' offsets, in order. `stops` are the offsets of the block's errors."""
        size = len(block.data)
        if self._explain or size < BULK_BLOCK_BYTES or block.position + size < BULK_AFTER_BYTES:
            self._bulk = None  # it remembers the lines just before a block, and will not have seen these
            return list(self._read_each_line(block))
        if self._bulk is None:
            from sidecar.parsing.progress.bulk import BulkReader

            self._bulk = BulkReader(self._interpreter, self._formats)
        return list(self._bulk.read(block, stops))

    def _read_each_line(self, block: Block) -> Iterator[tuple[int, Observation]]:
        offset = 0
        for line in block.data.split(b"\n")[:-1]:
            for observation in self._interpreter.read(line, block.line_number(offset)):
                yield offset, observation
            offset += len(line) + 1
