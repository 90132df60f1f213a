"""`nan_loss`, where only a checkpoint's weights show it."""

import os

from cachetools import FIFOCache

from sidecar.detectors.base import Context, Detector
from sidecar.job.known_checkpoint import KnownCheckpoint
from sidecar.model import Evidence, Incident, Kind, Severity
from sidecar.observations import Observation
from sidecar.observations.checkpoints import CheckpointChecked
from sidecar.parsing.checkpoints.names import series_of
from sidecar.text import at_step, from_system

KEY = "weights:nan"
MAX_SERIES = 64
REASON = "Weights become NaN after a loss or a gradient that was not finite, and training cannot recover from that."
ADVICE = (
    "Print or log the loss and the gradient norm, to find the step at which it begins. Then inspect that batch, or "
    "lower the learning rate, clip gradients, or use bf16 in place of fp16."
)


class NanWeightsDetector(Detector):
    """Opens when the newest checkpoint holds NaN, and resolves when a newer one of its series holds none.

    Jobs also save data in which NaN is normal. So the tensor must be named like a parameter, or another checkpoint
    of the same series must have been free of NaN. A tensor that was NaN while the loss stayed finite is not in use.
    """

    wants = (CheckpointChecked,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._had_clean: FIFOCache[str, bool] = FIFOCache(MAX_SERIES)
        self._unused: FIFOCache[str, bool] = FIFOCache(MAX_SERIES)

    def observe(self, observation: Observation) -> None:
        if not isinstance(observation, CheckpointChecked):
            return
        checked = self.job.checkpoints.get(observation.path)
        if checked is None or checked.result is not observation:
            return
        series = series_of(checked.path)
        if _is_clean(observation):
            self._had_clean[series] = True
        elif observation.nan_tensor and checked.is_before(self.job.checkpoints.timeline.last_finite_loss):
            self._unused[observation.nan_tensor] = True
        newest = self._newest_read(series)
        if newest is None or newest.result is None:
            return
        if _is_clean(newest.result):
            if (incident := self.store.get(KEY)) and series_of(incident.details["checkpoint"]) == series:
                self.store.resolve(KEY)
            return
        if newest.result.nan_tensor in self._unused:
            self.store.withdraw(KEY)
            return
        holds_weights = newest.result.nan_in_parameter or series in self._had_clean
        is_known = self.job.checkpoints.timeline.earlier_attempt_had_nan or any(map(_is_nan_loss, self.job.incidents))
        if holds_weights and not is_known:
            self.store.reword(KEY, _describe(newest, newest.result))

    def tick(self) -> None:
        """Once the loss itself shows the NaN, that incident says more."""
        if self.store.is_open(KEY) and any(_is_nan_loss(other) and other.key != KEY for other in self.job.incidents):
            self.store.withdraw(KEY)

    def finish(self) -> None:
        self.tick()

    def _newest_read(self, series: str) -> KnownCheckpoint | None:
        for known in reversed(self.job.checkpoints.oldest_first()):
            if (
                known.result
                and (known.result.nan_tensor or _is_clean(known.result))
                and series_of(known.path) == series
            ):
                return known
        return None


def _is_nan_loss(incident: Incident) -> bool:
    return incident.failing and incident.kind is Kind.NAN_LOSS


def _is_clean(result: CheckpointChecked) -> bool:
    return result.state == "good" or result.partial


def _describe(known: KnownCheckpoint, result: CheckpointChecked) -> Incident:
    path = from_system(known.path)
    return Incident(
        kind=Kind.NAN_LOSS,
        severity=Severity.CRITICAL,
        summary=f"The weights saved{at_step(known.step, known.epoch)} in {os.path.basename(path)} hold NaN.",
        reason=f"{result.reason} {REASON}",
        advice=ADVICE,
        step=known.step,
        details={"checkpoint": path, "tensor": result.nan_tensor},
        evidence=(Evidence(path, None, result.reason),),
    )
