"""Warns when the job's own output can no longer be saved."""

from sidecar.detectors.base import Detector
from sidecar.model import Incident, Kind, Severity
from sidecar.observations import Observation, OutputDiskFull


class LostOutputDetector(Detector):
    wants = (OutputDiskFull,)

    def observe(self, observation: Observation) -> None:
        incident = Incident(
            kind=Kind.DISK_FULL,
            severity=Severity.WARNING,
            summary="The disk that takes the job's output is full, so its log has a gap.",
            reason="Writing the job's output failed for lack of space or quota.",
            advice="Free space there. If checkpoints go to the same disk, the next one will fail.",
            step=self.job.progress.step,
        )
        self.store.repeat("disk:output", incident)
