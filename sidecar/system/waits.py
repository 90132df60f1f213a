"""What each thread waits for, worked out from its kernel function, its system call and the job's open files."""

import platform
import re
import struct
from collections.abc import Mapping, Sequence
from functools import cached_property

from msgspec.structs import replace

from sidecar.observations.processes import ProcessDetail, ProcessSample, ProcessState, Wait
from sidecar.system import proc, tcp

# The kernel functions that a thread sleeps in. Their names vary with the kernel's version and build.
_CHANNELS = (
    (re.compile(r"freezer|refrigerator"), Wait.FREEZER),
    (re.compile(r"futex"), Wait.LOCK),
    (re.compile(r"nanosleep|pause|sigsuspend|sigtimedwait"), Wait.SLEEP),
    (re.compile(r"poll|select"), Wait.POLL),
    (re.compile(r"locks_|flock|setlk|lock_file"), Wait.FILE_LOCK),
    (re.compile(r"tty_read"), Wait.STDIN),
    (re.compile(r"tty_write|pipe_write"), Wait.STDOUT),
    (re.compile(r"pipe_read|pipe_wait|fifo_open|wait_for_partner"), Wait.READ),
    (re.compile(r"wait_woken|^sk_|^sock_|^tcp_|^inet_|^unix_|skb"), Wait.SOCKET),
    (re.compile(r"do_wait|kernel_wait"), Wait.CHILD),
    (re.compile(r"fuse|request_wait_answer|nfs|rpc_wait"), Wait.DISK),
)
_SYSCALL_NUMBERS = {
    "x86_64": {
        "read": (0, 45, 47),
        "write": (1, 20, 44, 46),
        "futex": (202,),
        "select": (23, 270),
        "poll": (7,),
        "ppoll": (271,),
        "epoll": (232, 281),
        "file_lock": (72, 73),
        "restart": (219,),
    },
    "aarch64": {
        "read": (63, 207, 212),
        "write": (64, 66, 206, 211),
        "futex": (98,),
        "select": (72,),
        "ppoll": (73,),
        "epoll": (22,),
        "file_lock": (25, 32),
        "restart": (128,),
    },
}.get(platform.machine(), {})
_SYSCALLS = {str(number): name for name, numbers in _SYSCALL_NUMBERS.items() for number in numbers}
_NEGATIVE = 1 << 31
"""The sign of a timeout in milliseconds. A negative one means none."""
_POLLED_DESCRIPTOR = struct.Struct("=i4x")  # struct pollfd
_TERMINAL = re.compile(r"/dev/(pts/|tty|console)")
_ACCELERATOR = re.compile(r"/dev/(nvidia\d|kfd|dxg|accel|vfio/\d|neuron|davinci)")

WaitAndTimeout = tuple[Wait, bool | None]


