"""`nan_gradient`: gradients that stay non-finite, as distinct from the routine overflows of fp16 training."""

import math
from dataclasses import dataclass

from cachetools import FIFOCache
from msgspec.structs import replace

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.nan_state import NanState
from sidecar.incidents.causes import began_in_gradient
from sidecar.job.steps import MAX_ORIGINS, Origin, Step
from sidecar.model import Incident, Kind, Severity
from sidecar.observations import Observation, Reading
from sidecar.observations.numerics import COLLAPSED_SCALE, LOW_SCALE, Overflow
from sidecar.text import at_step

KEY = "gradient:nan"

NORMS_AT_START = 30
"""Non-finite norms in a row. A loss scaler may take twenty steps to find its level."""
NORMS_MID_RUN = 12
SPARSE_NORMS, SPARSE_STEPS = 6, 100
"""Fewer will do when they are far apart."""
NORMS_AT_END = 4
STILL_LEARNING = 0.9
"""A norm that is averaged over many steps is spoilt by one overflow; a loss that falls this far shows it."""

OVERFLOWS_AT_LOW_SCALE = 16
OVERFLOWS_WITHOUT_SCALE = 100
END_DIVISOR = 3
"""A log that ends in overflows needs this many times fewer."""
MAX_STEPS_BETWEEN_OVERFLOWS = 2

ADVICE = (
    "The optimizer is skipping every update, or ruining the weights. Try again in "
    "bf16 or fp32 if the run uses fp16, or with a lower learning rate. If it happens again, find the operation with "
    "anomaly detection (torch.autograd.set_detect_anomaly) and check the inputs for NaN."
)


@dataclass(slots=True)
class _BadSteps:
    """Steps in a row, of one origin, whose gradients were not finite."""

    first: Step
    last: Step
    length: int = 1
    reported: bool = False
    at_last_position: int = 1
    first_loss: float = 0.0
    last_loss: float = 0.0
    loss_always_fell: bool = True
    losses_since: int = 0
    """The steps that were printed with a loss and no norm since the last of them."""
    loss_seen_at: int = 0
    first_scale: float | None = None
    scale: float | None = None
    clean_since: int | None = None

    @property
    def where(self) -> str:
        return at_step(self.first.number, self.first.epoch, self.first.origin.rank)

    @property
    def span(self) -> int:
        """The training steps from the first to the last."""
        return self.last.position - self.first.position


