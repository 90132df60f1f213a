"""`nan_loss`: a training loss that is not finite, printed or evident."""

import math
from dataclasses import dataclass, field

from cachetools import FIFOCache
from msgspec.structs import replace

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.loss_terms import LossTerms, is_beside_a_total
from sidecar.detectors.nan_state import NanState
from sidecar.incidents.causes import GRADIENT_ONSET
from sidecar.job.steps import MAX_ORIGINS, Origin, Step, loss_in_words
from sidecar.model import Incident, Kind, Severity, to_number
from sidecar.observations import Observation
from sidecar.parsing.names import MAX_LOSS_NAMES, LossPriority, loss_priority
from sidecar.rules.words import WORDS
from sidecar.text import at_step

KEY = "loss:nan"
FORGET_TERM_AFTER_READINGS = 64
"""A term that was NaN and is no longer printed does not keep the incident open."""
FIRST_STEP = 1
MAX_ACCUMULATED_BATCHES = 32
"""Lightning 1 shows `loss=nan` until its first update."""
EXPLOSION_FACTOR = 100
SUDDEN_ZERO = 1e-3
"""A loss that is exactly 0 right after being above this was not simply rounded down."""
HIDDEN = (
    "The loss is logged as exactly 0 while the {other_nan} is NaN. Hugging Face's Trainer leaves non-finite losses out "
    "of its logs (logging_nan_inf_filter), so this is how a NaN looks there."
)


@dataclass(slots=True)
class _Finite:
    step: Step
    value: float
    smallest: float


@dataclass(slots=True)
class _LossHistory:
    """The losses that one origin has shown."""

    finite: FIFOCache[str, _Finite] = field(default_factory=lambda: FIFOCache(MAX_LOSS_NAMES))
    bad: FIFOCache[str, int] = field(default_factory=lambda: FIFOCache(MAX_LOSS_NAMES))
    """The terms that are not finite, and at which count of `readings` each was last seen."""
    readings: int = 0
    zeros: int = 0
    first_zero: Step | None = None
    """Where the loss fell to exactly 0, if it still is."""
    other_nan: str | None = None
    """What else is NaN, and so gives a hidden NaN away."""
    first_bad_norm: Step | None = None
    """Where the gradient norm turned non-finite, if it still is."""
    had_finite_norm: bool = False
    held: tuple[Step, Incident] | None = None
    """A first NaN that may be a placeholder."""


