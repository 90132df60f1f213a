"""What a process waits for, worked out from its kernel function, its system call and its open files."""

import platform
import re
from collections.abc import Mapping

from sidecar.observations.processes import ProcessDetail, ProcessSample, ProcessState, Wait
from sidecar.system import proc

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


def describe(sample: ProcessSample, job_streams: set[str], tcp_bytes: Mapping[int, int]) -> ProcessDetail:
    files = proc.open_files(sample.pid)
    sockets = (int(target[8:-1]) for target in files.values() if target.startswith("socket:["))
    socket_bytes = {inode: tcp_bytes[inode] for inode in sockets if inode in tcp_bytes}
    libraries = proc.read(sample.pid, "maps")
    return ProcessDetail(
        sample=sample,
        wait=_wait(sample, files, job_streams, connected=bool(socket_bytes)),
        wakeups=proc.wakeups(sample.pid),
        threads=proc.threads_of(sample.pid),
        socket_bytes=socket_bytes,
        python="python" in proc.link(sample.pid, "exe").rpartition("/")[2] or "/libpython" in libraries,
        torch="/libtorch" in libraries,
        accelerator=any(map(_ACCELERATOR.match, files.values())),
    )


def standard_streams(pid: int) -> set[str]:
    return {proc.link(pid, f"fd/{number}") for number in range(3)} - {""}


def _wait(sample: ProcessSample, files: Mapping[int, str], job_streams: set[str], *, connected: bool) -> Wait:
    if sample.state is ProcessState.RUNNING:
        return Wait.NOTHING
    channel = proc.read(sample.pid, "wchan")
    wait = next((wait for pattern, wait in _CHANNELS if pattern.search(channel)), Wait.UNKNOWN)
    if sample.state is ProcessState.DISK and wait is not Wait.FREEZER:
        return Wait.DISK
    call = proc.read(sample.pid, "syscall").split()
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
