"""A loss term that is not finite beside a total that is. It cannot be part of that total, so it is only a warning."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from sidecar.detectors.base import Context
from sidecar.detectors.nan_state import NanState
from sidecar.job.steps import Step
from sidecar.model import Incident, Severity
from sidecar.parsing.names import LossPriority, loss_priority

KEY = "loss:term"
TOTALS_AS_PROOF = 3
"""A run must show this many finite totals, one lower than the first, or it fails if it ends with the term NaN."""

REASON = (
    "The total loss is still finite, so this term seems to be left out of it. That is usual for the mean of nothing, "
    "as when a batch has no example of a class."
)
ADVICE = "Nothing is needed if the term is only logged. If it should be trained, check its labels and its divisor."
UNPROVEN = "The total loss was still finite, but the run ended before it showed that training goes on."


@dataclass(slots=True)
class _Totals:
    """The total loss, from the first time that a term was not finite."""

    first: float
    last: float
    count: int = 1
    fell: bool = False

    def add(self, total: float) -> None:
        if total != self.last:
            self.count += 1
        self.fell |= total < self.first
        self.last = total


def is_beside_a_total(step: Step, bad: list[str]) -> bool:
    main = next(iter(step.losses))
    return loss_priority(main) < LossPriority.AVERAGE and all(loss_priority(name) == LossPriority.TERM for name in bad)


class LossTerms:
    def __init__(self, context: Context) -> None:
        self._context, self._store = context, context.store
        self._state = NanState(context, KEY)
        self._name = ""
        self._totals: _Totals | None = None

    def add_bad(self, step: Step, name: str, describe: Callable[[], Incident]) -> None:
        def as_warning() -> Incident:
            return replace(describe(), severity=Severity.WARNING, reason=REASON, advice=ADVICE)

        total = next(iter(step.losses.values()))
        self._name, self._totals = name, self._totals or _Totals(total, total)
        self._totals.add(total)
        self._state.add_bad(step, as_warning)

    def add_good(self, step: Step) -> None:
        if self._totals and self._name in step.losses:
            self._totals.add(next(iter(step.losses.values())))
            self._state.add_good(step)

    def finish(self) -> None:
        self._state.finish()
        totals, known = self._totals, self._store.get(KEY)
        if totals and known and not known.resolved and not (totals.fell and totals.count >= TOTALS_AS_PROOF):
            self._store.put(KEY, replace(known, severity=Severity.CRITICAL, reason=UNPROVEN))

    def withdraw(self) -> None:
        """Called when the total has failed too: its incident names the terms."""
        if self._store.is_open(KEY):
            self._store.withdraw(KEY)
            self._state, self._totals = NanState(self._context, KEY), None
