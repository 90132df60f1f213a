"""Checks rules against their own samples."""

from collections.abc import Iterator

from sidecar.rules.patterns import compiled, group_names, match
from sidecar.rules.schema import AdviceRule, Pack, ProgressFormat, Rule

Entry = Rule | AdviceRule | ProgressFormat


def sample_failures(pack: Pack) -> Iterator[str]:
    advice = [entry for entry in pack.advice if entry.patterns or entry.within]
    entries: tuple[Entry, ...] = (*pack.rules, *advice, *pack.progress)
    for entry in entries:
        yield from (f"{pack.path}: rule {entry.id!r}: {failure}" for failure in _failures(entry))


def _failures(entry: Entry) -> Iterator[str]:
    if not entry.matches:
        yield "it has no sample in `matches`"
    filled: set[str] = set()
    for sample in entry.matches:
        fields = _fields(entry, sample)
        if fields is None:
            yield f"it does not match {sample!r}"
            return
        filled |= fields.keys()
    if entry.matches:
        yield from (f"no sample fills the group {g!r}" for g in sorted(group_names(entry.patterns) - filled))
        for pattern in entry.patterns:
            if not any(compiled(pattern).search(sample) for sample in entry.matches):
                yield f"no sample exercises the pattern {pattern!r}"
    yield from (f"it matches {s!r}, which it should ignore" for s in entry.ignores if _fields(entry, s) is not None)


def _fields(entry: Entry, sample: str) -> dict[str, str] | None:
    """In a sample of several lines, the last is the message and the others are its traceback."""
    *frames, line = sample.rstrip("\n").split("\n")
    if isinstance(entry, Rule | AdviceRule):
        spans = match(entry, line, frames)
        return None if spans is None else {name: line[start:end] for name, (start, end) in spans.items()}
    found = compiled(entry.pattern).search(line)
    return {name: value for name, value in found.groupdict().items() if value} if found else None
