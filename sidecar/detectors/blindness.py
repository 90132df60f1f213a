"""Says so when the job shows too little to be judged, so that silence from us is not taken for health."""

from collections.abc import Iterable

from sidecar.detectors.base import Context, Detector
from sidecar.job.steps import Step
from sidecar.model import BlindSpot
from sidecar.observations import LogChunk, Observation

NO_OUTPUT_SECONDS = 60.0
NO_LOSS_SECONDS = 120.0
NO_LOSS_SECONDS_OF_STEPS = 30.0

_REMEDY = "Print the loss, name a metrics file with --metrics, or describe the format in a rule pack."
_NO_LOSS = BlindSpot("no_loss", f"No training loss was seen, so a NaN would go unnoticed. {_REMEDY}")
_NO_STEPS = BlindSpot(
    "no_loss", f"No step or training loss was seen, so a NaN would go unnoticed, and a stall is found late. {_REMEDY}"
)
_NO_OUTPUT = BlindSpot(
    "no_output", "No output of the job was seen. If it writes a log or metrics, name them with --log or --metrics."
)
_EMPTY = BlindSpot("no_output", "The input is empty, so there is nothing to judge.")


class BlindnessDetector(Detector):
    wants = (LogChunk, Step)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._has_output = False
        self._first_step_at: float | None = None
        self._finished = False

    def resume(self) -> None:
        self._has_output = True

    def observe(self, observation: Observation) -> None:
        if isinstance(observation, LogChunk):
            self._has_output = self._has_output or bool(observation.data.strip())
        elif isinstance(observation, Step):
            self._has_output = True
            if observation.gained and self._first_step_at is None:
                self._first_step_at = self.job.now

    def finish(self) -> None:
        self._finished = True

    def blind_spots(self) -> Iterable[BlindSpot]:
        job, spots = self.job, []
        if job.peers.shows_loss:  # in most jobs only rank 0 prints
            return ()
        watched = job.now - job.started_at
        if not self._has_output and (self._finished or watched >= NO_OUTPUT_SECONDS):
            spots.append(_NO_OUTPUT if job.live else _EMPTY)
        stepping = 0.0 if self._first_step_at is None else job.now - self._first_step_at
        overdue = self._finished or watched >= NO_LOSS_SECONDS or stepping >= NO_LOSS_SECONDS_OF_STEPS
        if overdue and not job.progress.losses:
            spots.append(_NO_STEPS if job.live and not job.steps_total else _NO_LOSS)
        return spots
