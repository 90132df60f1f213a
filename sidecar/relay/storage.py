"""Ways to keep a flood for the monitor without keeping it in memory."""

import contextlib
import os
import zlib
from collections.abc import Callable

from sidecar.relay import linux

PROBE_BYTES = 256
LONGEST_PERIOD_BYTES = 16 * 1024
SPILL_FOLDERS = ("/var/tmp", "/tmp")
"""Not TMPDIR, which is often on a network, where even a look can hang."""
SPILL_FILE_BYTES = 64 << 20
SHARE_OF_FREE_SPACE = 0.1


class Stored:
    """Stands for some output until its turn comes. Its `len` is the memory that it takes."""

    def __init__(self, data: bytes | bytearray, kept: bytes | bytearray) -> None:
        self.full_length, self._kept = len(data), bytes(kept)

    def __len__(self) -> int:
        return len(self._kept)

    def read(self) -> bytes | None:
        """None if the output is no longer there."""
        raise NotImplementedError

    def release(self) -> None:
        """It will not be read again."""


class Repeated(Stored):
    """The same bytes over and over, which is the fastest kind of flood."""

    @classmethod
    def of(cls, data: bytes | bytearray) -> "Repeated | None":
        period = data.find(data[:PROBE_BYTES], 1, LONGEST_PERIOD_BYTES)
        return cls(data, data[:period]) if 0 < period <= len(data) // 2 and data.startswith(data[period:]) else None

    def read(self) -> bytes:
        return (self._kept * (self.full_length // len(self) + 1))[: self.full_length]


class Compressed(Stored):
    def __init__(self, data: bytes | bytearray) -> None:
        super().__init__(data, zlib.compress(data, 1))

    def read(self) -> bytes:
        return zlib.decompress(self._kept)


class InFile(Stored):
    """Its two ends are kept, to notice a file that has been cut short and written again."""

    def __init__(self, data: bytes | bytearray, fd: int, offset: int, on_release: Callable[[], None] | None = None):
        super().__init__(data, _ends_of(data))
        self._fd, self._offset, self._on_release = fd, offset, on_release

    def read(self) -> bytes | None:
        try:
            data = os.pread(self._fd, self.full_length, self._offset)
        except OSError:
            return None
        return data if len(data) == self.full_length and _ends_of(data) == self._kept else None

    def release(self) -> None:
        if self._on_release:
            self._on_release()


class Spill:
    """Files without a name on a local disk. Each is gone once it has been read, or when this process ends."""

    def __init__(self) -> None:
        self._unread: dict[int, int] = {}
        """For each file's descriptor, how many pieces."""
        self._fd: int | None = None
        self._offset = 0

    def store(self, data: bytes | bytearray) -> InFile | None:
        """None if no disk can spare the room."""
        if self._fd is None or self._offset >= SPILL_FILE_BYTES:
            self._fd, self._offset = self._open(), 0
        if (fd := self._fd) is None:
            return None
        self._unread[fd] = self._unread.get(fd, 0) + 1
        stored = InFile(data, fd, self._offset, lambda: self._release(fd))
        with contextlib.suppress(OSError):
            if os.pwrite(fd, data, self._offset) == len(data):
                self._offset += len(data)
                return stored
        stored.release()
        return None

    def _open(self) -> int | None:
        if "KUBERNETES_SERVICE_HOST" in os.environ:  # a Pod that outgrows its ephemeral storage is evicted
            return None
        wanted = (len(self._unread) + 1) * SPILL_FILE_BYTES
        for folder in SPILL_FOLDERS:
            with contextlib.suppress(OSError):
                space = os.statvfs(folder)
                if wanted <= SHARE_OF_FREE_SPACE * space.f_bavail * space.f_frsize and linux.is_on_a_disk(folder):
                    return os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
        return None

    def _release(self, fd: int) -> None:
        self._unread[fd] -= 1
        if not self._unread[fd]:
            del self._unread[fd]
            self._fd = None if fd == self._fd else self._fd
            with contextlib.suppress(OSError):
                os.close(fd)


def _ends_of(data: bytes | bytearray) -> bytes | bytearray:
    return data[: PROBE_BYTES // 2] + data[-PROBE_BYTES // 2 :]
