"""What one process did between two inspections, and whether anything in it could end a wait."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from sidecar.detectors.stall.activity import BUSY_CORES, BUSY_IO_RATE, NOISE_CORES
from sidecar.detectors.stall.process_roles import Process, ProcessRoles, Thread
from sidecar.observations.processes import ThreadSample, Wait
from sidecar.rules.frames import FrameMeaning

BUSY_SOCKET_RATE = 4_000
"""For one connection. The master's node holds one for each rank, and all of them poll it while the job hangs."""
TRANSFER_WAKEUPS_PER_SECOND = 2.0

_NEVER_TIME_OUT = (Wait.READ, Wait.WRITE, Wait.DISK, Wait.CHILD)
_IN_LOADER = (FrameMeaning.INPUT, FrameMeaning.PRODUCER, FrameMeaning.WORKER)
_ANSWERED_FROM_OUTSIDE = (FrameMeaning.PEER, FrameMeaning.RENDEZVOUS, FrameMeaning.DEVICE, FrameMeaning.REMOTE)


class Chance(IntEnum):
    """Whether a thread can go on without help from another thread of the job."""

    NONE = 0
    HIDDEN = 1
    """It looks blocked for good, but a timeout or a stack that would tell cannot be seen."""
    SOME = 2


class Waker(NamedTuple):
    """A thread that may go on by itself, and so may wake the rest."""

    chance: Chance
    process: Process
    thread: Thread | None
    wait: Wait


class ProcessDelta:
    def __init__(self, process: Process, earlier: ProcessRoles, seconds: float) -> None:
        self.process, self.seconds = process, seconds
        self.before = before = earlier.processes.get(process.pid)
        self._threads_before = {thread.id: thread for thread in before.detail.threads} if before else {}
        self.wakeups = self._wakeups_of(process.detail.main_thread)
        """Of the main thread."""
        cpu, io = process.sample.cpu_seconds, process.sample.io_bytes
        if before:
            cpu, io = cpu - before.sample.cpu_seconds, io - before.sample.io_bytes
        for thread in process.detail.threads:
            if (old := self._threads_before.get(thread.id)) and self._is_noise(thread):
                cpu, io = cpu - (thread.cpu_seconds - old.cpu_seconds), io - (thread.io_bytes - old.io_bytes)
        self.cores = max(0.0, cpu / seconds)
        self._io_rate = io / seconds
        sockets = before.detail.socket_bytes if before else {}
        moved = (count - sockets.get(inode, 0) for inode, count in process.detail.socket_bytes.items())
        self._socket_rate = max(moved, default=0) / seconds

    def _wakeups_of(self, thread: ThreadSample) -> int | None:
        old = self._threads_before.get(thread.id)
        if old is None or old.wakeups is None or thread.wakeups is None:
            return None
        return max(0, thread.wakeups - old.wakeups)

    def _is_noise(self, thread: ThreadSample) -> bool:
        """NCCL's threads spin. Other unnamed threads may work for the main thread, unless that waits in Python."""
        process = self.process
        if process.is_background(thread):
            return True
        if process.knows_python_threads:
            waits_in_python = bool(process.meanings & {FrameMeaning.INPUT, FrameMeaning.LOCK, FrameMeaning.JOIN})
        else:
            waits_in_python = bool(process.loader_workers) and process.wait is Wait.POLL
        is_idle = process.wait is not Wait.NOTHING and FrameMeaning.PRODUCER not in process.meanings
        return waits_in_python and is_idle and process.detail.accelerator and process.may_be_nccls(thread)

    @property
    def still(self) -> bool:
        """True if the main thread was at the same place both times."""
        main, before = self.process.main, self.before and self.before.main
        return bool(main and before and main.position == before.position)

    @property
    def blocked(self) -> bool:
        """True if the main thread never ran, and is not seen to have a way of going on by itself."""
        return self._chance_of_wait(self.process.detail.main_thread) is not Chance.SOME

    @property
    def moves_data(self) -> bool:
        slow_disk = self.process.wait is Wait.DISK and (self.wakeups or 0) > self.seconds
        return slow_disk or self._io_rate >= BUSY_IO_RATE or self._socket_rate >= BUSY_SOCKET_RATE

    @property
    def may_move_data(self) -> bool:
        """True if the process's I/O is hidden, as another user's is, and it wakes as often as one that writes."""
        return self.process.sample.io_bytes == 0 and (self.wakeups or 0) > TRANSFER_WAKEUPS_PER_SECOND * self.seconds

    @property
    def computes(self) -> bool:
        waits_for_threads = self.process.meanings & {FrameMeaning.DEVICE, FrameMeaning.INPUT, FrameMeaning.JOIN}
        if self.blocked and self.still and not waits_for_threads:
            return self.cores >= NOISE_CORES
        return self.cores >= BUSY_CORES

    @property
    def works(self) -> bool:
        return self.computes or self.moves_data

    def wakers(self) -> Iterator[Waker]:
        """The threads that may go on by themselves, the main one first."""
        process, main = self.process, self.process.detail.main_thread
        if process.stopped:
            return
        for thread in (main, *(other for other in process.detail.threads if other is not main)):
            if (chance := self._chance(thread)) is not Chance.NONE:
                yield Waker(chance, process, process.stack_of(thread), thread.wait)

    def _chance(self, thread: ThreadSample) -> Chance:
        process, stack = self.process, self.process.stack_of(thread)
        if thread.id == process.pid:
            only_serves = FrameMeaning.HELPER in process.meanings and stack is not None and stack.background
            return Chance.NONE if only_serves else self._chance_of_wait(thread)
        if process.is_background(thread) or (stack and stack.innermost(*_IN_LOADER)):
            return Chance.NONE
        if stack:
            return Chance.SOME if stack.innermost(*_ANSWERED_FROM_OUTSIDE) else self._chance_of_wait(thread)
        if process.knows_python_threads:
            # Native libraries keep timers of their own, so only a thread that awaits an answer counts.
            awaits_answer = thread.wait is Wait.SOCKET and bool(process.detail.socket_bytes)
            return Chance.SOME if awaits_answer and not process.may_be_nccls(thread) else Chance.NONE
        # Without its stack, a thread on a lock with a timeout is most often a service, such as tqdm's monitor.
        is_nccls = process.may_be_nccls(thread) and thread.wait in (Wait.POLL, Wait.SOCKET)
        chance = self._chance_of_wait(thread)
        return min(chance, Chance.HIDDEN) if process.is_python and (thread.wait is Wait.LOCK or is_nccls) else chance

    def _chance_of_wait(self, thread: ThreadSample) -> Chance:
        if self._wakeups_of(thread) != 0:
            return Chance.SOME
        if thread.wait is Wait.CHILD and not self.process.children:  # the child is a service, or out of sight
            return Chance.SOME
        if thread.wait in _NEVER_TIME_OUT:
            return Chance.NONE
        if thread.wait in (Wait.LOCK, Wait.POLL) and thread.has_timeout is False:
            return Chance.NONE
        return Chance.HIDDEN if thread.wait is Wait.LOCK and thread.has_timeout is None else Chance.SOME
