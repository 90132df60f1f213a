"""Applies a rule's patterns to a line, and fills in its words. RE2 never backtracks, whoever wrote the pattern."""

import functools
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

import re2

from sidecar.rules.schema import AdviceRule, Rule

GIVEN_FIELDS = frozenset({"message", "site", "outcome"})
"""What every template may use besides its pattern's own groups."""

_MAX_WORD_CHARS = 40
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_OPTIONAL = re.compile(r"\[\[(.*?)\]\]")
_SITE = re.compile(r"\b[\w.-]{1,60}\.(?:cuh?|h|hpp|cc|cpp|c|hip|py):\d+")


class PatternError(ValueError):
    pass


@functools.cache
def compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_nl = True
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0]
        raise PatternError(reason.decode(errors="replace") if isinstance(reason, bytes) else reason) from None


def match(rule: Rule | AdviceRule, line: str, frames: Sequence[str] = ()) -> dict[str, tuple[int, int]] | None:
    """Where each field is in the line, if the rule applies. `frames` are the lines of the traceback that ends in it."""
    found = next(filter(None, (compiled(pattern).search(line) for pattern in rule.patterns or ("^",))), None)
    if not found or (rule.unless and compiled(rule.unless).search(line)):
        return None
    if not fits_frames(rule, frames):
        return None
    spans = {"message": (_start_of_word(line, found.start()), len(line))}
    for site in _SITE.finditer(line, 0, found.end()):
        spans["site"] = site.span()
    spans |= {name: found.span(group) for name, group in found.re.groupindex.items()}
    return {name: (start, end) for name, (start, end) in spans.items() if line[start:end].strip()}


def _start_of_word(line: str, at: int) -> int:
    """A pattern may begin inside a word, as `Error:` does in `ValueError:`."""
    if not (line[at : at + 1].isalpha() or line.startswith(".", at)):
        return at
    before = line[max(0, at - _MAX_WORD_CHARS) : at]
    return at - len(before) + len(before.rstrip(string.ascii_letters + "_"))


def fits_frames(rule: Rule | AdviceRule, frames: Sequence[str]) -> bool:
    return not rule.within or compiled(rule.within).search("\n".join(frames)) is not None


def group_names(patterns: Sequence[str]) -> set[str]:
    return {name for pattern in patterns for name in compiled(pattern).groupindex}


def placeholders(template: str) -> set[str]:
    return set(_PLACEHOLDER.findall(template))


def fill(template: str, fields: Mapping[str, str]) -> str:
    """Replaces each `{name}`. A part in `[[ ]]` is left out unless all of its fields are known."""
    template = _OPTIONAL.sub(lambda part: part[1] if placeholders(part[1]) <= fields.keys() else "", template)

    def value(placeholder: re.Match[str]) -> str:
        text = fields.get(placeholder[1], "?")
        return text.rstrip(".!:, ") if template.startswith(".", placeholder.end()) else text

    return _PLACEHOLDER.sub(value, template)
