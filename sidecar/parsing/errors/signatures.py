"""The compiled rules, and their form in the cache."""

import zlib
from collections.abc import Iterable
from functools import cached_property

import msgspec

from sidecar import __version__
from sidecar.model import Role
from sidecar.parsing.errors.choice import Chooser, is_searched_for
from sidecar.parsing.errors.messages import STRUCTURE
from sidecar.parsing.errors.repeats import RepeatFinder
from sidecar.parsing.prefilter import Index, Prefilter, build_index
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.rules.packs import RuleSet
from sidecar.rules.progress import ProgressRule
from sidecar.rules.schema import AdviceRule, Rule

_CHECKSUM_BYTES = 4


class _Compiled(msgspec.Struct, frozen=True):
    made_from: str
    line_rules: list[Rule]
    other_rules: list[Rule]
    advice: list[AdviceRule]
    index: Index
    progress_rules: list[ProgressRule]


class Signatures:
    """The compiled rules, shared by all logs. `cached` is an earlier `serialized()`, used if it still fits."""

    def __init__(self, rules: RuleSet, cached: bytes | None = None) -> None:
        self.rules = rules
        made_from = f"{__version__} {rules.fingerprint} {STRUCTURE}"
        try:
            self._compiled = _restore(cached or b"", made_from)
            self.prefilter = Prefilter(self._compiled.index)
            self.from_cache = True
        except (ValueError, msgspec.DecodeError):
            line_rules = [rule for rule in rules.rules if is_searched_for(rule)]
            index = build_index([*(rule.patterns for rule in line_rules), [STRUCTURE]])
            other_rules = [rule for rule in rules.rules if not is_searched_for(rule)]
            progress_rules = [rule for rule in rules.built_in_progress_rules if rule.id not in rules.silenced]
            self._compiled = _Compiled(made_from, line_rules, other_rules, rules.advice, index, progress_rules)
            self.prefilter = Prefilter(index)
            self.from_cache = False
        self.benign_numbers = frozenset(
            number
            for number, rule in enumerate(self._compiled.line_rules)
            if rule.role is Role.BENIGN and rule.means == "nothing"
        )
        """The numbers of the rules that cannot make a line worth reading by themselves."""
        self.progress_formats = ProgressFormats(self._compiled.progress_rules, rules.own_progress_formats)
        self.chooser = Chooser(
            self._compiled.line_rules + self._compiled.other_rules, self._compiled.advice, rules.own_ids
        )

    @cached_property
    def repeat_finder(self) -> RepeatFinder:
        """Compiled only when a log turns out to need it."""
        return RepeatFinder(self._compiled.line_rules + self._compiled.other_rules)

    def serialized(self) -> bytes:
        body = msgspec.msgpack.encode(self._compiled)
        return _checksum(body) + body

    def numbered(self, numbers: Iterable[int]) -> list[Rule]:
        """The rules behind the prefilter's numbers, in order of precedence."""
        rules = self._compiled.line_rules
        return [rules[number] for number in sorted(numbers) if number < len(rules)]


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES)


def _restore(cached: bytes, made_from: str) -> _Compiled:
    checksum, body = cached[:_CHECKSUM_BYTES], cached[_CHECKSUM_BYTES:]
    if checksum == _checksum(body):
        compiled = msgspec.msgpack.decode(body, type=_Compiled)
        if compiled.made_from == made_from:
            return compiled
    raise ValueError("the cache is damaged or stale")
