"""The ways that the job's output takes, and the state that the relay's processes share."""

import contextlib
import ctypes
import errno
import mmap
import os
import select
import stat
import termios
from dataclasses import dataclass

from sidecar.relay import linux
from sidecar.relay.linux import STDERR, STDOUT, Pipe
from sidecar.relay.protocol import Message
from sidecar.relay.sharing import is_shared
from sidecar.relay.terminal import Terminal

PIPE_BYTES = 256 * 1024

_JOB_DESCRIPTORS = {Message.STDOUT: [STDOUT], Message.STDERR: [STDERR], Message.MERGED: [STDOUT, STDERR]}


class ChannelState(ctypes.Structure):
    _fields_ = (
        ("is_closed", ctypes.c_bool),  # every process of ours must let go of the channel
        ("lost_errno", ctypes.c_int),  # why output could not be written
        ("position", ctypes.c_int64),  # in the user's file: how far it was followed, or where a write began
        ("writing_bytes", ctypes.c_int64),  # the length of that write, while it is under way
    )


class RelayState(ctypes.Structure):
    """Lies in memory that the wrapper and each copier share, so that it outlives whichever is killed."""

    _fields_ = (
        ("job_has_ended", ctypes.c_bool),
        ("returncode", ctypes.c_int),
        ("cpu_seconds", ctypes.c_double),  # of the job's first process, and of all that it waited for
        ("has_orphans", ctypes.c_bool),  # the first process left others running
        ("trainer_pid", ctypes.c_int),  # from the monitor, if one of those is the job now
        ("stop_status", ctypes.c_int),  # from the monitor, after --stop-on
        ("wrapper_may_exit", ctypes.c_bool),
        ("wrapper_is_gone", ctypes.c_bool),
        ("monitors_started", ctypes.c_int),
        ("listener_has_finished", ctypes.c_bool),
        ("copier_failures", ctypes.c_int),
    )


@dataclass
class Channel:
    """One of the user's streams, or both if they go to one place: only a single channel keeps their order."""

    kind: Message
    state: ChannelState
    source: int
    """Where we read the job's output: a pipe, a pseudo-terminal, or the user's file itself."""
    job_end: int | None = None
    """What the job writes to. None if it keeps the user's file."""
    stage: Pipe | None = None
    """Holds the bytes on their way to the user, so that none is ever in the copier's memory alone."""
    terminal: Terminal | None = None
    is_held: bool = True

    @property
    def destination(self) -> int:
        return _JOB_DESCRIPTORS[self.kind][0]

    def descriptors(self) -> list[int]:
        return [self.source, *(self.stage or ())] if self.is_held else []

    def close(self) -> None:
        """The job's next write fails, once every process of ours has done this."""
        for fd in self.descriptors():
            os.close(fd)
        self.is_held = False

    def release_destination(self) -> None:
        for fd in _JOB_DESCRIPTORS[self.kind]:
            linux.release(fd)

    def copy_plainly(self) -> bool:
        """The last resort, without a copier: one read and one blocking write. Returns whether there was output."""
        data = b""
        for fd in (self.stage.read_end, self.source) if self.stage and self.is_held else ():
            try:
                if not (data := os.read(fd, PIPE_BYTES)):
                    self.close()
                break
            except BlockingIOError:
                continue
            except OSError:  # a pseudo-terminal's end of file
                self.close()
        left = memoryview(data)
        try:
            while left:
                select.select([], [self.destination], [])
                with contextlib.suppress(BlockingIOError):
                    left = left[os.write(self.destination, left) :]
        except OSError as error:
            self.state.lost_errno = error.errno or errno.EIO
            if isinstance(error, ConnectionError):
                self.close()
        return bool(data)


def new_relay_state() -> RelayState:
    return RelayState.from_buffer(mmap.mmap(-1, ctypes.sizeof(RelayState)))


def open_channels(*, pty: bool) -> list[Channel]:
    closed = linux.plug_closed_standard_descriptors()
    if not closed & {STDOUT, STDERR} and os.path.sameopenfile(STDOUT, STDERR):
        return [_open(Message.MERGED, pty)]
    return [_open(kind, pty) for kind in (Message.STDOUT, Message.STDERR) if _JOB_DESCRIPTORS[kind][0] not in closed]


def job_outputs(channels: list[Channel]) -> dict[int, int]:
    """For each of the job's descriptors that we replace, the one to put there."""
    return {fd: c.job_end for c in channels if c.job_end is not None for fd in _JOB_DESCRIPTORS[c.kind]}


def _open(kind: Message, pty: bool) -> Channel:
    destination = _JOB_DESCRIPTORS[kind][0]
    state = ChannelState.from_buffer(mmap.mmap(-1, ctypes.sizeof(ChannelState)))
    if not pty and stat.S_ISREG(os.fstat(destination).st_mode) and not is_shared(destination):
        with contextlib.suppress(PermissionError):  # ours to write, but not to read
            state.position = os.lseek(destination, 0, os.SEEK_CUR)
            return Channel(kind, state, os.open(f"/proc/self/fd/{destination}", os.O_RDONLY))
    stage, terminal = linux.open_pipe(2 * PIPE_BYTES), None
    if pty or os.isatty(destination):
        with contextlib.suppress(OSError, termios.error):  # the machine has none left: a pipe will do
            terminal = Terminal(destination)
    source, job_end = (terminal.master, terminal.slave) if terminal else linux.open_pipe(PIPE_BYTES, flags=0)
    os.set_blocking(source, False)
    return Channel(kind, state, source, job_end, stage, terminal)
