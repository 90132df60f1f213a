"""The progress rules in force, ready to be matched: the built-in ones and those of the user's packs."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence

from sidecar.parsing.numbers import INTEGER, TO_SHAPE, VALUE, read_logged_number
from sidecar.rules.packs import RuleSet
from sidecar.rules.patterns import compiled
from sidecar.rules.progress import ProgressMeaning, ProgressRule
from sidecar.rules.schema import ProgressFormat

_AMOUNT = r"\d{1,15}(?:\.\d{1,3})?[kMGT]?"
_FILE_TYPES = "py|cc|cpp|cu|h|ckpt|pt|pth|h0|hdf0|keras|pkl|pdparams|params|safetensors|caffemodel|json|ya?ml|txt|log"
_PLACEHOLDERS = {
    "number": VALUE,
    "integer": INTEGER,
    "amount": _AMOUNT,
    "step": r"(?<![\d.])(?P<step>\d{1,12})",
    "epoch": r"(?<![\d.])(?P<epoch>\d{1,6})",
    "loss": rf"(?P<loss>{VALUE})",
    "step_of_total": rf"(?<![\d.])(?P<step>{_AMOUNT}) ?/ ?(?P<total>{_AMOUNT}|\?|--)",
    "tqdm_clock": r"\[\d{1,4}:\d\d(?::\d\d)?(?:<[\d:?]{1,12})?(?:, {1,4}[\d.?]{1,12}[kMG]? ?[\w/]{1,24})?",
    "launcher_tag": r"\[\d{1,6},\d{1,6}\]<std(?:out|err)>|\(\w{1,40} pid=[^)]{0,60}\)",
    "container_tag": r"[A-Za-z][\w.-]{0,60}[-_]\d{1,3} {1,40}\|(?= )",
    "file_type": _FILE_TYPES,
}
_PLACEHOLDER = re.compile(r"\{([a-z_]+)\}")


@functools.cache
def compile_rule(pattern: str) -> re.Pattern[str]:
    return re.compile(_PLACEHOLDER.sub(lambda found: _PLACEHOLDERS[found[1]], pattern))


class ProgressFormats:
    """Finds the rules that match a line's shape. A pattern is compiled only once a line holds one of its hints."""

    def __init__(self, built_in: Iterable[ProgressRule], own: Sequence[ProgressFormat] = ()) -> None:
        self.own = own
        self._rules: dict[ProgressMeaning, list[ProgressRule]] = {meaning: [] for meaning in ProgressMeaning}
        for rule in built_in:
            self._rules[rule.means].append(rule)

    def candidates(self, meaning: ProgressMeaning, shape: str) -> list[ProgressRule]:
        lower = shape.lower()
        return [rule for rule in self._rules[meaning] if not rule.hints or any(map(lower.__contains__, rule.hints))]

    def hints(self, *meanings: ProgressMeaning) -> list[str]:
        """A line with none of these matches no rule of those meanings."""
        return [hint for meaning in meanings for rule in self._rules[meaning] for hint in rule.hints or [""]]

    def first(self, meaning: ProgressMeaning, shape: str) -> ProgressRule | None:
        for rule in self.candidates(meaning, shape):
            if compile_rule(rule.pattern).search(shape):
                return rule
        return None

    def matches(self, meaning: ProgressMeaning, shape: str) -> Iterator[tuple[ProgressRule, re.Match[str]]]:
        for rule in self.candidates(meaning, shape):
            for found in compile_rule(rule.pattern).finditer(shape):
                yield rule, found

    def overwritten(self, meaning: ProgressMeaning, shape: str, filler: str) -> str:
        """The shape with each match replaced by as many fillers, so that offsets stay true."""
        for rule in self.candidates(meaning, shape):
            shape = compile_rule(rule.pattern).sub(lambda found: filler * len(found[0]), shape)
        return shape

    def own_matches(self, lines: bytes) -> Iterator[int]:
        """An offset in each line that one of the user's formats may match."""
        for entry in self.own:
            for found in compiled(f"(?m){entry.pattern}").finditer(lines):
                yield found.start()

    def own_values(self, line: str) -> tuple[str, dict[str, float]] | None:
        """The id and the numbers of the user's first format that captures a number. RE2 keeps this linear."""
        for entry in self.own:
            found = compiled(entry.pattern).search(line)
            numbers = (
                {name: read_logged_number(text or "") for name, text in found.groupdict().items()} if found else {}
            )
            if values := {name: number for name, number in numbers.items() if number is not None}:
                return entry.id, values
        return None


def progress_sample_failures(rules: RuleSet) -> Iterator[str]:
    """Where a built-in progress rule disagrees with its samples, or a user's format captures what is no number."""
    for rule in rules.built_in_progress_rules:
        formats = ProgressFormats([rule])
        for sample in (*rule.matches, *rule.ignores):
            shape = sample.encode().translate(TO_SHAPE).decode()
            if (formats.first(rule.means, shape) is not None) != (sample in rule.matches):
                yield f"progress rule {rule.id!r}: it is wrong about {sample!r}"
        if not rule.matches:
            yield f"progress rule {rule.id!r}: it has no sample in `matches`"
    for pack in rules.own_packs:
        for entry in pack.progress:
            for sample in entry.matches:
                found = compiled(entry.pattern).search(sample.rstrip("\n").rpartition("\n")[2])
                for name, text in found.groupdict().items() if found else ():
                    if text and read_logged_number(text) is None:
                        yield f"{pack.path}: rule {entry.id!r}: {name} is {text!r}, not a number, in {sample!r}"
