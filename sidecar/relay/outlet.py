"""Writes to one of the user's streams without waiting for its reader, and so that a successor can take over."""

import contextlib
import errno
import fcntl
import os
import select
import stat

from sidecar.relay import linux
from sidecar.relay.channels import PIPE_BYTES, ChannelState
from sidecar.relay.linux import STDIN

# What each kind of stream is sure to take at once, after `poll` has called it writable.
_TERMINAL_BYTES, _PIPE_BYTES, _SOCKET_BYTES = 256, select.PIPE_BUF, 16 * 1024
_MAX_SMALL_SPLICES = 8
_SEARCHED_BYTES = 16 << 20


class Outlet:
    """The stream is shared with other programs, so its flags are left alone.

    To a pipe or terminal, `splice` moves the job's bytes in one step, so a copier that is killed neither loses nor
    repeats any. A file that others write to needs `write`: there the copier notes where it began, and its successor
    looks at how much arrived.
    """

    def __init__(self, fd: int, state: ChannelState) -> None:
        self.fd, self._state = fd, state
        mode = os.fstat(fd).st_mode
        self.is_terminal, self._is_pipe, self._is_file = os.isatty(fd), stat.S_ISFIFO(mode), stat.S_ISREG(mode)
        self.has_reader = self._is_pipe or stat.S_ISSOCK(mode)
        self._appends = bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND)
        self._can_splice = self._is_pipe or (stat.S_ISCHR(mode) and not self.is_terminal)
        self._small_splices = 0
        self._reader: int | None = None
        self._limit = (_PIPE_BYTES if self._is_pipe else _SOCKET_BYTES) if self.has_reader else None
        if self._is_pipe:
            linux.grow_pipe(fd, PIPE_BYTES)  # small splices waste room, and the reader may not read before the end
        elif self.is_terminal:
            self._limit = _TERMINAL_BYTES
            with contextlib.suppress(OSError):  # another user's, after `su`
                if not os.ttyname(fd).endswith("ptmx"):
                    self.fd = os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
                    self._can_splice, self._limit = True, None

    def write(self, data: bytes | memoryview) -> int:
        """Returns how much was taken. Raises BlockingIOError if that is nothing for now."""
        if self._limit and not linux.ready([(self.fd, select.POLLOUT, bool)], 0):
            raise BlockingIOError
        return os.write(self.fd, data[: self._limit])

    def move(self, stage: int, data: bytes | memoryview) -> int:
        """Like `write`, for bytes that lie first in the pipe `stage`. What was taken is removed from there."""
        if self._can_splice and (not self._is_pipe or self._is_worth_a_splice(len(data))):
            try:
                return os.splice(stage, self.fd, len(data), flags=os.SPLICE_F_NONBLOCK)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._can_splice = False  # most devices cannot, nor a terminal under Linux 5.10
        if self._is_file:
            self._state.position = os.fstat(self.fd).st_size if self._appends else os.lseek(self.fd, 0, os.SEEK_CUR)
            self._state.writing_bytes = len(data)
        try:
            return discard(stage, self.write(data))
        finally:
            self._state.writing_bytes = 0

    def place_of_last_move(self, size: int) -> tuple[int, int] | None:
        """A descriptor and an offset from which those bytes can be read back, unless someone else wrote too."""
        with contextlib.suppress(OSError):
            if self._is_file and os.fstat(self.fd).st_size == self._state.position + size:
                self._reader = self._reader or os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY)
                return self._reader, self._state.position
        return None

    def already_written(self, staged: bytes) -> int:
        """How many of the staged bytes a killed copier had written, but not yet removed from the stage."""
        wanted, arrived = staged[: self._state.writing_bytes], b""
        with contextlib.suppress(OSError):
            if wanted:
                with open(f"/proc/self/fd/{self.fd}", "rb") as file:
                    arrived = os.pread(file.fileno(), _SEARCHED_BYTES, self._state.position)
        if wanted in arrived:
            return len(wanted)
        return len(arrived) if wanted.startswith(arrived) else 0

    def check_delayed_writes(self) -> None:
        """A network file system may refuse a write only when the file is closed. Raises OSError then."""
        if self._is_file:
            os.close(os.dup(self.fd))

    def _is_worth_a_splice(self, size: int) -> bool:
        """A pipe has few slots, and each splice takes one. While nobody reads, `write` packs small pieces together."""
        if size > select.PIPE_BUF:
            return True
        self._small_splices = self._small_splices + 1 if linux.unread_bytes(self.fd) else 0
        return self._small_splices <= _MAX_SMALL_SPLICES


def discard(stage: int, size: int) -> int:
    return os.splice(stage, STDIN, size) if size else 0  # our standard input is /dev/null
