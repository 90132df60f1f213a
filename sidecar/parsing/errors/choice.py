"""Chooses one of the rules that match a line, and the advice that fits the case."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.model import CAUSAL_ORDER, Kind, Role
from sidecar.observations.errors import OWN, Finding, Milestone, Stage
from sidecar.parsing.errors.finding import from_rule
from sidecar.parsing.errors.line import LogLine
from sidecar.rules.patterns import GIVEN_FIELDS, fits_frames, match
from sidecar.rules.schema import AdviceRule, Rule

MAX_KNOWN_STACKS = 32
MAX_NAME_CHARS = 80

_NOT_A_SETTING = re.compile(r"""[\s,'"]""")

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
    logs_traceback: bool = False
    """The traceback on the next lines belongs to this harmless message."""


def is_searched_for(rule: Rule) -> bool:
    """False for a rule that only says more about an error that has already been found."""
    return not (rule.within or rule.raised) and rule.means != "handled"


class Chooser:
    """Applies rules to a line. Of those that match, a user's beats a built-in one, a benign rule beats the others,
    and the inner message beats its wrapper.
    """

    def __init__(self, rules: Sequence[Rule], advice: Sequence[AdviceRule], own_ids: frozenset[str]) -> None:
        self._advice, self._own_ids = advice, own_ids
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
        matches = [(rule, spans) for rule, spans in matches if rule.means in ("nothing", "logged_traceback")]
        matches = [(rule, spans) for rule, spans in matches if rule.id in self._own_ids] or matches
        matches = [(rule, spans) for rule, spans in matches if not rule.raised] or matches
        if benign := next((rule for rule, _ in matches if rule.role is Role.BENIGN), None):
            return Choice(benign=benign, logs_traceback="logged_traceback" in meanings)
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

    def advised(self, finding: Finding, line: LogLine, frames: Sequence[str] = ()) -> Finding:
        """The finding with the first advice that fits, for each stage of training, which is not known here."""
        by_stage: dict[Stage, str] = {}
        fields = dict(finding.fields or {})
        for entry in self._advice:
            if not self._may_advise(entry, finding) or (spans := match(entry, line.text, frames)) is None:
                continue
            groups = {name: line.masked_part(*span).strip() for name, span in spans.items() if name not in GIVEN_FIELDS}
            fields = groups | fields
            if entry.when is None:
                finding = replace(finding, advice=entry.advice, has_advice_for_case=True)
                break
            by_stage.setdefault(entry.when, entry.advice)
        return replace(finding, advice_by_stage=by_stage, fields=fields)

    def _may_advise(self, entry: AdviceRule, finding: Finding) -> bool:
        """Built-in advice for a whole kind spares a user's rules, warnings, and the rules for particular exceptions."""
        if finding.rule in entry.applies_to:
            return True
        is_particular = finding.specificity == OWN or finding.fatality == "handled"
        is_particular |= finding.kind is Kind.EXCEPTION and "rule" in finding.details
        return finding.kind in entry.applies_to and (entry.id in self._own_ids or not is_particular)

    def _fitting_rules(self, frames: tuple[str, ...], other_thread: bool) -> list[Rule]:
        rules = [rule for rule in self._exception_rules if other_thread or not rule.aside]
        return [rule for rule in rules if fits_frames(rule, frames)]


def _milestone(matches: Sequence[tuple[Rule, dict[str, tuple[int, int]]]], line: LogLine) -> Milestone | None:
    for rule, spans in sorted(matches, key=lambda match: match[0].means == "recovered"):
        if rule.means != "nothing" and rule.means != "handled" and rule.means != "logged_traceback":
            name = _trial_name(line.masked_part(*spans["name"])) if "name" in spans else None
            settings = _NOT_A_SETTING.sub("", line.masked_part(*spans["settings"])) if "settings" in spans else None
            return Milestone(source=line.source, line=line.number, means=rule.means, name=name, settings=settings)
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
