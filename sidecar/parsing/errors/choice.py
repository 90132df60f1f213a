"""Chooses one of the rules that match a line."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from sidecar.model import CAUSAL_ORDER, Kind, Role
from sidecar.observations.errors import OWN, Finding, Milestone
from sidecar.parsing.errors.finding import from_rule
from sidecar.parsing.errors.line import LogLine
from sidecar.rules.patterns import fits_frames, match
from sidecar.rules.schema import Rule

MAX_KNOWN_STACKS = 32
MAX_NAME_CHARS = 80

# On one line, "exception" is only ever the vaguest way to put it.
_INNER_FIRST: dict[Kind, int] = {
    kind: place for place, kind in enumerate(k for k in CAUSAL_ORDER if k is not Kind.EXCEPTION)
}


class Choice(NamedTuple):
    finding: Finding | None = None
    benign: Rule | None = None
    """The rule that says that the line is no error."""
    milestone: Milestone | None = None
    handled: bool = False


def is_searched_for(rule: Rule) -> bool:
    """False for a rule that only says more about an error that has already been found."""
    return not (rule.within or rule.raised) and rule.means != "handled"


class Chooser:
    """Applies rules to a line. Of those that match, a user's beats a built-in one, a benign rule beats the others,
    and the inner message beats its wrapper.
    """

    def __init__(self, rules: Sequence[Rule], own_ids: frozenset[str]) -> None:
        self._own_ids = own_ids
        self._exception_rules = [rule for rule in rules if rule.within or rule.raised]
        self._rules_for_stack = lru_cache(MAX_KNOWN_STACKS)(self._fitting_rules)
        self._handled_rules = [rule for rule in rules if rule.means in ("handled", "recovered") and not rule.within]

    def is_handled(self, line: LogLine) -> bool:
        """Whether the line says of its own error that it was dealt with."""
        return any(match(rule, line.text) is not None for rule in self._handled_rules)

    def for_exception(self, line: LogLine, frames: tuple[str, ...] = (), *, other_thread: bool = False) -> Choice:
        """Chooses among the rules that are not searched for, because they only apply to an exception's message."""
        return self.choose(self._rules_for_stack(frames, other_thread), line, raised=True, frames=frames)

    def choose(
        self, rules: Sequence[Rule], line: LogLine, *, raised: bool = False, frames: Sequence[str] = ()
    ) -> Choice:
        matches = [(rule, spans) for rule in rules if (spans := match(rule, line.text, frames)) is not None]
        meanings = {rule.means for rule, _ in matches}
        milestone = _milestone(matches, line)
        matches = [(rule, spans) for rule, spans in matches if rule.means == "nothing"]
        matches = [(rule, spans) for rule, spans in matches if rule.id in self._own_ids] or matches
        matches = [(rule, spans) for rule, spans in matches if not rule.raised] or matches
        if benign := next((rule for rule, _ in matches if rule.role is Role.BENIGN), None):
            return Choice(benign=benign)
        findings = [
            finding
            for rule, spans in matches
            if rule.id in self._own_ids or not (raised and _is_a_failed_check(rule))
            if (finding := from_rule(rule, spans, line, own=rule.id in self._own_ids))
        ]
        return Choice(
            finding=min(findings, key=_vagueness, default=None),
            milestone=milestone,
            handled="handled" in meanings,
        )

    def _fitting_rules(self, frames: tuple[str, ...], other_thread: bool) -> list[Rule]:
        rules = [rule for rule in self._exception_rules if other_thread or not rule.aside]
        return [rule for rule in rules if fits_frames(rule, frames)]


def _milestone(matches: Sequence[tuple[Rule, dict[str, tuple[int, int]]]], line: LogLine) -> Milestone | None:
    for rule, spans in sorted(matches, key=lambda match: match[0].means == "recovered"):
        if rule.means != "nothing" and rule.means != "handled":
            name = _trial_name(line.masked_part(*spans["name"])) if "name" in spans else None
            return Milestone(source=line.source, line=line.number, means=rule.means, name=name)
    return None


def _trial_name(text: str) -> str:
    """One spelling for "Fold: 02" and "fold_2"; a bare number is a trial's."""
    if numbered := re.fullmatch(r"([A-Za-z]*)[\W_]*(\d{1,9})", text):
        return f"{numbered[1].lower() or 'trial'} {int(numbered[2])}"
    return text[:MAX_NAME_CHARS]


def _is_a_failed_check(rule: Rule) -> bool:
    """Several libraries raise a failed check as an exception instead of aborting."""
    return rule.kind is Kind.NATIVE_ABORT and rule.role is Role.CAUSE


def _vagueness(finding: Finding) -> tuple[bool, int, bool, int]:
    if finding.specificity == OWN:
        return False, 0, False, OWN
    place = _INNER_FIRST.get(finding.kind, len(_INNER_FIRST))
    return finding.role is Role.WRAPPER, place, not finding.counted, finding.specificity
