"""Whether the job's GPUs compute, or only spin in a collective that waits."""

from collections import deque
from statistics import median
from typing import NamedTuple

from msgspec import Struct

from sidecar.model import GpuReading
from sidecar.observations.hardware import GpuSweep

BUSY_UTILIZATION = 0.1
FULL_UTILIZATION = 0.9
IDLE_MEMORY_ACTIVITY = 0.01
BUSY_MEMORY_ACTIVITY = 0.05
SPIN_POWER_SHARE = 0.7
"""Of the power that the same GPU drew while the job advanced."""
RECENT_READINGS = 30


class GpuUse(Struct, frozen=True, kw_only=True):
    """The job's GPUs at one moment, or over a stretch of time."""

    seen: bool = False
    """False if there are no readings, or if a busy GPU may be somebody else's."""
    working: bool = False
    """One of the GPUs computed, at any time."""
    spinning: int = 0
    """So many were fully used all the time, with no sign of memory traffic."""
    below_usual: bool = False
    """Each spinning GPU showed much less power or memory traffic than it does while this job advances."""
    memory_idle: bool = False
    """Each spinning GPU reported its memory traffic, and had none."""

    @property
    def only_spin(self) -> bool:
        return self.spinning > 0 and not self.working

    @property
    def surely_spin(self) -> bool:
        return self.only_spin and self.below_usual

    @property
    def may_compute(self) -> bool:
        return self.working or (self.spinning > 0 and not self.below_usual)

    def then(self, later: "GpuUse") -> "GpuUse":
        return GpuUse(
            seen=self.seen and later.seen,
            working=self.working or later.working,
            spinning=min(self.spinning, later.spinning),
            below_usual=self.below_usual and later.below_usual,
            memory_idle=self.memory_idle and later.memory_idle,
        )


class _Load(NamedTuple):
    watts: float = 0.0
    memory_activity: float = 0.0


class GpuTracker:
    """Turns readings into `GpuUse`.

    A collective that waits keeps one kernel running, which reads as full use, but it leaves the memory idle and
    draws little power. What is little differs between cards and models, so each GPU is compared with itself: with
    its load up to the last step, or before any step with the highest load that it has kept up.
    """

    def __init__(self) -> None:
        self.use = GpuUse()
        self._recent: dict[str, deque[_Load]] = {}
        self._usual: dict[str, _Load] = {}
        self._has_advanced = self._has_new_readings = False

    def note_sweep(self, sweep: GpuSweep) -> None:
        busy = [gpu for gpu in sweep.gpus if (gpu.utilization_ratio or 0) >= BUSY_UTILIZATION]
        spinning = [gpu for gpu in busy if _may_spin(gpu)]
        working = {gpu.uuid for gpu in busy if not _may_spin(gpu)}
        self.use = GpuUse(
            seen=any(gpu.utilization_ratio is not None for gpu in sweep.gpus) and not working & sweep.unsure,
            working=bool(working - sweep.unsure),
            spinning=len([gpu for gpu in spinning if gpu.uuid not in sweep.unsure or self._is_below_usual(gpu)]),
            below_usual=all(map(self._is_below_usual, spinning)),
            memory_idle=all(gpu.memory_activity_ratio is not None for gpu in spinning),
        )
        self._has_new_readings = True
        for gpu in busy:
            recent = self._recent.setdefault(gpu.uuid, deque(maxlen=RECENT_READINGS))
            recent.append(_Load(gpu.power_watts or 0, gpu.memory_activity_ratio or 0))
            if not self._has_advanced:
                self._usual[gpu.uuid] = max(self._usual.get(gpu.uuid, _Load()), _median_load(recent))

    def note_progress(self) -> None:
        if self._has_new_readings:
            self._usual = {uuid: _median_load(recent) for uuid, recent in self._recent.items()}
        self._has_advanced, self._has_new_readings = True, False

    def _is_below_usual(self, gpu: GpuReading) -> bool:
        usual = self._usual.get(gpu.uuid, _Load())
        if gpu.memory_activity_ratio is not None and usual.memory_activity >= BUSY_MEMORY_ACTIVITY:
            return True
        return gpu.power_watts is not None and gpu.power_watts < SPIN_POWER_SHARE * usual.watts


def _may_spin(gpu: GpuReading) -> bool:
    is_full = (gpu.utilization_ratio or 0) >= FULL_UTILIZATION
    return is_full and (gpu.memory_activity_ratio or 0) <= IDLE_MEMORY_ACTIVITY


def _median_load(loads: deque[_Load]) -> _Load:
    return _Load(median(load.watts for load in loads), median(load.memory_activity for load in loads))
