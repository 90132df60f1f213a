"""What the readers of checkpoint formats are given, and what they return."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, NamedTuple, cast

from sidecar.parsing.checkpoints.floats import FloatType

MAX_INDEX_BYTES = 4 << 20
"""The most that is read in one piece, and so the limit for a header or a zip directory."""
MAX_TENSORS, MAX_DIMENSIONS = 100_000, 64


class Incomplete(Exception):
    """The file is cut short or damaged. The message ends a sentence that begins with the file's name."""


class Unsupported(Exception):
    """The file may be whole, but we cannot read its weights. The message is as for `Incomplete`."""


class Tensor(NamedTuple):
    """A run of floating-point values."""

    keys: tuple[str, ...]
    """The way to the tensor through the saved dictionaries."""
    type: FloatType
    offset: int
    size: int
    """In bytes."""
    unpack: Callable[[], IO[bytes]] | None = None
    """For values that are not stored as they are: opens the stream in which `offset` counts."""

    @property
    def name(self) -> str:
        return ".".join(self.keys) or "without a name"


@dataclass
class Contents:
    tensors: list[Tensor] = field(default_factory=list)
    step: int | None = None
    epoch: int | None = None

    def add(self, tensor: Tensor) -> None:
        if len(self.tensors) >= MAX_TENSORS:
            raise Unsupported(f"holds over {MAX_TENSORS:,} tensors, which is more than can be read")
        self.tensors.append(tensor)


class Window(io.RawIOBase):
    """A range of an open file, which reads like a file of its own."""

    def __init__(self, file: io.FileIO, start: int, size: int) -> None:
        self._file, self.start, self.size = file, start, size
        self._position = 0

    def part(self, offset: int, size: int) -> "Window":
        return Window(self._file, self.absolute(offset, size), size)

    def absolute(self, offset: int, size: int) -> int:
        """Where these bytes of the window are in the file. They must all be there."""
        if offset < 0 or size < 0 or offset + size >= 1 << 62:
            raise Incomplete("is damaged: a tensor has an impossible size")
        if offset + size > self.size:
            raise Incomplete(f"is cut short: it has {self.size:,} bytes of at least {offset + size:,}")
        return self.start + offset

    def at(self, offset: int, size: int) -> bytes:
        start = self.absolute(offset, size)
        if size > MAX_INDEX_BYTES:
            raise Unsupported(f"has an index of over {MAX_INDEX_BYTES >> 20} MiB, which is more than can be read")
        self._file.seek(start)
        return self._file.read(size)

    def fill(self, block: memoryview, offset: int) -> None:
        self._file.seek(self.absolute(offset, len(block)))
        if (self._file.readinto(block) or 0) < len(block):
            raise Incomplete("ends before its last tensor does")

    def buffered(self) -> IO[bytes]:
        return cast(IO[bytes], io.BufferedReader(self.part(0, self.size)))

    def fileno(self) -> int:
        return self._file.fileno()

    def read(self, size: int = -1) -> bytes:
        left = self.size - self._position
        data = self.at(self._position, left if size < 0 else min(size, left)) if left > 0 else b""
        self._position += len(data)
        return data

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
