"""`not_learning`: the loss is exactly 0, and so is the gradient."""

import math
from dataclasses import dataclass

from cachetools import FIFOCache

from sidecar.detectors.base import Context, Detector
from sidecar.job.loss_windows import MAX_CURVES, is_unsupervised
from sidecar.job.steps import Origin, Step, loss_in_words
from sidecar.model import Incident, Kind, Severity
from sidecar.observations import Observation
from sidecar.parsing.names import LossPriority, loss_priority
from sidecar.text import at_step

KEY = "loss:zero"

ZERO_READINGS = 20
ZERO_READINGS_AT_THE_END = 5
"""Enough if the run ends without ever having shown another loss."""
UNSUPERVISED_ZERO_READINGS = 100
"""A policy has no gradient whenever all rewards of a batch are equal."""
FADED = 0.01
"""A loss whose mean had fallen below this share of its first value may well round to 0, or reach it."""
MEAN_WEIGHT = 0.2


@dataclass(slots=True)
class _Zeros:
    """One origin's losses of exactly 0."""

    first_loss: float | None = None
    mean: float = 0.0
    """Of the latest losses before the zeros."""
    before: Step | None = None
    first: Step | None = None
    last: Step | None = None
    count: int = 0
    longest: int = 0
    """The most zeros that the run has gone on from."""


class ZeroLossDetector(Detector):
    """Counts each origin's zeros. Those that a loss reached by fading away are convergence, and are left alone."""

    wants = (Step,)
    per_attempt = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._zeros: FIFOCache[Origin, _Zeros] = FIFOCache(MAX_CURVES)
        self._grad_norm: float | None = None

    def observe(self, observation: Observation) -> None:
        if not isinstance(observation, Step) or not observation.training:
            return
        step, name = observation, observation.main_loss or ""
        self._grad_norm = self._grad_norm if step.grad_norm is None else step.grad_norm
        if (loss := step.losses.get(name)) is None:
            return
        zeros = self._zeros.get(step.origin) or self._zeros.setdefault(step.origin, _Zeros())
        if loss == 0 and not self._grad_norm and not any(step.losses.values()):
            self._add_zero(zeros, step)
            return
        if zeros.count or zeros.before is None:
            self._end_zeros(zeros, step)
        if math.isfinite(loss):
            self._add_loss(zeros, step, abs(loss))

    def finish(self) -> None:
        for zeros in self._zeros.values():
            is_all = zeros.before is None and zeros.count >= ZERO_READINGS_AT_THE_END and self._grad_norm == 0
            if is_all and zeros.first and not is_unsupervised(zeros.first):
                self._report(zeros, zeros.first)

    def _add_loss(self, zeros: _Zeros, step: Step, loss: float) -> None:
        if zeros.first_loss is None:
            zeros.first_loss = zeros.mean = loss
        if step.earlier and step.earlier.losses is not None:
            for earlier in step.earlier.losses[-2 * ZERO_READINGS :].tolist():
                zeros.mean += MEAN_WEIGHT * (abs(earlier) - zeros.mean)
        zeros.mean += MEAN_WEIGHT * (loss - zeros.mean)
        zeros.before = step

    def _add_zero(self, zeros: _Zeros, step: Step) -> None:
        if zeros.last is None or not step.numbered:
            zeros.count += 1
        else:
            zeros.count += step.count_since(zeros.last.position)
        zeros.first, zeros.last = zeros.first or step, step
        if any(incident.kind is Kind.NAN_LOSS and not incident.resolved for incident in self.job.incidents):
            self.store.withdraw(KEY)  # the zeros are how Hugging Face shows a NaN
        elif zeros.count >= max(ZERO_READINGS, 2 * zeros.longest) and not self.store.is_open(KEY):
            has_faded = zeros.first_loss is not None and zeros.mean < FADED * min(zeros.first_loss, 1)
            if not has_faded and (zeros.count >= UNSUPERVISED_ZERO_READINGS or not is_unsupervised(step)):
                self._report(zeros, zeros.first)

    def _end_zeros(self, zeros: _Zeros, step: Step) -> None:
        known = self.store.get(KEY)
        is_later = zeros.count > 0 or (not step.late and known is not None and known.rank == step.origin.rank)
        if known and is_later and step.position >= (known.steps_trained or 0):
            values = [abs(value) for value in (*step.losses.values(), self._grad_norm or 0) if math.isfinite(value)]
            was_rounding = not known.failing and max(values, default=0) < FADED
            if any(values) and not was_rounding:
                self.store.retire(KEY)
            elif not known.failing:
                self.store.withdraw(KEY)
        zeros.mean *= (1 - MEAN_WEIGHT) ** zeros.count
        zeros.longest, zeros.count, zeros.first, zeros.last = max(zeros.longest, zeros.count), 0, None, None

    def _report(self, zeros: _Zeros, first: Step) -> None:
        name, unsupervised = first.main_loss or "", is_unsupervised(first)
        has_no_gradient = self._grad_norm == 0
        if not has_no_gradient and loss_priority(name) == LossPriority.TERM:
            return
        # With a loss that touches 0 now and then, such as a hinge loss, the model may simply have fitted its data.
        is_sure = has_no_gradient and not unsupervised and not zeros.longest
        subject = loss_in_words(name) + (" and the gradient norm have" if has_no_gradient else " has")
        where = at_step(first.number, first.epoch, first.origin.rank)
        since = f"since {where.removeprefix(' at ').removeprefix(' in ')}" if where else "for a while"
        incident = Incident(
            kind=Kind.NOT_LEARNING,
            severity=Severity.CRITICAL if is_sure else Severity.WARNING,
            summary=f"{subject} been exactly 0 {since if zeros.before else 'from the start'}.",
            reason=(
                "With no gradient, the steps teach the model nothing."
                if has_no_gradient
                else "No gradient norm is printed, but a real loss seldom stays at exactly 0."
            ),
            advice=(
                "All samples of a group probably get the same reward, so no advantage is left. Check the reward "
                "function, and whether completions are cut off before their answer."
                if unsupervised
                else "Usually every label is masked: truncation has cut off the completions, or the response template "
                "matches nothing. Print one batch's labels. If they are sound, look for a NaN that is replaced by 0."
            ),
            step=first.number,
            steps_trained=first.position,
            rank=first.origin.rank,
            details={"name": name, "sign": "zeros", "epoch": first.epoch},
            evidence=(*([zeros.before.evidence] if zeros.before else []), first.evidence),
        )
        self.store.put(KEY, incident)
