"""Of the rules that match one line, which has the say."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from sidecar.model import CAUSAL_ORDER, Evidence, Kind, Role
from sidecar.observations.errors import OWN, Finding
from sidecar.parsing.errors.finding import from_rule
from sidecar.rules.patterns import fits_frames, match
from sidecar.rules.schema import Rule

MAX_KNOWN_STACKS = 32

# On one line, "exception" is only ever the vaguest way to put it.
_INNER_FIRST: dict[Kind, int] = {
    kind: place for place, kind in enumerate(k for k in CAUSAL_ORDER if k is not Kind.EXCEPTION)
}


class Choice(NamedTuple):
    finding: Finding | None = None
    benign: bool = False
    milestone: Literal["recovered", "completed"] | None = None
    handled: bool = False


def is_searched_for(rule: Rule) -> bool:
    """The others only qualify an error that has been found."""
    return not (rule.within or rule.raised) and rule.means != "handled"


class Chooser:
    def __init__(self, rules: Sequence[Rule], own_ids: frozenset[str]) -> None:
        self._own_ids = own_ids
        self._exception_rules = [rule for rule in rules if rule.within or rule.raised]
        self._rules_for_stack = lru_cache(MAX_KNOWN_STACKS)(self._fitting)
        self._excuses = [rule for rule in rules if rule.means in ("handled", "recovered") and not rule.within]

    def is_handled(self, line: str) -> bool:
        """Whether the line says of its own error that it was dealt with."""
        return any(match(rule, line) is not None for rule in self._excuses)

    def for_exception(
        self, evidence: Evidence, rank: int | None, frames: tuple[str, ...] = (), *, aside: bool = False
    ) -> Choice:
        """By the rules that are not searched for, because they only apply to an exception's message."""
        return self.choose(self._rules_for_stack(frames, aside), evidence, rank, raised=True, frames=frames)

    def _fitting(self, frames: tuple[str, ...], aside: bool) -> list[Rule]:
        return [rule for rule in self._exception_rules if (aside or not rule.aside) and fits_frames(rule, frames)]

    def choose(
        self,
        rules: Sequence[Rule],
        evidence: Evidence,
        rank: int | None,
        *,
        raised: bool = False,
        frames: Sequence[str] = (),
    ) -> Choice:
        """The user's rules beat the built-in ones, a benign rule the others, and the inner message its wrapper."""
        matches = [(rule, fields) for rule in rules if (fields := match(rule, evidence.text, frames)) is not None]
        meanings = {rule.means for rule, _ in matches}
        matches = [(rule, fields) for rule, fields in matches if rule.means == "nothing"]
        matches = [(rule, fields) for rule, fields in matches if rule.id in self._own_ids] or matches
        matches = [(rule, fields) for rule, fields in matches if not rule.raised] or matches
        if any(rule.role is Role.BENIGN for rule, _ in matches):
            return Choice(benign=True)
        findings = [
            finding
            for rule, fields in matches
            if rule.id in self._own_ids or not (raised and _is_a_failed_check(rule))
            if (finding := from_rule(rule, fields, evidence, rank, own=rule.id in self._own_ids))
        ]
        return Choice(
            finding=min(findings, key=_vagueness, default=None),
            milestone="completed" if "completed" in meanings else "recovered" if "recovered" in meanings else None,
            handled="handled" in meanings,
        )


def _is_a_failed_check(rule: Rule) -> bool:
    """Several libraries raise theirs as an exception instead of aborting."""
    return rule.kind is Kind.NATIVE_ABORT and rule.role is Role.CAUSE


def _vagueness(finding: Finding) -> tuple[bool, int, bool, int]:
    if finding.specificity == OWN:
        return False, 0, False, OWN
    place = _INNER_FIRST.get(finding.kind, len(_INNER_FIRST))
    return finding.role is Role.WRAPPER, place, not finding.counted, finding.specificity
