"""The latest that is known of the job's processor time, memory and GPUs."""

from sidecar.model import GpuReading
from sidecar.observations import Observation
from sidecar.observations.hardware import Capacity, GpuSweep, OomKills, Xid
from sidecar.observations.processes import ProcessSweep
from sidecar.rules.xids import XIDS

MAX_GPUS = 64
MAX_RANKS = 256
MAX_XID_CODES = 64
"""For each GPU, the known ones included."""
OOM_AFTERMATH_SECONDS = 120
"""How long after an out-of-memory kill the job may still die of it."""

_REMOTE_LAUNCHERS = frozenset({"srun", "mpirun", "mpiexec", "orterun", "prterun", "ssh", "pdsh", "raylet", "kubectl"})


class Resources:
    def __init__(self) -> None:
        self.cpu_seconds: float | None = None
        self.memory_bytes: int | None = None
        self.memory_limit_bytes: int | None = None
        self.gpus: tuple[GpuReading, ...] = ()
        self.xid_counts: dict[str, dict[int, int]] = {}
        self.ranks: tuple[int, ...] = ()
        """The ranks that have run on this node, of `world_size` in all."""
        self.world_size = 0
        self._runs_elsewhere = False
        self._oom_counters_read = False
        self._oom_kill_at: float | None = None

    def note(self, observation: Observation, now: float) -> None:
        match observation:
            case ProcessSweep():
                self.cpu_seconds, self.memory_bytes = observation.cpu_seconds, observation.memory_bytes
                self._runs_elsewhere |= any(process.name in _REMOTE_LAUNCHERS for process in observation.processes)
                self._note_ranks(observation)
            case Capacity(resource="memory"):
                self.memory_limit_bytes = observation.limit_bytes
            case GpuSweep():
                self.gpus = observation.gpus
                for gpu in observation.gpus:
                    if gpu.uuid not in self.xid_counts and len(self.xid_counts) < MAX_GPUS:
                        self.xid_counts[gpu.uuid] = dict.fromkeys(sorted(XIDS), 0)
            case Xid() if observation.uuid in self.xid_counts:
                counts = self.xid_counts[observation.uuid]
                if observation.code in counts or len(counts) < MAX_XID_CODES:
                    counts[observation.code] = counts.get(observation.code, 0) + observation.count
            case OomKills():
                self._oom_counters_read = observation.in_cgroup is not None or observation.on_host is not None
                # A kill anywhere on the host counts: the job may have started its trainer in another cgroup.
                if observation.in_cgroup or observation.on_host:
                    self._oom_kill_at = now

    def _note_ranks(self, sweep: ProcessSweep) -> None:
        """A launcher has a rank too, among the scheduler's tasks. The trainers' world is at least as large."""
        world_size = max((process.world_size or 0 for process in sweep.processes), default=0)
        if world_size > self.world_size:
            self.world_size, self.ranks = world_size, ()
        ranks = {p.rank for p in sweep.processes if p.rank is not None and (p.world_size or 0) == self.world_size}
        self.ranks = tuple(sorted(ranks.union(self.ranks))[:MAX_RANKS])

    def rules_out_oom_kill(self, now: float, last_progress_at: float | None) -> bool:
        """True if the kernel's kill counters could be read, and rose neither lately nor since the last step."""
        if self._runs_elsewhere or not self._oom_counters_read:  # another machine's kernel counts its own
            return False
        return self._oom_kill_at is None or self._oom_kill_at < min(now - OOM_AFTERMATH_SECONDS, last_progress_at or 0)
