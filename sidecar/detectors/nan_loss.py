"""`nan_loss`: a training loss that is not finite, printed or evident."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from sidecar.detectors.base import Detector, Run
from sidecar.detectors.episodes import Episodes
from sidecar.detectors.phrases import at_step, evidence_of, subject
from sidecar.detectors.recency import Origin, RecentTable
from sidecar.detectors.terms import TermWatch, is_beside_a_total
from sidecar.model import Incident, Kind, Severity, to_number
from sidecar.observations import Observation, Reading
from sidecar.parsing.names import LIGHTNING_PLACEHOLDER, MAX_LOSS_NAMES, Standing, standing_of

KEY = "loss:nan"
FORGET_TERM_AFTER_READINGS = 64
"""A term that was NaN and is no longer printed does not keep the incident open."""
FIRST_STEP = 1
MAX_ACCUMULATED_BATCHES = 32
"""Lightning 1 shows `loss=nan` until its first update."""
EXPLOSION_FACTOR = 100
SUDDEN_ZERO = 1e-3
"""A loss that is exactly 0 right after being above this was not simply rounded down."""
NO_LOSS_AFTER_SECONDS = 120.0
NO_LOSS = (
    "No training loss was seen, so a NaN would go unnoticed. Print the loss, name a metrics file with --metrics, "
    "or describe the format in a rule pack."
)
HIDDEN = (
    "The loss is logged as exactly 0 while the {witness} is NaN. Hugging Face's Trainer leaves non-finite losses out "
    "of its logs (logging_nan_inf_filter), so this is how a NaN looks there."
)


class _Finite(NamedTuple):
    reading: Reading
    step: int | None
    value: float
    smallest: float


@dataclass(slots=True)
class _History:
    """What one source and rank has shown."""

    finite: RecentTable[str, _Finite] = field(default_factory=lambda: RecentTable(MAX_LOSS_NAMES))
    bad: RecentTable[str, int] = field(default_factory=lambda: RecentTable(MAX_LOSS_NAMES))
    """The terms that are not finite, and at which reading each was last seen."""
    readings: int = 0
    zeros: int = 0
    first_zero: tuple[Reading, int | None] | None = None
    """Where the loss fell to exactly 0, if it still is."""
    witness: str | None = None
    """What else is NaN, and so gives a hidden NaN away."""
    held: tuple[Reading, Incident] | None = None
    """A first NaN that may be a placeholder."""


class LossDetector(Detector):
    wants = (Reading,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._histories: RecentTable[Origin, _History] = RecentTable()
        self._episodes = Episodes(run, KEY)
        self._terms = TermWatch(run)

    def observe(self, observation: Observation) -> None:
        if not isinstance(observation, Reading) or (not observation.losses and observation.grad_norm is None):
            return
        origin = observation.source, observation.rank
        history = self._histories.get(origin)
        if history is None:
            history = self._histories[origin] = _History()
        if not observation.training:
            self._judge_validation(observation, history)
            return
        if observation.grad_norm is not None:
            history.witness = "gradient norm" if math.isnan(observation.grad_norm) else None
        if observation.losses:
            self._judge(observation, history)

    def tick(self) -> None:
        self._admit_blindness(self.run.now - self.run.started_at >= NO_LOSS_AFTER_SECONDS)

    def finish(self) -> None:
        for history in self._histories.values():
            if history.held:
                self._fail(history.held[0], history, ["loss"])
        self._episodes.finish()
        self._terms.finish()
        self._admit_blindness(True)

    def _admit_blindness(self, due: bool) -> None:
        if self.run.tracker.main_name is not None:
            self.run.blind_spots.pop("no_loss", None)
        elif due:
            self.run.blind_spots["no_loss"] = NO_LOSS

    def _judge(self, reading: Reading, history: _History) -> None:
        history.readings += 1
        main = next(iter(reading.losses))
        bad = [name for name, value in reading.losses.items() if not math.isfinite(value)]
        if standing_of(main) < Standing.AVERAGE:
            self._follow_zeros(reading, history, main)
            # With no finite loss to compare, one 0 may be a real one at a step that overflowed.
            if history.first_zero and history.witness and (main in history.finite or history.zeros > 1):
                bad.insert(0, main)
        if not bad:
            history.held = None
            self._terms.good(reading)
        elif _may_be_placeholder(reading, history):
            history.held = history.held or (reading, self._describe(reading, history, bad))
        elif is_beside_a_total(reading, bad):
            self._terms.bad(reading, bad[0], lambda: self._describe(reading, history, bad))
            for name in bad:
                history.bad.pop(name, None)
        else:
            self._fail(reading, history, bad)
        for name, value in reading.losses.items():
            if name not in bad and not (name == main and history.first_zero):
                before = history.finite.get(name)
                smallest = min(abs(value), before.smallest) if before else abs(value)
                history.finite[name] = _Finite(reading, self.run.tracker.step, value, smallest)
        for name, seen_at in list(history.bad.items()):
            is_superseded = not bad and standing_of(main) < standing_of(name) < Standing.TERM
            is_gone = history.readings - seen_at > FORGET_TERM_AFTER_READINGS
            if name not in bad and (name in reading.losses or is_superseded or is_gone):
                del history.bad[name]
        if not history.bad:
            self._episodes.good(reading)

    def _follow_zeros(self, reading: Reading, history: _History, name: str) -> None:
        """Hugging Face leaves non-finite losses out of its average, which then comes to exactly 0."""
        if reading.losses[name] != 0:
            history.zeros, history.first_zero = 0, None
            if history.witness != "gradient norm":
                history.witness = None
            return
        history.zeros += 1
        before = history.finite.get(name)
        if reading.grad_norm is not None and math.isfinite(reading.grad_norm):
            history.first_zero = None  # a real 0
        elif history.zeros == 1 and (before is None or abs(before.value) > SUDDEN_ZERO):
            history.first_zero = reading, self.run.tracker.step

    def _judge_validation(self, reading: Reading, history: _History) -> None:
        """Older versions log no gradient norm, and the first sign beside the zeros is the evaluation loss."""
        if history.first_zero and history.zeros > 1 and any(map(math.isnan, reading.losses.values())):
            history.witness = history.witness or "validation loss"
            zero = history.first_zero[0]
            self._fail(zero, history, [next(iter(zero.losses))])

    def _fail(self, reading: Reading, history: _History, names: list[str]) -> None:
        held, history.held = history.held, None
        self._terms.give_way()
        self._episodes.bad(
            reading, self.run.tracker.position, lambda: held[1] if held else self._describe(reading, history, names)
        )
        for name in names:
            history.bad[name] = history.readings

    def _describe(self, reading: Reading, history: _History, bad: list[str]) -> Incident:
        name, step, epoch = bad[0], self.run.tracker.step, self.run.tracker.epoch
        value, before = reading.losses[name], history.finite.get(name)
        finite_terms = [term for term in reading.losses if term not in bad and standing_of(term) == Standing.TERM]
        if value == 0 and history.first_zero:
            (reading, step), value = history.first_zero, math.nan
            reason = HIDDEN.format(witness=history.witness)
        else:
            reason = f"The job reported {name} = {value}. An update made with such a loss ruins the weights."
            reason += f" Other terms are still finite: {', '.join(finite_terms[:4])}." if finite_terms else ""
        culprits = [term for term in bad if standing_of(term) == Standing.TERM] if finite_terms else []
        from_start = before is None and step is not None and step <= FIRST_STEP and (epoch or 0) <= 1

        summary = f"{subject(name)} {'became' if before else 'is'} {'NaN' if math.isnan(value) else 'infinite'}"
        summary += at_step(step, epoch, reading.rank) + (", the very first step" if from_start else "")
        if others := [term for term in culprits if term != name]:
            summary += f", {'along with' if name in culprits else 'in'} {', '.join(others[:3])}"
        if before:
            summary += f"; its last finite value was {before.value:g}"
            summary += at_step(before.step) if before.step != step else ""
        exploded = before is not None and abs(before.value) > EXPLOSION_FACTOR * max(before.smallest, 1)
        return Incident(
            kind=Kind.NAN_LOSS,
            severity=Severity.CRITICAL,
            summary=summary + ".",
            reason=reason,
            advice=_advice(culprits, from_start=from_start, exploded=exploded),
            step=step,
            rank=reading.rank,
            details={
                "name": name,
                "value": to_number(value),
                "terms": bad,
                "last_finite": before.value if before else None,
                "last_finite_step": before.step if before else None,
            },
            evidence=(*([evidence_of(before.reading)] if before else []), evidence_of(reading)),
        )


def _may_be_placeholder(reading: Reading, history: _History) -> bool:
    is_early = not history.finite and not reading.epoch and (reading.step or 0) <= MAX_ACCUMULATED_BATCHES
    return is_early and LIGHTNING_PLACEHOLDER in reading.text


def _advice(culprits: list[str], *, from_start: bool, exploded: bool) -> str:
    term = f" Start with how {culprits[0]} is computed." if culprits else ""
    if from_start:
        return (
            "No update has been made yet, so the learning rate is not the cause. Check the data and labels for NaN, "
            f"empty or out-of-range values, the loaded weights, and the loss for a log or division of zero.{term}"
        )
    if exploded:
        return (
            "The loss grew without bound first, so training diverged. Resume from a checkpoint from before the rise, "
            f"with a lower learning rate, a longer warm-up or gradient clipping.{term}"
        )
    return (
        "Checkpoints from here on are probably ruined: resume from an earlier one. If it fails at the same step again, "
        "inspect that batch and look for a log or division of zero; if not, lower the learning rate, clip gradients, "
        f"or use bf16 in place of fp16.{term}"
    )
