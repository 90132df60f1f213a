"""The exit status of a process that is not our child. Linux tells it from 6.15 on, to whoever held it open."""

import contextlib
import fcntl
import os
import struct

_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_INFO = struct.Struct("Q52xi")
"""Of `struct pidfd_info`, the mask of what it holds and the wait status."""


class ExitWatch:
    """Holds a process open, which does not affect it or its parent."""

    def __init__(self, pid: int) -> None:
        self._pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)

    def returncode(self) -> int | None:
        """None until its parent has collected the process, and on an older kernel."""
        if self._pidfd is None:
            return None
        try:
            mask, status = _INFO.unpack(fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, _INFO.pack(_PIDFD_INFO_EXIT, 0)))
        except OSError:
            return None
        return os.waitstatus_to_exitcode(status) if mask & _PIDFD_INFO_EXIT else None

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
