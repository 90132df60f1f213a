"""What /proc says about one process's threads, waits and open files. Whatever cannot be read is left unknown."""

import contextlib
import os
import platform
import re
from collections.abc import Mapping

from sidecar.observations.processes import ProcessDetail, ProcessSample, ProcessState, ThreadSample, Wait

MAX_THREADS = 512
MAX_DESCRIPTORS = 4096

# The kernel functions that a thread sleeps in. Their names vary with the kernel's version and build.
_CHANNELS = (
    (re.compile(r"freezer|refrigerator"), Wait.FREEZER),
    (re.compile(r"futex"), Wait.LOCK),
    (re.compile(r"nanosleep|pause|sigsuspend|sigtimedwait"), Wait.SLEEP),
    (re.compile(r"poll|select"), Wait.POLL),
    (re.compile(r"tty_read"), Wait.STDIN),
    (re.compile(r"tty_write|pipe_write"), Wait.STDOUT),
    (re.compile(r"pipe_read|pipe_wait|fifo_open|wait_for_partner"), Wait.READ),
    (re.compile(r"wait_woken|^sk_|^sock_|^tcp_|^inet_|^unix_|skb"), Wait.SOCKET),
    (re.compile(r"do_wait|kernel_wait"), Wait.CHILD),
    (re.compile(r"fuse|request_wait_answer|nfs|rpc_wait"), Wait.DISK),
)
_SYSCALLS = {
    "x86_64": {0: "read", 1: "write", 20: "write", 23: "select", 270: "select", 202: "futex"},
    "aarch64": {63: "read", 64: "write", 66: "write", 72: "select", 98: "futex"},
}.get(platform.machine(), {})
_TERMINAL = re.compile(r"/dev/(pts/|tty|console)")
_ACCELERATOR = re.compile(r"/dev/(nvidia\d|kfd|dxg|accel|vfio/\d|neuron|davinci)")
_WAKEUPS = re.compile(r"^voluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)


def describe(sample: ProcessSample, job_streams: set[str], tcp_bytes: Mapping[int, int]) -> ProcessDetail:
    files = _open_files(sample.pid)
    sockets = (int(target[8:-1]) for target in files.values() if target.startswith("socket:["))
    socket_bytes = {inode: tcp_bytes[inode] for inode in sockets if inode in tcp_bytes}
    libraries = _read(f"{sample.pid}/maps")
    return ProcessDetail(
        sample=sample,
        wait=_wait(sample, files, job_streams, connected=bool(socket_bytes)),
        wakeups=wakeups(sample.pid),
        threads=_threads(sample.pid),
        socket_bytes=socket_bytes,
        python="python" in _link(f"{sample.pid}/exe").rpartition("/")[2] or "/libpython" in libraries,
        torch="/libtorch" in libraries,
        accelerator=any(map(_ACCELERATOR.match, files.values())),
    )


def standard_streams(pid: int) -> set[str]:
    return {_link(f"{pid}/fd/{number}") for number in range(3)} - {""}


def wakeups(pid: int) -> int | None:
    """How often the main thread has gone to sleep. Anyone may read it, unlike what it sleeps in."""
    match = _WAKEUPS.search(_read(f"{pid}/status"))
    return int(match[1]) if match else None


def _wait(sample: ProcessSample, files: Mapping[int, str], job_streams: set[str], *, connected: bool) -> Wait:
    if sample.state is ProcessState.RUNNING:
        return Wait.NOTHING
    channel = _read(f"{sample.pid}/wchan")
    wait = next((wait for pattern, wait in _CHANNELS if pattern.search(channel)), Wait.UNKNOWN)
    if sample.state is ProcessState.DISK and wait is not Wait.FREEZER:
        return Wait.DISK
    call = _read(f"{sample.pid}/syscall").split()
    if len(call) > 4 and call[0].isdecimal():
        return _wait_in_call(wait, _SYSCALLS.get(int(call[0])), [int(a, 16) for a in call[1:5]], files, job_streams)
    # Wherever ptrace is refused the call is hidden, and the open files have to say what it can be about.
    streams = {files.get(number, "") for number in range(3)}
    if channel == "wait_woken" and not connected and any(map(_TERMINAL.match, streams)):
        return Wait.STDIN
    if wait is Wait.READ and files.get(0, "").startswith("pipe:") and files[0] in job_streams:
        return wait if any(t.startswith("pipe:") and t not in streams for t in files.values()) else Wait.STDIN
    return Wait.UNKNOWN if wait is Wait.STDOUT and files.get(1) not in job_streams else wait


def _wait_in_call(wait: Wait, call: str | None, args: list[int], files: Mapping[int, str], streams: set[str]) -> Wait:
    if call == "futex":
        return Wait.POLL if args[3] else Wait.LOCK  # with a timeout it will come back by itself
    if call == "select" and args[0] <= 1:  # on no descriptor it is a sleep; on stdin alone it is readline
        return Wait.STDIN if args[0] else Wait.SLEEP
    if call not in ("read", "write"):
        return wait
    target = files.get(args[0], "")
    if _TERMINAL.match(target) or (args[0] <= 2 and target in streams and wait is not Wait.DISK):
        return Wait.STDIN if call == "read" else Wait.STDOUT
    if target.startswith("socket:"):
        return Wait.SOCKET
    return Wait.READ if call == "read" else Wait.UNKNOWN


def _threads(pid: int) -> tuple[ThreadSample, ...]:
    threads = []
    for thread in _list(f"{pid}/task")[:MAX_THREADS]:
        name, _, rest = _read(f"{pid}/task/{thread}/stat").partition("(")[2].rpartition(")")
        ticks = sum(map(int, rest.split()[11:13]))
        io = _read(f"{pid}/task/{thread}/io").split()
        threads.append(
            ThreadSample(
                id=int(thread),
                name=name,
                cpu_seconds=ticks / os.sysconf("SC_CLK_TCK"),
                io_bytes=sum(map(int, io[1:4:2])),
            )
        )
    return tuple(threads)


def _open_files(pid: int) -> dict[int, str]:
    return {int(number): _link(f"{pid}/fd/{number}") for number in _list(f"{pid}/fd")[:MAX_DESCRIPTORS]}


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{path}", "rb") as file:
        return file.read().decode(errors="replace")
    return ""


def _link(path: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{path}")
    return ""


def _list(path: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(f"/proc/{path}")
    return []
