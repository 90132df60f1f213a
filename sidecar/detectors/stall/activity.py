"""Whether the job is doing anything, as far as the cheap sweeps of its processes and GPUs show."""

from sidecar.detectors.stall.gpu_use import GpuUse
from sidecar.observations.processes import ProcessSample, ProcessSweep
from sidecar.rules.frames import FrameKnowledge, FrameMeaning

# For one process. A hung one still uses about 0.5% of a core, so a sum over a large tree would look like work.
BUSY_CORES = 0.05
NOISE_CORES = 0.25
"""While the main thread sits on a lock, other threads may use this much without it being the job's work."""
BUSY_IO_RATE = 64_000
MIN_WINDOW = 0.9
"""CPU time comes in hundredths of a second, too coarse for less."""

MAX_RANKS = 1024


class Activity:
    """Compares each sweep with the one before, and remembers when the job last did any work."""

    def __init__(self, frames: FrameKnowledge, now: float) -> None:
        self._frames = frames
        self._samples: dict[int, ProcessSample] = {}
        self._swept_at: float | None = None
        self.busy = False
        self.ranks_seen: set[int] = set()
        self.idle_since = now
        """The earliest that the last work can have ended, since a sweep does not say when in its window it was."""
        self.worked_until = now
        """The latest that the last work can have ended."""
        self._calm_since = now
        """Like `idle_since`, but a little noise from other threads does not count as work."""

    def no_work_since(self, *, frozen: bool) -> float:
        """The earliest that a job which an inspection found idle can have become so.

        Sweeps that still show activity say nothing, since the inspection has explained it as noise or waiting.
        """
        if self.busy:
            return 0.0
        return self._calm_since if frozen else self.idle_since

    def sweep(self, sweep: ProcessSweep, gpus: GpuUse, now: float) -> None:
        if len(self.ranks_seen) < MAX_RANKS:
            self.ranks_seen |= {sample.rank for sample in sweep.processes if sample.rank is not None}
        began = self._swept_at
        if began is not None:
            if now - began < MIN_WINDOW:
                return
            self.busy = gpus.spinning > 0 or self._shows_work(sweep, gpus, now - began, BUSY_CORES)
            if self.busy:
                self.idle_since, self.worked_until = began, now
                if self._shows_work(sweep, gpus, now - began, NOISE_CORES):
                    self._calm_since = began
        self._samples, self._swept_at = {sample.pid: sample for sample in sweep.processes}, now

    def _shows_work(self, sweep: ProcessSweep, gpus: GpuUse, seconds: float, cores: float) -> bool:
        for sample in sweep.processes:
            before = self._samples.get(sample.pid)
            cpu = sample.cpu_seconds - (before.cpu_seconds if before else 0)
            io = sample.io_bytes - (before.io_bytes if before else 0)
            active = cpu >= cores * seconds or io >= BUSY_IO_RATE * seconds
            if active and self._frames.of_task(sample.command) is not FrameMeaning.BACKGROUND:
                return True
        return gpus.working
