"""Finds plain texts of which every match of a pattern must hold one.

Hyperscan compiles a thousand literals in milliseconds, where the patterns themselves would take it seconds.
"""

import re
from typing import NamedTuple

MIN_BYTES = 2
RARE_ENOUGH_BYTES = 14
MAX_ALTERNATIVES = 100

_TOKEN = re.compile(
    r"""\\Q.*?(?:\\E|$) | \\[pPx]\{[^}]*\} | \\[pP]. | \\x.. | \\[0-7]{1,3} | \\.
      | \[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]
      | \(\?P?<\w+> | \(\?[a-zA-Z-]*[:)] | . """,
    re.VERBOSE | re.DOTALL,
)
_REPEAT = re.compile(r"(?:[*+?]|\{(?P<least>\d+)(?:,\d*)?\})\??")
_SMALL_CLASS = re.compile(r"\[[^\\^\[\]-]{1,3}-?\]")
_CASELESS = re.compile(r"\(\?[a-zA-Z]*i")

Texts = frozenset[str]
_ANYTHING: Texts = frozenset({""})


class _PatternPart(NamedTuple):
    """Every match of this part of a pattern holds one of `texts`; if `exact`, it is one of them."""

    texts: Texts = _ANYTHING
    exact: bool = False


def is_caseless(pattern: str) -> bool:
    return _CASELESS.search(pattern) is not None


def required_literals(pattern: str) -> list[str]:
    """Empty if the pattern has none that are long enough to be worth a search. The pattern must be valid."""
    texts = _Parser(pattern).alternatives().texts
    if _shortest(texts) < MIN_BYTES:
        return []
    return sorted(text for text in texts if not any(other in text for other in texts - {text}))


def _shortest(texts: Texts) -> int:
    return min(len(text.encode()) for text in texts)


def _rarity(texts: Texts) -> tuple[int, int]:
    return min(_shortest(texts), RARE_ENOUGH_BYTES), -len(texts)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._at, self._caseless = pattern, 0, is_caseless(pattern)

    def alternatives(self) -> _PatternPart:
        branches = [self._sequence()]
        while self._pattern.startswith("|", self._at):
            self._at += 1
            branches.append(self._sequence())
        return _PatternPart(frozenset().union(*(b.texts for b in branches)), all(b.exact for b in branches))

    def _sequence(self) -> _PatternPart:
        choices: list[Texts] = []
        run = _ANYTHING
        while self._at < len(self._pattern) and self._pattern[self._at] not in "|)":
            part = self._repeated(self._atom())
            if part.exact and (len(part.texts) == 1 or len(run) * len(part.texts) <= MAX_ALTERNATIVES):
                run = frozenset(head + tail for head in run for tail in part.texts)
            else:
                choices += [run, part.texts]
                run = part.texts if part.exact else _ANYTHING
        return _PatternPart(max([*choices, run], key=_rarity), exact=not choices)

    def _repeated(self, part: _PatternPart) -> _PatternPart:
        if not (repeat := _REPEAT.match(self._pattern, self._at)):
            return part
        self._at = repeat.end()
        if repeat[0][0] == "?" and part.exact:
            return _PatternPart(part.texts | _ANYTHING, exact=True)
        return _PatternPart(part.texts) if repeat[0][0] == "+" or int(repeat["least"] or 0) else _PatternPart()

    def _atom(self) -> _PatternPart:
        found = _TOKEN.match(self._pattern, self._at)
        assert found
        token, self._at = found[0], found.end()
        if token in ("^", "$", r"\b", r"\B") or (token[0] == "(" and token[-1] == ")"):
            return _PatternPart(exact=True)
        if token[0] == "(":
            group = self.alternatives()
            self._at += 1
            return group
        if _SMALL_CLASS.fullmatch(token):
            return self._one_of(token[1:-1])
        if (len(token) == 1 and token != ".") or (len(token) == 2 and token[0] == "\\" and not token[1].isalnum()):
            return self._one_of(token[-1])
        return _PatternPart()

    def _one_of(self, characters: str) -> _PatternPart:
        if not self._caseless:
            return _PatternPart(frozenset(characters), exact=True)
        # Hyperscan folds the case of ASCII letters only.
        if any(not c.isascii() and c.lower() != c.upper() for c in characters):
            return _PatternPart()
        return _PatternPart(frozenset(characters.lower()), exact=True)
