"""Whether the job is doing anything, as far as the cheap sweeps of its processes and GPUs show."""

from msgspec import Struct
from msgspec.structs import replace

from sidecar.model import GpuReading
from sidecar.observations.processes import ProcessSample, ProcessSweep
from sidecar.rules.frames import FrameKnowledge, FrameMeaning

# For one process. A hung one still uses about 0.5% of a core, so a sum over a large tree would look like work.
BUSY_CORES = 0.05
NOISE_CORES = 0.25
"""While the main thread sits on a lock, other threads may use this much without it being the job's work."""
BUSY_IO_RATE = 64_000
BUSY_SOCKET_RATE = 4_000
MIN_WINDOW = 0.9
"""CPU time comes in hundredths of a second, too coarse for less."""

MAX_RANKS = 1024

BUSY_GPU = 0.1
# A collective that waits keeps one kernel running, which reads as full use but draws little power.
SPINNING_GPU = 0.9
SPINNING_POWER = 0.4


def is_spinning(gpu: GpuReading) -> bool:
    if gpu.power_watts is None or not gpu.power_limit_watts:
        return False
    return (gpu.utilization_ratio or 0) >= SPINNING_GPU and gpu.power_watts < SPINNING_POWER * gpu.power_limit_watts


class GpuUse(Struct, frozen=True):
    """The GPUs over a stretch of time."""

    seen: bool = False
    working: bool = False
    """One of them computed, at any time."""
    spinning: int = 0
    """So many spun all the time."""
    has_computed: bool = False
    """They drew real power since the job last advanced without. If not, what looks like a spin may be its way."""

    def replaced_by(self, gpus: tuple[GpuReading, ...]) -> "GpuUse":
        spinning = sum(map(is_spinning, gpus))
        working = sum((gpu.utilization_ratio or 0) >= BUSY_GPU for gpu in gpus) > spinning
        seen = any(gpu.utilization_ratio is not None for gpu in gpus)
        return GpuUse(seen, working, spinning, self.has_computed or working)

    @property
    def only_spin(self) -> bool:
        return self.spinning > 0 and not self.working

    @property
    def spin_is_telling(self) -> bool:
        return self.only_spin and self.has_computed

    def at_progress(self) -> "GpuUse":
        return replace(self, has_computed=False) if self.spin_is_telling else self

    def then(self, later: "GpuUse") -> "GpuUse":
        spinning = min(self.spinning, later.spinning)
        return GpuUse(self.seen and later.seen, self.working or later.working, spinning, later.has_computed)


class Activity:
    def __init__(self, frames: FrameKnowledge, now: float) -> None:
        self._frames = frames
        self._samples: dict[int, ProcessSample] = {}
        self._swept_at: float | None = None
        self.busy = False
        self.ranks_seen: set[int] = set()
        self.idle_since = now
        """The earliest that the last work can have ended, since a sweep does not say when in its window it was."""
        self.worked_until = now
        """The latest that it can have ended."""
        self._calm_since = now

    def no_work_since(self, *, frozen: bool) -> float:
        """How far back a job that was found stuck can have been so. If it looks busy now, that has been explained."""
        return 0.0 if self.busy else self._calm_since if frozen else self.idle_since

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
