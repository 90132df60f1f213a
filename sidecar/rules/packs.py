"""Loads the built-in rule packs and the user's."""

import os
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from sidecar.model import Kind, UserError
from sidecar.rules.frames import FrameKnowledge, built_in_frames
from sidecar.rules.parse import parse_pack, validate_pack
from sidecar.rules.progress import ProgressRule, parse_progress_rules, read_progress_files
from sidecar.rules.schema import AdviceRule, Pack, Rule
from sidecar.toml_files import read_toml_bytes

BUILT_IN_FOLDER = Path(__file__).with_name("errors")


class RuleSet:
    """The rules in force. The built-in packs are parsed only when asked for, which a warm cache spares."""

    def __init__(self, built_in: dict[Path, bytes], own: dict[Path, bytes]) -> None:
        self._built_in = built_in
        self.own_packs = tuple(parse_pack(str(path), text) for path, text in own.items())
        self.own_ids = frozenset(rule.id for pack in self.own_packs for rule in pack.rules + pack.advice)
        self.silenced = frozenset(name for pack in self.own_packs for name in pack.silence)
        self.own_progress_formats = tuple(
            entry for pack in self.own_packs for entry in pack.progress if entry.id not in self.silenced
        )
        self._progress_files = read_progress_files()
        self.fingerprint = tuple(
            zlib.crc32(text) for text in (*own.values(), *built_in.values(), *self._progress_files)
        )

    @cached_property
    def built_in_packs(self) -> tuple[Pack, ...]:
        return tuple(parse_pack(str(path), text) for path, text in self._built_in.items())

    @cached_property
    def frames(self) -> FrameKnowledge:
        """What stack frames mean: the user's entries first, because they take precedence."""
        own = [rule for pack in self.own_packs for rule in pack.frames]
        return FrameKnowledge(rule for rule in own + built_in_frames().rules if rule.id not in self.silenced)

    @cached_property
    def built_in_progress_rules(self) -> tuple[ProgressRule, ...]:
        return tuple(parse_progress_rules(self._progress_files))

    @property
    def packs(self) -> tuple[Pack, ...]:
        """The user's first, because they take precedence."""
        return self.own_packs + self.built_in_packs

    @property
    def rules(self) -> list[Rule]:
        return [rule for pack in self.packs for rule in pack.rules if rule.id not in self.silenced]

    @property
    def advice(self) -> list[AdviceRule]:
        return [entry for pack in self.packs for entry in pack.advice if entry.id not in self.silenced]


def load_rules(paths: Sequence[Path] = ()) -> RuleSet:
    """The built-in packs and the user's, from files or folders. Raises UserError for a broken pack."""
    rules = RuleSet(dict(_read([BUILT_IN_FOLDER])), dict(_read(paths)))
    for pack in rules.own_packs:
        validate_pack(pack)
    if rules.own_packs:
        _check_ids(rules)
    return rules


def _read(paths: Sequence[Path]) -> Iterator[tuple[Path, bytes]]:
    seen = set()
    for path in map(Path, paths):
        try:
            files = sorted(path.glob("[!.]*.toml")) if path.is_dir() else [path]
            if not files:
                raise UserError(f"{path}: this folder holds no rule pack (*.toml)")
            for file in files:
                if (real := os.path.realpath(file)) not in seen:
                    seen.add(real)
                    yield file, read_toml_bytes(file)
        except OSError as error:
            raise UserError(f"{error.filename or path}: cannot read the rule pack: {error.strerror}") from None


def _check_ids(rules: RuleSet) -> None:
    owners: dict[str, str] = {}
    for pack in rules.built_in_packs + rules.own_packs:
        for name in [entry.id for entry in pack.rules + pack.advice + pack.progress + pack.frames]:
            if name in owners:
                raise UserError(
                    f"{pack.path}: rule {name!r}: the id is already used in {owners[name]}. "
                    "To replace a rule, silence it and give yours another id"
                )
            owners[name] = pack.path
    for pack in rules.own_packs:
        for entry in pack.advice:
            for name in sorted(set(entry.applies_to) - {*owners, *Kind}):
                raise UserError(f"{pack.path}: rule {entry.id!r}: {name!r} is neither a rule's id nor a kind")
        for name in pack.silence:
            if name not in owners and name not in _other_built_in_ids(rules):
                raise UserError(f"{pack.path}: cannot silence {name!r}: no rule has this id (see `sidecar rules`)")


def _other_built_in_ids(rules: RuleSet) -> set[str]:
    return {rule.id for rule in built_in_frames().rules} | {rule.id for rule in rules.built_in_progress_rules}
