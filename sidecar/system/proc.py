"""The one reader of /proc. Whatever cannot be read comes back empty or as None.

psutil gives most of this too, but costs several times as much, which adds up over every process of a machine.
"""

import contextlib
import itertools
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from sidecar.observations.processes import ProcessState, ThreadSample

ROOT = Path("/proc")
READ_BYTES = 1 << 16
MAX_FILE_BYTES = 16 << 20
MAX_DESCRIPTORS = 4096
MAX_THREADS = 512
KERNEL_NAME_BYTES = 15

_STATES = (
    ("R", psutil.STATUS_RUNNING, ProcessState.RUNNING),
    ("D", psutil.STATUS_DISK_SLEEP, ProcessState.DISK),
    ("T", psutil.STATUS_STOPPED, ProcessState.STOPPED),
    ("t", psutil.STATUS_TRACING_STOP, ProcessState.TRACED),
    ("Z", psutil.STATUS_ZOMBIE, ProcessState.ZOMBIE),
)
_STATE_BY_LETTER = {letter: state for letter, _, state in _STATES}
_STATE_BY_STATUS = {status: state for _, status, state in _STATES}


def path_of(pid: int | str, name: str) -> str:
    return f"{ROOT}/{pid}/{name}"


def read_file(path: str | Path) -> str:
    """A file of the kernel's, here or under /sys. This runs all the time, and `open()` costs several times as much."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    data = b""
    with contextlib.suppress(OSError):
        while len(data) < MAX_FILE_BYTES and (more := os.read(descriptor, READ_BYTES)):
            data += more
    os.close(descriptor)
    return os.fsdecode(data)


def read(pid: int, name: str) -> str:
    return read_file(path_of(pid, name))


def link(pid: int | str, name: str) -> str:
    try:
        return os.readlink(path_of(pid, name))
    except OSError:
        return ""


def number_after(text: str, label: str) -> int | None:
    """The number on the line that starts with `label`, as in `meminfo`, `io` and `status`."""
    words = f"\n{text}".replace("\t", " ").partition(f"\n{label} ")[2].split(maxsplit=1)
    return int(words[0]) if words and words[0].isdecimal() else None


def list_processes() -> dict[int, int]:
    """Every pid, with a number that changes when the pid is reused: on Linux, the inode of its /proc folder."""
    if sys.platform != "linux":
        return dict.fromkeys(psutil.pids(), 0)
    with os.scandir(ROOT) as entries:
        return {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}


def task_counters() -> tuple[int, int] | None:
    """How many threads there are, and the pid given out last. While both stay the same, none has started or ended."""
    words = read_file(f"{ROOT}/loadavg").replace("/", " ").split()
    return (int(words[-2]), int(words[-1])) if words and int(words[-1]) else None


class Stat(NamedTuple):
    """The fields that we use of a process's or a thread's `stat`."""

    name: str
    state: ProcessState
    parent: int
    cpu_seconds: float
    children_cpu_seconds: float
    seconds_after_boot: float
    wait_status: int

    @property
    def started_at(self) -> float:
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + self.seconds_after_boot


def stat_of(pid: int, thread: int | None = None) -> Stat | None:
    name, _, rest = read(pid, f"task/{thread}/stat" if thread else "stat").partition("(")[2].rpartition(")")
    if not (fields := rest.split()):
        return None
    ticks_per_second = os.sysconf("SC_CLK_TCK")
    return Stat(
        name=name,
        state=_STATE_BY_LETTER.get(fields[0], ProcessState.SLEEPING),
        parent=int(fields[1]),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / ticks_per_second,
        children_cpu_seconds=(int(fields[13]) + int(fields[14])) / ticks_per_second,
        seconds_after_boot=int(fields[19]) / ticks_per_second,
        wait_status=int(fields[-1]),
    )


def parent_of(pid: int) -> int:
    """Raises psutil.Error if the process is gone."""
    found = stat_of(pid)
    return found.parent if found else psutil.Process(pid).ppid()


def ancestors_of(pid: int) -> list[int]:
    found: list[int] = []
    while (process := stat_of(pid)) and process.parent and process.parent not in found:
        pid = process.parent
        found.append(pid)
    return found


def command_of(pid: int) -> list[str]:
    return [word for word in read(pid, "cmdline").split("\0") if word]


def folder_of(pid: int) -> str | None:
    return link(pid, "cwd") or None


def bytes_written_by(pid: int) -> int | None:
    """Includes what the process's ended children wrote."""
    return number_after(read(pid, "io"), "wchar:")


