"""`nan_validation`: the validation loss stays NaN or infinite while the training loss is finite."""

import math
from dataclasses import dataclass

from cachetools import FIFOCache

from sidecar.detectors.base import Context, Detector
from sidecar.job.loss_windows import MAX_CURVES
from sidecar.job.steps import Origin, Step
from sidecar.model import Incident, Kind, Severity, to_number
from sidecar.observations import Observation
from sidecar.parsing.names import LossPriority, loss_priority
from sidecar.text import at_step

KEY = "validation:nan"
EVALUATIONS = 3
EVALUATIONS_IN_DOUBT = 12
"""On a line with the training loss, NaN may only mean that this epoch had no evaluation."""
MAX_EVALUATIONS = 100


@dataclass(slots=True)
class _Validation:
    """One validation loss from one origin."""

    evaluation: object = None
    """What tells the latest evaluation from the next."""
    finite: Step | None = None
    always_evaluated: bool = False
    """It has been finite twice in a row."""
    first_bad: Step | None = None
    bad: int = 0
    training_was_nan: bool = False
    """At the latest bad evaluation. By the end, the job's progress may be another trial's."""
    longest: int = 0
    """The most evaluations in a row that were not finite, and were followed by a finite one."""


class NanValidationDetector(Detector):
    wants = (Step,)
    per_attempt = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._validations: FIFOCache[tuple[Origin, str], _Validation] = FIFOCache(MAX_CURVES)
        self._has_total = False

    def observe(self, observation: Observation) -> None:
        if not isinstance(observation, Step) or not observation.validation_losses:
            return
        step = observation
        name, value = next(iter(step.validation_losses.items()))
        self._has_total = self._has_total or loss_priority(name) != LossPriority.TERM
        validation = self._validations.get((step.origin, name)) or _Validation()
        self._validations[step.origin, name] = validation
        evaluation = _evaluation_of(step)
        is_new, validation.evaluation = evaluation != validation.evaluation, evaluation
        if math.isfinite(value):
            validation.always_evaluated |= is_new and validation.finite is not None and not validation.bad
            self._recover(validation, name, step)
        elif is_new or not validation.bad:
            validation.first_bad, validation.bad = validation.first_bad or step, validation.bad + 1
            validation.training_was_nan = isinstance(self.job.progress.loss, str)
            in_doubt = step.training and not validation.always_evaluated
            self._judge(validation, name, EVALUATIONS_IN_DOUBT if in_doubt else EVALUATIONS)

    def finish(self) -> None:
        for (_, name), validation in self._validations.items():
            in_doubt = validation.first_bad and validation.first_bad.training and validation.finite
            if not in_doubt or validation.always_evaluated:
                self._judge(validation, name, EVALUATIONS)

    def _recover(self, validation: _Validation, name: str, step: Step) -> None:
        known = self.store.get(KEY)
        is_news = validation.bad > 0 or not step.late
        if known and is_news and (known.details.get("name"), known.rank) == (name, step.origin.rank):
            if step.training and validation.bad and not validation.always_evaluated:
                self.store.withdraw(KEY)
            else:
                self.store.retire(KEY)
        validation.longest = max(validation.longest, validation.bad)
        validation.finite, validation.first_bad, validation.bad = step, None, 0

    def _judge(self, validation: _Validation, name: str, needed: int) -> None:
        first, before = validation.first_bad, validation.finite
        needed = min(MAX_EVALUATIONS, max(needed, 2 * validation.longest))
        if not first or validation.bad < needed or validation.training_was_nan or self.store.get(KEY):
            return
        value, training_loss = first.validation_losses[name], self.job.progress.loss
        # A script's best loss so far starts at infinity. Hugging Face shows a NaN training loss as 0.
        is_placeholder = first.training and before is None and math.isinf(value)
        is_detail = self._has_total and loss_priority(name) == LossPriority.TERM
        if is_placeholder or is_detail or not training_loss or isinstance(training_loss, str):
            return
        where = at_step(_step_of(first), first.printed.epoch or first.epoch, first.origin.rank)
        state = "NaN" if math.isnan(value) else "infinite"
        if before:
            summary = f"became {state}{where}, after {before.validation_losses[name]:g}, and has stayed so"
            advice = (
                "What changes only at evaluation is the usual cause: batch normalisation's running statistics, "
                "averaged (EMA) weights, or an overflow in fp16. Look for NaN in the model's buffers."
            )
        else:
            summary = f"has been {state} since the first evaluation{where}"
            advice = (
                "One bad sample spoils the mean: look for a validation sample whose labels are all masked or cut off, "
                "for NaN in the data, and for an empty validation set."
            )
        incident = Incident(
            kind=Kind.NAN_VALIDATION,
            severity=Severity.WARNING,
            summary=f"The validation loss ({name}) {summary}.",
            reason="The training loss is finite, but early stopping and the choice of the best checkpoint cannot work.",
            advice=advice,
            step=_step_of(first),
            steps_trained=_step_of(first) if first.late else first.position,
            rank=first.origin.rank,
            details={"name": name, "value": to_number(value)},
            evidence=(*([before.evidence] if before else []), first.evidence),
        )
        self.store.put(KEY, incident)


def _evaluation_of(step: Step) -> object:
    """An evaluation prints many lines while training stands still, and a bar repeats its result for a whole epoch."""
    if step.training:
        return step.position if step.epoch is None else int(step.epoch)
    return (step.printed.step, step.printed.epoch) if step.late else (step.position, step.printed.epoch)


def _step_of(step: Step) -> int | None:
    """A metrics file names the step itself. In a log, an evaluation's own number may count its batches."""
    return step.printed.step if step.late else step.number
