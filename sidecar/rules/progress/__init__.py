"""How trainers print their progress, and what only looks like it: the TOML files of this folder, and their loader.

Most progress is `name value` and needs no rule. These rules are for the rest. A pattern is one of Python's, and is
matched against a line whose digits have all been made 0: so it writes a digit as `\\d`, and can name no other.
"""

from collections.abc import Iterator
from enum import StrEnum, auto
from pathlib import Path

import msgspec


class ProgressMeaning(StrEnum):
    """What a match says."""

    VALUES = auto()
    """Its groups are the step, the total, the epoch, the loss or the learning rate."""
    BAR = auto()
    """It is a progress bar, with a step and a total."""
    KERAS_BAR = auto()
    """It is a bar that is training only where it shows a loss."""
    ROW = auto()
    """It is a table's row. Its groups are the `epoch`, the `epochs` and all the cells that are `losses`."""
    HEADER = auto()
    """Its words name the cells of the rows that follow."""

    COLOUR = auto()
    """It is read as spaces, before anything else."""
    WRAPPER = auto()
    """It stands between a name and its value, and is read as spaces."""
    PREFIX = auto()
    """A launcher put it in front of the line, so it is no cell of a table."""
    NOISE = auto()
    """The numbers in it are not read."""

    NOT_PROGRESS = auto()
    """Nothing on the line is progress, unless it is a bar."""
    SETTING = auto()
    """A line with two of these lists settings; one with a loss needs three."""
    SWITCH = auto()
    """It counts as a setting on a line with no loss and no counter."""
    MENTION = auto()
    """A line with no loss only mentions its step."""
    HELD_OUT = auto()
    """All of the line's values are of validation."""
    EVALUATION_HEADING = auto()
    """The next few losses without a step are of validation."""
    AVERAGE = auto()
    """With no step beside it, the loss is the mean of many steps."""
    SECONDARY = auto()
    """The loss counts only in a log that has shown no other."""
    OTHER_BAR = auto()
    """A bar that has this in its description is not training."""
    OTHER_UNIT = auto()
    """Nor is a bar that counts these."""

    OVERFLOW = auto()
    """An update was skipped because its gradients were not finite."""
    SKIPPED_STEPS = auto()
    """Its groups count the steps since the last such line that were `skipped`, and that had a loss of `nan`."""
    NEW_SCALE = auto()
    """On a line with either of those two, its group is the loss scale."""
    SCALE = auto()
    """On a step's line, its group is the loss scale."""
    LOG2_SCALE = auto()
    """The line gives the scale as a power of two."""


class ProgressRule(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: str
    means: ProgressMeaning
    pattern: str
    """May hold `{step}`, `{epoch}`, `{loss}` and the other placeholders of `parsing.progress.formats`."""
    hints: tuple[str, ...] = ()
    """The pattern is compiled and tried only on a line that holds one of these, in lower case."""
    why: str = ""
    """For `scan --explain`, where the rule sets a line aside."""
    matches: tuple[str, ...] = ()
    ignores: tuple[str, ...] = ()


class _RuleFile(msgspec.Struct, forbid_unknown_fields=True):
    rule: tuple[ProgressRule, ...]


def read_progress_files() -> list[bytes]:
    return [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.toml"))]


def parse_progress_rules(files: list[bytes]) -> Iterator[ProgressRule]:
    for text in files:
        yield from msgspec.toml.decode(text, type=_RuleFile).rule
