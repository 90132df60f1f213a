"""What one process did between two inspections."""

from sidecar.detectors.stall.activity import BUSY_CORES, BUSY_IO_RATE, BUSY_SOCKET_RATE, NOISE_CORES
from sidecar.detectors.stall.process_roles import Process, ProcessRoles
from sidecar.observations.processes import Wait
from sidecar.rules.frames import FrameMeaning

STIRRING_WAKEUPS = 2.0


class ProcessDelta:
    def __init__(self, process: Process, earlier: ProcessRoles, seconds: float) -> None:
        self.process, self.seconds = process, seconds
        self.before = before = earlier.processes.get(process.pid)
        cpu, io = process.sample.cpu_seconds, process.sample.io_bytes
        sockets = before.detail.socket_bytes if before else {}
        self.wakeups: int | None = None
        if before:
            cpu, io = cpu - before.sample.cpu_seconds, io - before.sample.io_bytes
            threads = {thread.id: thread for thread in before.detail.threads}
            for thread in process.detail.threads:
                if thread.id in process.background_threads and thread.id in threads:
                    cpu -= thread.cpu_seconds - threads[thread.id].cpu_seconds
                    io -= thread.io_bytes - threads[thread.id].io_bytes
            if process.detail.wakeups is not None and before.detail.wakeups is not None:
                self.wakeups = max(0, process.detail.wakeups - before.detail.wakeups)
        self.cores = max(0.0, cpu / seconds)
        self._io_rate = io / seconds
        self._socket_rate = sum(n - sockets.get(inode, 0) for inode, n in process.detail.socket_bytes.items()) / seconds

    @property
    def still(self) -> bool:
        """Its main thread was at the same place both times."""
        main, before = self.process.main, self.before and self.before.main
        return bool(main and before and main.frames == before.frames)

    @property
    def frozen(self) -> bool:
        """Its main thread never ran, and waits for something that has no time limit."""
        untimed = self.process.detail.wait in (Wait.LOCK, Wait.READ, Wait.DISK)
        return untimed and self.wakeups == 0 and FrameMeaning.JOIN not in self.process.meanings

    @property
    def moves_data(self) -> bool:
        slow_disk = self.process.detail.wait is Wait.DISK and (self.wakeups or 0) > self.seconds
        return slow_disk or self._io_rate >= BUSY_IO_RATE or self._socket_rate >= BUSY_SOCKET_RATE

    @property
    def may_move_data(self) -> bool:
        """Its I/O is hidden, as another user's is, and it wakes as often as one that writes or uploads."""
        return self.process.sample.io_bytes == 0 and (self.wakeups or 0) > STIRRING_WAKEUPS * self.seconds

    @property
    def computes(self) -> bool:
        if self.frozen and self.still and not self.process.meanings & {FrameMeaning.DEVICE, FrameMeaning.INPUT}:
            return self.cores >= NOISE_CORES
        return self.cores >= BUSY_CORES

    @property
    def works(self) -> bool:
        return self.computes or self.moves_data
