"""`nan_gradient`: gradients that stay non-finite, as distinct from the routine overflows of fp16 training."""

import math
from dataclasses import dataclass

from sidecar.detectors import nan_loss as loss
from sidecar.detectors.base import Detector, Run
from sidecar.detectors.episodes import Episodes
from sidecar.detectors.phrases import at_step, evidence_of
from sidecar.detectors.recency import Origin, RecentTable
from sidecar.model import Incident, Kind, Role, Severity
from sidecar.observations import Observation, Reading
from sidecar.observations.numerics import COLLAPSED_SCALE, Overflow

KEY = "gradient:nan"

NORMS_AT_START = 30
"""Non-finite norms in a row. A loss scaler may take twenty steps to find its level."""
NORMS_MID_RUN = 12
SPARSE_NORMS, SPARSE_STEPS = 6, 100
"""Fewer will do when they are far apart."""
NORMS_AT_END = 4
STILL_LEARNING = 0.9
"""A norm that is averaged over many steps is spoilt by one overflow; a loss that falls this far shows it."""

LOW_SCALE = 1.0
"""Most loss scalers go no lower."""
OVERFLOWS_AT_LOW_SCALE = 16
OVERFLOWS_WITHOUT_SCALE = 100
END_DIVISOR = 3
"""A log that ends in overflows needs this many times fewer."""
MAX_STEPS_BETWEEN_OVERFLOWS = 2

ADVICE = (
    "The optimizer is skipping every update, or ruining the weights. Resume from a checkpoint from before this, in "
    "bf16 or fp32 if the run uses fp16, or with a lower learning rate. If it happens again, find the operation with "
    "anomaly detection (torch.autograd.set_detect_anomaly) and check the inputs for NaN."
)


@dataclass(slots=True)
class _Streak:
    """Bad steps in a row, of one source and rank."""

    first: Reading
    last: Reading
    step: int | None
    epoch: float | None
    began_at: int
    reached: int
    length: int = 1
    reported: bool = False
    at_this_position: int = 1
    always_fell: bool = True
    first_scale: float | None = None
    scale: float | None = None
    clean_since: int | None = None

    @property
    def where(self) -> str:
        return at_step(self.step, self.epoch, self.first.rank)