class NanGradientDetector(Detector):
    """Counts two signs for each origin: gradient norms that are not finite, and a loss scaler's overflow messages.

    Either is routine for a few steps, so only a long unbroken series is an incident.
    """

    wants = (Step, Overflow)
    per_attempt = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._state = NanState(context, KEY)
        self._finite: FIFOCache[Origin, Step] = FIFOCache(MAX_ORIGINS)
        self._norms: FIFOCache[Origin, _BadSteps] = FIFOCache(MAX_ORIGINS)
        self._overflows: FIFOCache[Origin, _BadSteps] = FIFOCache(MAX_ORIGINS)

    def observe(self, observation: Observation) -> None:
        if isinstance(observation, Overflow):
            self._take_overflow(observation)
        elif isinstance(observation, Step) and observation.training:
            if observation.grad_norm is not None:
                self._take_norm(observation, observation.grad_norm)
            elif observation.losses:
                self._take_loss(observation)
            if self._overflows and not observation.late:
                self._count_clean_steps(observation)

    def finish(self) -> None:
        for streak in self._norms.values():
            if not streak.reported and streak.length >= NORMS_AT_END and not _is_learning(streak):
                self._report_norms(streak)
        for streak in self._overflows.values():
            if not streak.reported and streak.clean_since is None and _has_collapsed(streak, END_DIVISOR):
                self._report_overflows(streak)
        self._state.finish()

    def _take_loss(self, step: Step) -> None:
        """Some programs print the norm only when it overflows. Their steps without one were sound."""
        streak = self._norms.get(step.origin)
        if streak and not (streak.reported or streak.last.losses or step.origin in self._finite):
            streak.losses_since += step.count_since(max(streak.last.position, streak.loss_seen_at))
            streak.loss_seen_at = step.position
            if streak.losses_since > 1:
                del self._norms[step.origin]

    def _loss_at(self, step: Step) -> float:
        """Its own loss, or for a norm on a line of its own the run's latest."""
        return next(iter(step.losses.values())) if step.losses else float(self.job.progress.loss or 0)

    def _take_norm(self, step: Step, norm: float) -> None:
        origin = step.origin
        if math.isfinite(norm):
            self._finite[origin] = step
            self._norms.pop(origin, None)
            if origin not in self._overflows:
                self._state.add_good(step)
            return
        streak = self._norms.get(origin)
        if streak is None:
            loss = self._loss_at(step)
            self._norms[origin] = _BadSteps(step, step, first_loss=loss, last_loss=loss)
        elif step.position > streak.last.position or (
            not step.numbered and step.printed.text != streak.last.printed.text
        ):
            loss = self._loss_at(step)
            streak.loss_always_fell &= loss < streak.last_loss
            streak.last_loss, streak.losses_since = loss, 0
            streak.last, streak.length = step, streak.length + 1
            is_sparse = streak.length >= SPARSE_NORMS and streak.span >= SPARSE_STEPS
            is_long = streak.length >= (NORMS_MID_RUN if origin in self._finite else NORMS_AT_START)
            if streak.reported or ((is_sparse or is_long) and not _is_learning(streak)):
                self._report_norms(streak)

    def _take_overflow(self, overflow: Overflow) -> None:
        line = Reading(source=overflow.source, line=overflow.line, text=overflow.text, rank=overflow.rank)
        step, scale = self.job.at_current_step(line), overflow.scale
        streak = self._overflows.get(step.origin)
        if streak is None or (not streak.reported and _breaks(streak, overflow, step.position)):
            streak = self._overflows[step.origin] = _BadSteps(step, step, first_scale=scale)
        elif scale in (None, LOW_SCALE) or scale != streak.scale or step.position > streak.last.position:
            streak.length += overflow.steps  # otherwise another rank has said the same
            streak.at_last_position = 1 if step.position > streak.last.position else streak.at_last_position + 1
        streak.last, streak.scale, streak.clean_since = step, scale, None
        if streak.reported or _has_collapsed(streak):
            self._report_overflows(streak)

    def _count_clean_steps(self, step: Step) -> None:
        """Steps were clean if no overflow was printed between two of them."""
        for origin, streak in list(self._overflows.items()):
            if step.position <= streak.last.position or not (self.job.live or origin.source == step.origin.source):
                continue
            if streak.clean_since is None:
                streak.clean_since = step.position
            elif step.position - streak.clean_since > MAX_STEPS_BETWEEN_OVERFLOWS:
                if streak.reported:
                    self._state.add_good(replace(streak.last, position=step.position))
                if not streak.reported or not self._state.affects(origin):
                    del self._overflows[origin]

    def _report_norms(self, streak: _BadSteps) -> None:
        if not streak.reported and any(map(began_in_gradient, self.job.incidents)):
            return  # the NaN loss came before these norms could be confirmed, and its incident tells of them
        before = self._finite.get(streak.first.origin)
        word = "NaN" if math.isnan(streak.last.grad_norm or 0) else "infinite"
        summary = f"The gradient norm turned {word}{streak.where} and has stayed so"
        summary += f"; its last finite value was {before.grad_norm:g}." if before else "; it was never finite."
        reason = f"{streak.length} readings in a row are not finite. A routine fp16 overflow passes in a few steps."
        self._report(streak, summary, reason, before, {"last_finite": before.grad_norm if before else None})

    def _report_overflows(self, streak: _BadSteps) -> None:
        summary = f"Gradients began to overflow{streak.where} and have not stopped"
        if streak.scale is not None:
            fall = f"from {streak.first_scale:g} " if streak.first_scale not in (None, streak.scale) else ""
            summary += f"; the loss scale has collapsed {fall}to {streak.scale:g}"
        reason = (
            "A routine fp16 overflow ends once the loss scale is lowered. These do not, so the scale is not the cause."
        )
        self._report(streak, summary + ".", reason, None, {"loss_scale": streak.scale})

    def _report(
        self, streak: _BadSteps, summary: str, reason: str, before: Step | None, details: dict[str, float | None]
    ) -> None:
        shown = dict.fromkeys(step.evidence for step in (before, streak.first, streak.last) if step)
        incident = Incident(
            kind=Kind.NAN_GRADIENT,
            severity=Severity.CRITICAL,
            summary=summary,
            reason=reason,
            advice=ADVICE,
            count=1 if streak.reported else streak.length,
            step=streak.first.number,
            steps_trained=streak.first.position,
            rank=streak.first.origin.rank,
            details=details,
            evidence=tuple(shown),
        )
        self._state.add_bad(streak.last, lambda: incident)
        streak.reported = True


def _is_learning(streak: _BadSteps) -> bool:
    has_fallen = streak.loss_always_fell or 0 < streak.last_loss < STILL_LEARNING * streak.first_loss
    return has_fallen and streak.span > streak.length


def _breaks(streak: _BadSteps, overflow: Overflow, position: int) -> bool:
    has_risen = overflow.scale is not None and streak.scale is not None and overflow.scale > streak.scale
    # Where few steps are printed, the position leaps over all the overflows since the last of them.
    # It is enough that they were half of those steps.
    clean_steps = position - streak.last.position - max(overflow.steps, 2 * streak.at_last_position - 1)
    return has_risen or clean_steps >= MAX_STEPS_BETWEEN_OVERFLOWS


def _has_collapsed(streak: _BadSteps, divisor: int = 1) -> bool:
    if streak.scale is None:
        return streak.length >= OVERFLOWS_WITHOUT_SCALE // divisor
    is_low = streak.scale <= LOW_SCALE and streak.length >= OVERFLOWS_AT_LOW_SCALE // divisor
    return is_low or streak.scale < COLLAPSED_SCALE