class WaitReader:
    """Describes the processes of one inspection.

    A pipe or a socket pair whose ends are both in the job can be answered only by the job itself, so a wait on one
    counts as a plain read or write. That is why the reader is given all of the job's pids, the first process first.
    """

    def __init__(self, pids: Sequence[int]) -> None:
        self._files = {pid: proc.open_files(pid) for pid in pids}
        self._job_streams = standard_streams(pids[0])
        self._tcp_bytes = tcp.tcp_bytes()

    def describe(self, sample: ProcessSample) -> ProcessDetail:
        pid, files = sample.pid, self._files[sample.pid]
        threads = []
        for thread, state in proc.threads_of(pid):
            wait, has_timeout = self._wait(pid, thread.id, state)
            threads.append(replace(thread, wait=wait, has_timeout=has_timeout))
        libraries = proc.read(pid, "maps")
        return ProcessDetail(
            sample=sample,
            threads=tuple(threads),
            socket_bytes={inode: self._tcp_bytes[inode] for inode in _sockets(files) if inode in self._tcp_bytes},
            python="python" in proc.link(pid, "exe").rpartition("/")[2] or "/libpython" in libraries,
            torch="/libtorch" in libraries,
            accelerator=any(map(_ACCELERATOR.match, files.values())),
        )

    def _wait(self, pid: int, thread: int, state: ProcessState) -> WaitAndTimeout:
        if state is ProcessState.RUNNING:
            return Wait.NOTHING, None
        channel = proc.read(pid, f"task/{thread}/wchan")
        wait = next((wait for pattern, wait in _CHANNELS if pattern.search(channel)), Wait.UNKNOWN)
        if wait is Wait.FREEZER:
            return wait, None
        words = proc.read(pid, f"task/{thread}/syscall").split()
        call = _SYSCALLS.get(words[0]) if words else None
        if call == "file_lock":
            return Wait.FILE_LOCK, None
        if state is ProcessState.DISK:
            return Wait.DISK, None
        if len(words) < 7:
            return self._wait_without_call(pid, wait, channel), None
        args = [int(word, 16) for word in words[1:7]]
        match call:
            case "futex":
                return Wait.LOCK, args[3] != 0
            case "restart":  # only a wait with a timeout is resumed this way
                return wait, True
            case "read" | "write":
                return self._wait_for_file(self._files[pid].get(args[0], ""), args[0], call, wait), None
            case "select" if args[0] <= 1:  # on no descriptor it is a sleep; on stdin alone it is readline
                return Wait.STDIN if args[0] else Wait.SLEEP, None
            case "select" | "poll" | "ppoll" | "epoll":
                return self._wait_in_poll(pid, call, args)
        return wait, None

    def _wait_without_call(self, pid: int, wait: Wait, channel: str) -> Wait:
        """Wherever ptrace is refused the call is hidden, and the open files have to say what it can be about."""
        files = self._files[pid]
        streams = {files.get(number, "") for number in range(3)}
        if channel == "wait_woken" and any(map(_TERMINAL.match, streams)):
            return wait if any(inode in self._tcp_bytes for inode in _sockets(files)) else Wait.STDIN
        if wait is Wait.READ and files.get(0, "").startswith("pipe:") and files[0] in self._job_streams:
            return wait if any(t.startswith("pipe:") and t not in streams for t in files.values()) else Wait.STDIN
        return Wait.WRITE if wait is Wait.STDOUT and files.get(1) not in self._job_streams else wait

    def _wait_for_file(self, target: str, descriptor: int, call: str, wait: Wait) -> Wait:
        if _TERMINAL.match(target) or (descriptor <= 2 and target in self._job_streams and wait is not Wait.DISK):
            return Wait.STDIN if call == "read" else Wait.STDOUT
        if target.startswith("socket:") and not self._is_within_job(target):
            return Wait.SOCKET
        return Wait.READ if call == "read" else Wait.WRITE

    def _wait_in_poll(self, pid: int, call: str, args: list[int]) -> WaitAndTimeout:
        has_timeout, descriptors = _poll_arguments(pid, call, args)
        targets = [self._files[pid].get(descriptor, "") for descriptor in descriptors]
        outside = [target for target in targets if not self._is_within_job(target)]
        if any(target.startswith("socket:") for target in outside):
            return Wait.SOCKET, has_timeout
        if not has_timeout and (outside or not targets):  # a timer or a device may be what it polls
            return Wait.POLL, None
        return Wait.POLL, has_timeout

    def _is_within_job(self, target: str) -> bool:
        if target.startswith("socket:"):
            return target in self._own_socket_pairs
        return target.startswith(("pipe:", "anon_inode:[eventfd]")) and target not in self._job_streams

    @cached_property
    def _own_socket_pairs(self) -> set[str]:
        held = {inode for files in self._files.values() for inode in _sockets(files)}
        return {f"socket:[{inode}]" for inode, peer in tcp.unix_peers().items() if peer in held}


def standard_streams(pid: int) -> set[str]:
    return {proc.link(pid, f"fd/{number}") for number in range(3)} - {""}


def _sockets(files: Mapping[int, str]) -> list[int]:
    return [int(target[8:-1]) for target in files.values() if target.startswith("socket:[")]


def _poll_arguments(pid: int, call: str, args: list[int]) -> tuple[bool, list[int]]:
    """Whether the call has a timeout, and the descriptors that it watches."""
    if call == "epoll":
        watched = re.findall(r"^tfd:\s*(\d+)", proc.read(pid, f"fdinfo/{args[0]}"), re.MULTILINE)
        return not args[3] & _NEGATIVE, list(map(int, watched))
    if call == "select":
        count = min(args[0], proc.MAX_DESCRIPTORS)
        bits = 0
        for address in filter(None, args[1:4]):
            bits |= int.from_bytes(proc.read_memory(pid, address, (count + 7) // 8), "little")
        return args[4] != 0, [descriptor for descriptor in range(count) if bits >> descriptor & 1]
    size = min(args[1], proc.MAX_DESCRIPTORS) * _POLLED_DESCRIPTOR.size
    entries = proc.read_memory(pid, args[0], size)
    descriptors = [entry[0] for entry in _POLLED_DESCRIPTOR.iter_unpack(entries)] if len(entries) == size else []
    has_timeout = args[2] != 0 if call == "ppoll" else not args[2] & _NEGATIVE
    return has_timeout, [descriptor for descriptor in descriptors if descriptor >= 0]