class GradientDetector(Detector):
    wants = (Reading, Overflow)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._episodes = Episodes(run, KEY)
        self._finite: RecentTable[Origin, Reading] = RecentTable()
        self._norms: RecentTable[Origin, _Streak] = RecentTable()
        self._overflows: RecentTable[Origin, _Streak] = RecentTable()

    def observe(self, observation: Observation) -> None:
        if isinstance(observation, Overflow):
            self._take_overflow(observation)
        elif isinstance(observation, Reading) and observation.training:
            if observation.grad_norm is not None:
                self._take_norm(observation, observation.grad_norm)
            if self._overflows and not observation.from_file:
                self._count_clean_steps(observation)

    def finish(self) -> None:
        for streak in self._norms.values():
            if not streak.reported and streak.length >= NORMS_AT_END and not _is_learning(streak):
                self._report_norms(streak)
        for streak in self._overflows.values():
            if not streak.reported and streak.clean_since is None and _has_collapsed(streak, END_DIVISOR):
                self._report_overflows(streak)
        self._episodes.finish()

    def _begin(self, reading: Reading) -> _Streak:
        tracker = self.run.tracker
        return _Streak(reading, reading, tracker.step, tracker.epoch, tracker.position, tracker.position)

    def _take_norm(self, reading: Reading, norm: float) -> None:
        origin, position = (reading.source, reading.rank), self.run.tracker.position
        if math.isfinite(norm):
            self._finite[origin] = reading
            self._norms.pop(origin, None)
            if origin not in self._overflows:
                self._episodes.good(reading)
            return
        streak = self._norms.get(origin)
        if streak is None:
            self._norms[origin] = self._begin(reading)
        elif position > streak.reached or (reading.step is None and reading.text != streak.last.text):
            streak.always_fell &= _loss(reading) < _loss(streak.last)
            streak.last, streak.reached, streak.length = reading, position, streak.length + 1
            is_sparse = streak.length >= SPARSE_NORMS and position - streak.began_at >= SPARSE_STEPS
            is_long = streak.length >= (NORMS_MID_RUN if origin in self._finite else NORMS_AT_START)
            if streak.reported or ((is_sparse or is_long) and not _is_learning(streak)):
                self._report_norms(streak)

    def _take_overflow(self, overflow: Overflow) -> None:
        origin, position = (overflow.source, overflow.rank), self.run.tracker.position
        reading = Reading(source=overflow.source, line=overflow.line, text=overflow.text, rank=overflow.rank)
        streak, scale = self._overflows.get(origin), overflow.scale
        if streak is None or (not streak.reported and _breaks(streak, overflow, position)):
            streak = self._overflows[origin] = self._begin(reading)
            streak.first_scale = scale
        elif scale in (None, LOW_SCALE) or scale != streak.scale or position > streak.reached:
            streak.length += overflow.steps  # otherwise another rank has said the same
            streak.at_this_position = 1 if position > streak.reached else streak.at_this_position + 1
        streak.last, streak.reached, streak.scale, streak.clean_since = reading, position, scale, None
        if streak.reported or _has_collapsed(streak):
            self._report_overflows(streak)

    def _count_clean_steps(self, reading: Reading) -> None:
        """Steps were clean if no overflow was printed between two of them."""
        position = self.run.tracker.position
        for origin, streak in list(self._overflows.items()):
            if position <= streak.reached or not (self.run.live or origin[0] == reading.source):
                continue
            if streak.clean_since is None:
                streak.clean_since = position
            elif position - streak.clean_since > MAX_STEPS_BETWEEN_OVERFLOWS:
                if streak.reported:
                    self._episodes.good(streak.last)
                if not streak.reported or not self._episodes.affects(origin):
                    del self._overflows[origin]

    def _report_norms(self, streak: _Streak) -> None:
        before = self._finite.get((streak.first.source, streak.first.rank))
        word = "NaN" if math.isnan(streak.last.grad_norm or 0) else "infinite"
        summary = f"The gradient norm turned {word}{streak.where} and has stayed so"
        summary += f"; its last finite value was {before.grad_norm:g}." if before else "; it was never finite."
        reason = f"{streak.length} readings in a row are not finite. A routine fp16 overflow passes in a few steps."
        self._report(streak, summary, reason, before, {"last_finite": before.grad_norm if before else None})

    def _report_overflows(self, streak: _Streak) -> None:
        summary = f"Gradients began to overflow{streak.where} and have not stopped"
        if streak.scale is not None:
            fall = f"from {streak.first_scale:g} " if streak.first_scale not in (None, streak.scale) else ""
            summary += f"; the loss scale has collapsed {fall}to {streak.scale:g}"
        reason = (
            "A routine fp16 overflow ends once the loss scale is lowered. These do not, so the scale is not the cause."
        )
        self._report(streak, summary + ".", reason, None, {"loss_scale": streak.scale})

    def _report(
        self, streak: _Streak, summary: str, reason: str, before: Reading | None, details: dict[str, float | None]
    ) -> None:
        shown = dict.fromkeys(evidence_of(reading) for reading in (before, streak.first, streak.last) if reading)
        incident = Incident(
            kind=Kind.NAN_GRADIENT,
            severity=Severity.CRITICAL,
            role=Role.CONSEQUENCE if self.run.ledger.is_open(loss.KEY) else Role.CAUSE,
            summary=summary,
            reason=reason,
            advice=ADVICE,
            count=1 if streak.reported else streak.length,
            step=streak.step,
            rank=streak.first.rank,
            details=details,
            evidence=tuple(shown),
        )
        self._episodes.bad(streak.last, streak.reached, lambda: incident)
        streak.reported = True


def _loss(reading: Reading) -> float:
    return next(iter(reading.losses.values()), 0.0)


def _is_learning(streak: _Streak) -> bool:
    has_fallen = streak.always_fell or 0 < _loss(streak.last) < STILL_LEARNING * _loss(streak.first)
    return has_fallen and streak.reached - streak.began_at > streak.length


def _breaks(streak: _Streak, overflow: Overflow, position: int) -> bool:
    has_risen = overflow.scale is not None and streak.scale is not None and overflow.scale > streak.scale
    # Where few steps are printed, the position leaps over all the overflows since the last of them.
    # It is enough that they were half of those steps.
    clean_steps = position - streak.reached - max(overflow.steps, 2 * streak.at_this_position - 1)
    return has_risen or clean_steps >= MAX_STEPS_BETWEEN_OVERFLOWS


def _has_collapsed(streak: _Streak, divisor: int = 1) -> bool:
    if streak.scale is None:
        return streak.length >= OVERFLOWS_WITHOUT_SCALE // divisor
    is_low = streak.scale <= LOW_SCALE and streak.length >= OVERFLOWS_AT_LOW_SCALE // divisor
    return is_low or streak.scale < COLLAPSED_SCALE
