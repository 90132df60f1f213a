"""What is seen of the job's processes."""

import re
from enum import StrEnum

from msgspec import Struct

from sidecar.observations import Observation

_LIBRARY = re.compile(
    r"(?i)(?:site|dist)-packages|[/\\]lib(?:64)?[/\\]python\d|[/\\](?:envs|python|anaconda|miniconda)[^:]*[/\\]lib[/\\]"
    r"|^<(?!string|ipython|stdin)|/bin/[\w-]+$|\.pyx$"
    r"|/torchinductor_[^/]+/|/__autograph_generated_file"  # code that a compiler wrote
)


def is_library_file(path: str) -> bool:
    """Whether a frame in this file is of an installed library, and not of the user's own code."""
    return bool(_LIBRARY.search(path))


class ProcessState(StrEnum):
    RUNNING = "running"
    SLEEPING = "sleeping"
    DISK = "disk"
    STOPPED = "stopped"
    TRACED = "traced"
    ZOMBIE = "zombie"


class ProcessSample(Struct, frozen=True, kw_only=True):
    """One process. Its counters include the children that it has reaped."""

    pid: int
    parent: int
    command: str
    """The process's name, then the start of its command line."""
    state: ProcessState = ProcessState.SLEEPING
    rank: int | None = None
    world_size: int | None = None
    cpu_seconds: float = 0.0
    io_bytes: int = 0
    """Read and written, sockets apart. It stays 0 for another user's process."""
    resident_bytes: int = 0

    @property
    def name(self) -> str:
        return self.command.partition(" ")[0]


class ProcessSweep(Observation, frozen=True, kw_only=True):
    """The cheap, regular look at the job's process tree. Counters never go back."""

    cpu_seconds: float
    memory_bytes: int | None
    processes: tuple[ProcessSample, ...] = ()
    """Parents before their children."""


class ProgramExit(Observation, frozen=True, kw_only=True):
    """A program that one of the job's shells had started has ended."""

    returncode: int
    """Negative for a signal."""
    cpu_seconds: float
    """With its descendants', at the last sweep before its end."""


class Wait(StrEnum):
    """What the kernel says that a thread is waiting for."""

    NOTHING = "nothing"
    LOCK = "lock"
    SLEEP = "sleep"
    POLL = "poll"
    READ = "read"
    WRITE = "write"
    SOCKET = "socket"
    """A read, a write or a poll that something outside the job can answer."""
    FILE_LOCK = "file_lock"
    DISK = "disk"
    CHILD = "child"
    STDIN = "stdin"
    STDOUT = "stdout"
    FREEZER = "freezer"
    UNKNOWN = "unknown"


class ThreadSample(Struct, frozen=True, kw_only=True):
    id: int
    name: str
    cpu_seconds: float = 0.0
    io_bytes: int = 0
    wait: Wait = Wait.UNKNOWN
    has_timeout: bool | None = None
    """For a lock or a poll. None if that cannot be seen, as wherever ptrace is refused."""
    wakeups: int | None = None


class ProcessDetail(Struct, frozen=True, kw_only=True):
    """What /proc says about a process beyond its sample."""

    sample: ProcessSample
    threads: tuple[ThreadSample, ...] = ()
    socket_bytes: dict[int, int] = {}
    """Sent and received so far, by TCP connection."""
    python: bool = False
    torch: bool = False
    accelerator: bool = False
    """The process has a GPU or a TPU open."""

    @property
    def main_thread(self) -> ThreadSample:
        pid = self.sample.pid
        return next((thread for thread in self.threads if thread.id == pid), None) or ThreadSample(id=pid, name="")

    @property
    def wait(self) -> Wait:
        return self.main_thread.wait


class Frame(Struct, frozen=True):
    function: str
    file: str
    line: int | None
    code: str = ""
    """The text of that line, where the file could be read."""

    @property
    def in_library(self) -> bool:
        return is_library_file(self.file)

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})" if self.line else f"{self.function} ({self.file})"


class ThreadStack(Struct, frozen=True, kw_only=True):
    pid: int
    rank: int | None
    thread: str
    frames: tuple[Frame, ...]
    """Innermost first."""
    thread_id: int | None = None
    main: bool = False


class Inspection(Observation, frozen=True, kw_only=True):
    """The costly look at threads and stacks, taken only on suspicion."""

    stacks: tuple[ThreadStack, ...]
    processes: tuple[ProcessDetail, ...] = ()
    """Parents before their children."""
