"""Descriptors and processes: the system calls that the relay needs, some of which Python does not offer."""

import contextlib
import ctypes
import fcntl
import math
import os
import select
import signal
import socket
import sys
import termios
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

STDIN, STDOUT, STDERR = 0, 1, 2
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_LONGEST_WAIT_SECONDS = 3600.0
# ext4, XFS, Btrfs, ZFS and F2FS. An overlay may lie in memory, where it would count against the job's limit.
_DISK_FILE_SYSTEMS = (0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010)
_libc = ctypes.CDLL(None, use_errno=True)

Wait = tuple[int, int, Callable[[], object]]
"""A descriptor, the poll events to wait for, and what to do then."""


class Waiter:
    def __init__(self, waits: Iterable[Wait]) -> None:
        self.poller, self._actions = select.poll(), {}
        for fd, events, action in waits:
            self.poller.register(fd, events)
            self._actions[fd] = action

    def ready(self, seconds: float) -> list[Callable[[], object]]:
        """Waits until a descriptor is ready, and returns the actions of all that are, in the order given."""
        if not 0 <= seconds <= _LONGEST_WAIT_SECONDS:
            seconds = 0 if seconds < 0 else _LONGEST_WAIT_SECONDS
        return [self._actions[fd] for fd, _ in self.poller.poll(seconds * 1000)]


def ready(waits: Iterable[Wait], seconds: float = math.inf) -> list[Callable[[], object]]:
    return Waiter(waits).ready(seconds)


class Pipe(NamedTuple):
    read_end: int
    write_end: int


def open_pipe(size: int = 0, flags: int = os.O_NONBLOCK) -> Pipe:
    pipe = Pipe(*os.pipe2(flags | os.O_CLOEXEC))
    if size:
        grow_pipe(pipe.read_end, size)
    return pipe


def grow_pipe(fd: int, size: int) -> None:
    with contextlib.suppress(OSError):  # over the user's quota
        if pipe_size(fd) < size:
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)


def pipe_size(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)


def unread_bytes(fd: int) -> int:
    return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)


def peek(fd: int, scratch: Pipe, size: int) -> bytes:
    """The first bytes of a pipe, which stay in it. `scratch` is an empty pipe that is at least as large."""
    if _libc.tee(fd, scratch.write_end, size, os.SPLICE_F_NONBLOCK) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.read(scratch.read_end, size)


def is_on_a_disk(path: str) -> bool:
    status = (ctypes.c_ulong * 32)()  # struct statfs, which begins with the type
    return _libc.statfs(os.fsencode(path), status) == 0 and status[0] in _DISK_FILE_SYSTEMS


def plug_closed_standard_descriptors() -> set[int]:
    """Returns those that were closed. The plugs keep our own files off their numbers, and are not inherited."""
    closed = set()
    while (fd := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        closed.add(fd)
    os.close(fd)
    return closed


def release(fd: int) -> None:
    """Lets go of a standard descriptor's file but keeps its number taken. Our standard input is /dev/null by then."""
    os.dup2(STDIN, fd)


def release_inherited() -> None:
    """Once the job has them, whoever is at their other end must see them close when the job closes them."""
    _release_input()
    for fd in _open_descriptors():
        with contextlib.suppress(OSError):
            if os.get_inheritable(fd):
                os.close(fd)


def _release_input() -> None:
    os.close(STDIN)
    os.open(os.devnull, os.O_RDWR)


def _open_descriptors() -> list[int]:
    return [fd for fd in map(int, os.listdir("/proc/self/fd")) if fd > STDERR]


def fork(title: list[str], keep: Collection[int], run: Callable[[int], object]) -> tuple[int, int]:
    """Calls `run(link)` in a child, and returns the child's pid and our end of the link, a socket.

    The child has every signal blocked, keeps only the user's two streams and `keep`, and exits 1 after an exception.
    `ps` shows it as `title`, so `pkill sidecar` misses it.
    """
    ours, its = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if pid := os.fork():
            return pid, ours.detach()
        try:
            signal.set_wakeup_fd(-1)
            for fd in set(_open_descriptors()) - {its.fileno(), *keep}:
                with contextlib.suppress(OSError):
                    os.close(fd)
            _release_input()
            set_title(title)
            run(its.fileno())
            os._exit(0)
        finally:
            os._exit(1)
    finally:
        ours.close()
        its.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def send(link: int, data: bytes = b"\0") -> None:
    """Gives up if the other end is gone or is not reading. A single zero only wakes it."""
    end = socket.socket(fileno=link)
    with contextlib.suppress(OSError):
        end.send(data, socket.MSG_NOSIGNAL)  # the wrapper would pass a SIGPIPE on to the job
    end.detach()


def receive(link: int) -> bytes:
    """For a link that is ready. Nothing means that the other process is gone."""
    try:
        return os.read(link, select.PIPE_BUF)
    except ConnectionError:
        return b""


def set_title(words: list[str]) -> None:
    """Overwrites this process's name and arguments, as far as the old ones leave room."""
    _libc.prctl(_PR_SET_NAME, os.fsencode(words[0]), 0, 0, 0)
    start, end = map(int, stat_fields("self")[45:47])
    if end > start:
        title = os.fsencode("\0".join(words))[: end - start - 1]
        ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)


def adopt_orphans() -> None:
    """Makes this process the parent of whatever its descendants leave running."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def stat_fields(pid: int | str) -> list[bytes]:
    """/proc/PID/stat from the state on: the parent is at 1, the thread count at 17, the start time at 19."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def children(pid: int) -> set[int]:
    found: set[int] = set()
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                found.update(map(int, file.read().split()))
    return found


def ancestors(pid: int) -> list[int]:
    """From the parent up, as far as they can be seen."""
    found = []
    with contextlib.suppress(OSError, IndexError):
        while pid := int(stat_fields(pid)[1]):
            found.append(pid)
    return found


def start_time(pid: int) -> int | None:
    """In clock ticks since boot, which tells a process from a later one with its pid. None once it has ended."""
    try:
        fields = stat_fields(pid)
        return None if fields[0] == b"Z" and fields[17] == b"1" else int(fields[19])
    except (OSError, IndexError):
        return None
