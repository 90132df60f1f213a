"""What a detector is, and the state of the run that all of them share."""

from datetime import UTC, datetime
from typing import ClassVar

from sidecar.incidents.store import Ledger
from sidecar.job.steps import ProgressTracker
from sidecar.model import GpuReading
from sidecar.observations import JobExit, Observation


class Run:
    def __init__(self, *, started_at: float, live: bool, stall_after: float | None = None) -> None:
        self.started_at = started_at
        self.now = started_at
        """Unix seconds that never go back. It jumps over a suspension, and stands still under `scan`."""
        self.live = live
        self.stall_after = stall_after
        self.ledger = Ledger(self.timestamp)
        self.tracker = ProgressTracker()
        self.exit: JobExit | None = None
        self.catching_up = False
        self.stopping = False
        """`--stop-on` has begun to end the job, so what it prints and dies of from now on is our doing."""
        self.oom_ruled_out = False
        """The cgroup counts out-of-memory kills, and counted none."""
        self.sources_up: dict[str, bool] = {}
        self.gpus: tuple[GpuReading, ...] = ()
        self.xid_counts: dict[str, dict[int, int]] = {}
        self.blind_spots: dict[str, str] = {}
        """Messages by code. Detectors add and remove their own."""
        self.inspections_wanted = 0
        """Add one to ask for an `Inspection`."""

    def timestamp(self) -> datetime | None:
        return datetime.fromtimestamp(int(self.now), UTC) if self.live else None


class Detector:
    """Turns observations into incidents. It may find its own keys already in the ledger after a monitor restart."""

    wants: ClassVar[tuple[type[Observation], ...]] = ()

    def __init__(self, run: Run) -> None:
        self.run = run

    def observe(self, observation: Observation) -> None:
        """Called with each observation whose type is in `wants`."""

    def tick(self) -> None:
        """Called about once a second while the run is live."""

    def finish(self) -> None:
        """Called once, when nothing more will be observed. `run.exit` is None if the job's end was not seen."""