def wakeups(pid: int, thread: int) -> int | None:
    """How often the thread has gone to sleep. Any user may read this count."""
    return number_after(read(pid, f"task/{thread}/status"), "voluntary_ctxt_switches:")


def read_memory(pid: int, address: int, size: int) -> bytes:
    """This needs the right to ptrace, and neither stops nor changes the process."""
    with contextlib.suppress(OSError, OverflowError), open(path_of(pid, "mem"), "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
    return b""


def returncode_of(zombie: int) -> int | None:
    """How a process ended, while its parent has not collected the status."""
    # To those who may not inspect the process the kernel shows a status of 0. It refuses them this link too.
    process = stat_of(zombie) if link(zombie, "ns/pid") else None
    return os.waitstatus_to_exitcode(process.wait_status) if process else None


def threads_of(pid: int) -> Iterator[tuple[ThreadSample, ProcessState]]:
    for thread in _numbers_in(pid, "task", MAX_THREADS):
        if found := stat_of(pid, thread):
            sample = ThreadSample(
                id=thread,
                name=os.fsencode(found.name).decode(errors="replace"),
                cpu_seconds=found.cpu_seconds,
                io_bytes=_io_bytes(read(pid, f"task/{thread}/io"), "rchar:", "wchar:"),
                wakeups=wakeups(pid, thread),
            )
            yield sample, found.state


def open_files(pid: int) -> dict[int, str]:
    """What each descriptor points to, such as a path or `pipe:[7]`."""
    return {number: link(pid, f"fd/{number}") for number in _numbers_in(pid, "fd", MAX_DESCRIPTORS)}


def written_files(pid: int, max_descriptors: int = MAX_DESCRIPTORS) -> Iterator[tuple[str, os.stat_result]]:
    """The path and status of each regular file that the process has open for writing."""
    for number in _numbers_in(pid, "fd", max_descriptors):
        path = path_of(pid, f"fd/{number}")
        with contextlib.suppress(OSError):
            # The link's own mode shows how the file was opened, and spares a look at what is only being read.
            if os.lstat(path).st_mode & stat.S_IWUSR and stat.S_ISREG((status := os.stat(path)).st_mode):
                yield os.readlink(path), status


class Counters(NamedTuple):
    name: str
    parent: int
    state: ProcessState
    cpu_seconds: float
    """Includes the time of the process's ended children."""
    io_bytes: int
    resident_bytes: int


def counters_from_proc(process: psutil.Process) -> Counters:
    """Gives what `counters_from_psutil` does, in a fraction of the time."""
    found, pages = stat_of(process.pid), read(process.pid, "statm").split()
    if not (found and pages):
        raise psutil.NoSuchProcess(process.pid)
    return Counters(
        name=found.name if len(os.fsencode(found.name)) < KERNEL_NAME_BYTES else process.name(),
        parent=found.parent,
        state=found.state,
        cpu_seconds=found.cpu_seconds + found.children_cpu_seconds,
        io_bytes=_io_bytes(read(process.pid, "io"), "rchar:", "wchar:", "read_bytes:"),  # the last: mapped files
        resident_bytes=int(pages[1]) * os.sysconf("SC_PAGE_SIZE"),
    )


def counters_from_psutil(process: psutil.Process) -> Counters:
    try:
        io = process.io_counters()
        io_bytes = io.read_chars + io.write_chars + io.read_bytes
    except (psutil.Error, OSError, ValueError, AttributeError):
        io_bytes = 0
    with process.oneshot():
        return Counters(
            name=process.name(),
            parent=process.ppid(),
            state=_STATE_BY_STATUS.get(process.status(), ProcessState.SLEEPING),
            cpu_seconds=sum(process.cpu_times()[:4]),
            io_bytes=io_bytes,
            resident_bytes=process.memory_info().rss,
        )


counters_of = counters_from_proc if sys.platform == "linux" else counters_from_psutil


def _io_bytes(io: str, *labels: str) -> int:
    return sum(number_after(io, label) or 0 for label in labels)


def _numbers_in(pid: int, folder: str, limit: int) -> list[int]:
    with contextlib.suppress(OSError), os.scandir(path_of(pid, folder)) as entries:
        return [int(entry.name) for entry in itertools.islice(entries, limit)]
    return []