class NanLossDetector(Detector):
    """Follows the losses of each origin, and remembers the last finite value of each for the incident's words.

    Three cases need care. A NaN term beside a finite total is only a warning. Hugging Face shows a NaN loss as
    exactly 0, so a sudden 0 counts when something else is NaN. Lightning 1 shows `loss=nan` before its first update,
    so such a first NaN is held back until the next step.
    """

    wants = (Step,)
    per_attempt = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._histories: FIFOCache[Origin, _LossHistory] = FIFOCache(MAX_ORIGINS)
        self._state = NanState(context, KEY)
        self._terms = LossTerms(context)

    def observe(self, observation: Observation) -> None:
        if not isinstance(observation, Step) or (not observation.losses and observation.grad_norm is None):
            return
        history = self._histories.get(observation.origin)
        if history is None:
            history = self._histories[observation.origin] = _LossHistory()
        if not observation.training:
            self._judge_validation(observation, history)
            return
        if observation.grad_norm is not None:
            history.other_nan = "gradient norm" if math.isnan(observation.grad_norm) else None
            if math.isfinite(observation.grad_norm):
                history.first_bad_norm, history.had_finite_norm = None, True
            elif history.had_finite_norm:
                history.first_bad_norm = history.first_bad_norm or observation
        if observation.losses:
            self._judge(observation, history)

    def finish(self) -> None:
        for history in self._histories.values():
            if history.held:
                self._fail(history.held[0], history, ["loss"])
        self._state.finish()
        self._terms.finish()

    def _judge(self, step: Step, history: _LossHistory) -> None:
        history.readings += 1
        main = next(iter(step.losses))
        bad = [name for name, value in step.losses.items() if not math.isfinite(value)]
        if step.earlier and step.earlier.losses is not None and main not in bad and (last := history.finite.get(main)):
            last.smallest = min(last.smallest, float(abs(step.earlier.losses).min()))
        if loss_priority(main) < LossPriority.AVERAGE:
            self._follow_zeros(step, history, main)
            # With no finite loss to compare, one 0 may be a real one at a step that overflowed.
            if history.first_zero and history.other_nan and (main in history.finite or history.zeros > 1):
                bad.insert(0, main)
        if not bad:
            history.held = None
            self._terms.add_good(step)
        elif _may_be_placeholder(step, history) or self._may_be_a_remark(step, history):
            history.held = history.held or (step, self._describe(step, history, bad))
        elif is_beside_a_total(step, bad):
            self._terms.add_bad(step, bad[0], lambda: self._describe(step, history, bad))
            for name in bad:
                history.bad.pop(name, None)
        else:
            self._fail(step, history, bad)
        for name, value in step.losses.items():
            if name not in bad and not (name == main and history.first_zero):
                if last := history.finite.get(name):
                    last.step, last.value, last.smallest = step, value, min(abs(value), last.smallest)
                else:
                    history.finite[name] = _Finite(step, value, abs(value))
        if history.bad:
            self._forget_recovered(step, history, bad)
        if not history.bad:
            self._state.add_good(step)

    def _forget_recovered(self, step: Step, history: _LossHistory, bad: list[str]) -> None:
        main = next(iter(step.losses))
        for name, seen_at in list(history.bad.items()):
            is_superseded = not bad and loss_priority(main) < loss_priority(name) < LossPriority.TERM
            is_gone = history.readings - seen_at > FORGET_TERM_AFTER_READINGS
            if name not in bad and (name in step.losses or is_superseded or is_gone):
                del history.bad[name]

    def _may_be_a_remark(self, step: Step, history: _LossHistory) -> bool:
        """People write "I get loss=nan" above the log that they paste."""
        return not self.job.live and history.readings == 1 and step.number is None and step.epoch is None

    def _follow_zeros(self, step: Step, history: _LossHistory, name: str) -> None:
        """Hugging Face leaves non-finite losses out of its average, which then comes to exactly 0."""
        if step.losses[name] != 0:
            history.zeros, history.first_zero = 0, None
            if history.other_nan != "gradient norm":
                history.other_nan = None
            return
        history.zeros += 1
        before = history.finite.get(name)
        if step.grad_norm is not None and math.isfinite(step.grad_norm):
            history.first_zero = None  # a real 0
        elif history.zeros == 1 and (before is None or abs(before.value) > SUDDEN_ZERO):
            history.first_zero = step

    def _judge_validation(self, step: Step, history: _LossHistory) -> None:
        """Older versions log no gradient norm, and the first sign beside the zeros is the evaluation loss."""
        if history.first_zero and history.zeros > 1 and any(map(math.isnan, step.losses.values())):
            history.other_nan = history.other_nan or "validation loss"
            zero = replace(history.first_zero, position=step.position, epoch=step.epoch)
            self._fail(zero, history, [next(iter(zero.losses))])

    def _fail(self, step: Step, history: _LossHistory, names: list[str]) -> None:
        held, history.held = history.held, None
        if held and held[0].number is None and step.number is not None:
            held = None  # a logged step says more
        self._terms.withdraw()
        self._state.add_bad(step, lambda: held[1] if held else self._describe(step, history, names))
        for name in names:
            history.bad[name] = history.readings

    def _describe(self, step: Step, history: _LossHistory, bad: list[str]) -> Incident:
        name, epoch = bad[0], step.epoch
        value, before = step.losses[name], history.finite.get(name)
        finite_terms = [term for term in step.losses if term not in bad and loss_priority(term) == LossPriority.TERM]
        if value == 0 and history.first_zero:
            step, value = history.first_zero, math.nan
            reason = HIDDEN.format(other_nan=history.other_nan)
        else:
            reason = f"The job reported {name} = {value}. An update made with such a loss ruins the weights."
            reason += f" Other terms are still finite: {', '.join(finite_terms[:4])}." if finite_terms else ""
        culprits = [term for term in bad if loss_priority(term) == LossPriority.TERM] if finite_terms else []
        from_start = before is None and step.number is not None and step.number <= FIRST_STEP and (epoch or 0) <= 1

        summary = f"{loss_in_words(name)} {'became' if before else 'is'} {'NaN' if math.isnan(value) else 'infinite'}"
        summary += at_step(step.number, epoch, step.origin.rank) + (", the very first step" if from_start else "")
        if others := [term for term in culprits if term != name]:
            summary += f", {'along with' if name in culprits else 'in'} {', '.join(others[:3])}"
        if before:
            summary += f"; its last finite value was {before.value:g}"
            summary += at_step(before.step.number) if before.step.number != step.number else ""
        onset = {}
        if (norm := history.first_bad_norm) and norm.position < step.position:
            summary += f". It began in the gradient, whose norm was not finite{at_step(norm.number) or ' before'}"
            onset = {GRADIENT_ONSET: norm.number}
        exploded = before is not None and abs(before.value) > EXPLOSION_FACTOR * max(before.smallest, 1)
        if rise := next((i for i in self.job.incidents if i.kind is Kind.DIVERGENCE and not i.resolved), None):
            exploded = True
            summary += f". It had begun to diverge{at_step(rise.step, rise.details.get('epoch')) or ' earlier'}"
        return Incident(
            kind=Kind.NAN_LOSS,
            severity=Severity.CRITICAL,
            summary=summary + ".",
            reason=reason,
            advice=_advice(culprits, from_start=from_start, exploded=exploded),
            step=step.number,
            steps_trained=step.position,
            rank=step.origin.rank,
            details={
                "name": name,
                "value": to_number(value),
                "terms": bad,
                "last_finite": before.value if before else None,
                "last_finite_step": before.step.number if before else None,
                **onset,
            },
            evidence=(*([before.step.evidence] if before else []), step.evidence),
        )


def _may_be_placeholder(step: Step, history: _LossHistory) -> bool:
    is_early = not history.finite and not step.epoch and (step.number or 0) <= MAX_ACCUMULATED_BATCHES
    return is_early and WORDS.placeholder_loss in step.printed.text


def _advice(culprits: list[str], *, from_start: bool, exploded: bool) -> str:
    term = f" Start with how {culprits[0]} is computed." if culprits else ""
    if from_start:
        return (
            "No update has been made yet, so the learning rate is not the cause. Check the data and labels for NaN, "
            f"empty or out-of-range values, the loaded weights, and the loss for a log or division of zero.{term}"
        )
    if exploded:
        return (
            "The loss grew without bound first, so training diverged. Try again "
            f"with a lower learning rate, a longer warm-up or gradient clipping.{term}"
        )
    return (
        "If it fails at the same step again, "
        "inspect that batch and look for a log or division of zero; if not, lower the learning rate, clip gradients, "
        f"or use bf16 in place of fp16.{term}"
    )
