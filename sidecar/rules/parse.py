"""Reads one pack's TOML, and refuses what could not work."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from sidecar.model import WARNING_ONLY_KINDS, Kind, Role, Severity, UserError
from sidecar.rules.frames import FrameMeaning, FrameRule, TaskRule
from sidecar.rules.patterns import GIVEN_FIELDS, PatternError, compiled, group_names, placeholders
from sidecar.rules.schema import PACK_SCHEMA, AdviceRule, Pack, ProgressFormat, Rule
from sidecar.toml_files import parse_toml

PROGRESS_FIELDS = ("step", "total_steps", "epoch", "learning_rate", "grad_norm")
MAX_PATTERN_CHARS = 2000
MAX_GROUPS = 100

Entry = TypeVar("Entry")


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    schema: int = PACK_SCHEMA
    silence: tuple[str, ...] = ()
    rule: tuple[dict[str, Any], ...] = ()
    advice: tuple[dict[str, Any], ...] = ()
    progress: tuple[dict[str, Any], ...] = ()
    frame: tuple[dict[str, Any], ...] = ()
    task: tuple[dict[str, Any], ...] = ()


def parse_pack(path: str, text: bytes) -> Pack:
    try:
        tables = parse_toml(text)
        if (schema := tables.get("schema", PACK_SCHEMA)) != PACK_SCHEMA:
            raise UserError(f"{path}: the pack has schema {schema!r}, and this version reads schema {PACK_SCHEMA}")
        document = msgspec.convert(tables, _Document)
    except (ValueError, msgspec.ValidationError) as error:
        raise UserError(f"{path}: not a valid rule pack: {error}") from None
    return Pack(
        path=path,
        rules=tuple(_entries(path, document.rule, Rule)),
        advice=tuple(_entries(path, document.advice, AdviceRule)),
        progress=tuple(_entries(path, document.progress, ProgressFormat)),
        frames=(*_entries(path, document.frame, FrameRule), *_entries(path, document.task, TaskRule)),
        silence=document.silence,
    )


def _entries(path: str, tables: tuple[dict[str, Any], ...], entry: type[Entry]) -> Iterator[Entry]:
    for number, table in enumerate(tables, 1):
        try:
            yield msgspec.convert(table, entry)
        except msgspec.ValidationError as error:
            enums = {"kind": Kind, "role": Role, "severity": Severity} if entry is Rule else {"means": FrameMeaning}
            choices = [f"; choose from {', '.join(enum)}" for name, enum in enums.items() if f"$.{name}" in str(error)]
            raise UserError(f"{path}: rule {table.get('id', number)!r}: {error}{''.join(choices)}") from None


def validate_pack(pack: Pack) -> None:
    problems = [(rule.id, problem) for rule in pack.rules for problem in _rule_problems(rule)]
    problems += [(entry.id, problem) for entry in pack.advice for problem in _advice_problems(entry)]
    problems += [(entry.id, problem) for entry in pack.progress for problem in _progress_problems(entry)]
    problems += [(entry.id, problem) for entry in pack.frames for problem in _frame_problems(entry)]
    if problems:
        raise UserError("\n".join(f"{pack.path}: rule {name!r}: {problem}" for name, problem in problems))


def _pattern_problems(patterns: tuple[str, ...], **others: str | None) -> Iterator[str]:
    if not patterns:
        yield "`pattern` is an empty list"
    for field, pattern in [*(("pattern", pattern) for pattern in patterns), *others.items()]:
        if pattern is None:
            continue
        try:
            if len(pattern) > MAX_PATTERN_CHARS or pattern.count("(") > MAX_GROUPS:
                yield f"`{field}` is over {MAX_PATTERN_CHARS} characters or {MAX_GROUPS} groups"
            elif compiled(pattern).search(""):
                yield f"`{field}` matches the empty line"
        except PatternError as error:
            problem = f"`{field}` is not a valid pattern: {error}"
            if re.search(r"\(\?<?[=!]|\\\d", pattern):
                problem += " (RE2 has no lookarounds or backreferences: see `unless`)"
            yield problem


def _frame_problems(entry: FrameRule | TaskRule) -> Iterator[str]:
    if entry.patterns:
        yield from _pattern_problems(entry.patterns)
    else:
        yield "it needs `function`, `file` or `code`"


def _rule_problems(rule: Rule) -> Iterator[str]:
    if broken := list(_pattern_problems(rule.patterns, unless=rule.unless, within=rule.within)):
        yield from broken
        return
    if rule.role is not Role.BENIGN:
        needed = {"summary": rule.summary} | ({} if rule.exit else {"kind": rule.kind})
        yield from (f"`{field}` is missing" for field, value in needed.items() if not value)
        if rule.means != "nothing":
            yield '`means` needs role = "benign"'
    if rule.explains and rule.severity is not Severity.WARNING:
        yield '`explains` needs severity = "warning"'
    if rule.quiet and not rule.explains:
        yield "`quiet` needs `explains`"
    if rule.waited and rule.kind is not Kind.COLLECTIVE_FAILURE:
        yield '`waited` needs kind = "collective_failure"'
    if rule.kind in WARNING_ONLY_KINDS and rule.severity is Severity.CRITICAL:
        yield f"{rule.kind} is only ever a warning"
    if rule.aside and not rule.within:
        yield "`aside` needs `within`"
    if rule.each == "":
        yield "`each` is empty"
    known = GIVEN_FIELDS | group_names(rule.patterns)
    for name in sorted(placeholders(rule.summary + rule.reason + rule.advice + (rule.exit or rule.xid or "")) - known):
        yield f"{{{name}}} is not a named group of the pattern"


def _advice_problems(entry: AdviceRule) -> Iterator[str]:
    if not entry.applies_to:
        yield "`applies_to` is an empty list"
    if broken := list(_pattern_problems(entry.patterns or (".",), unless=entry.unless, within=entry.within)):
        yield from broken
        return
    for name in sorted(placeholders(entry.advice) - group_names(entry.patterns)):
        yield f"{{{name}}} is not a named group of the pattern"


def _progress_problems(entry: ProgressFormat) -> Iterator[str]:
    if broken := list(_pattern_problems(entry.patterns)):
        yield from broken
        return
    wanted = f"{', '.join(PROGRESS_FIELDS)}, or a name with 'loss' in it"
    groups = compiled(entry.pattern).groupindex
    if not groups:
        yield f"the pattern needs a named group: {wanted}"
    for name in groups:
        if name not in PROGRESS_FIELDS and "loss" not in name.lower():
            yield f"the group {name!r} is none of {wanted}"
