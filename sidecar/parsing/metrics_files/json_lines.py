"""JSON Lines, as MMEngine, Detectron2 and home-made loggers write them."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sidecar.parsing.metrics_files.lines import PHASE_NAMES, LineReader
from sidecar.parsing.metrics_files.reader import FileHead, FormatMatch, ReadAs, Row
from sidecar.parsing.names import Quantity, meaning_of, words_of
from sidecar.parsing.numbers import read_number
from sidecar.rules.words import WORDS

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
COMMENT_MARKS = ("//", "#", "```")
MAX_NESTING = 8
MAX_NAMED_NESTING = 2
"""A value that lies deeper is not named by its whole path."""
_LOG_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload")
_FAILURE_WORDS = re.compile(rb"Traceback|Error|Exception|Assertion|Segmentation|Killed|Aborted")
_MEASURES = (Quantity.LOSS, Quantity.GRAD_NORM, Quantity.LEARNING_RATE)
_GROUPING_KEYS = frozenset({"metrics", "logs", "data", "values", "scalars", "stats"})
SETTINGS_KEYS = frozenset({"config", "cfg", "args", "hparams", "params", "settings"})


class JsonLinesReader(LineReader):
    title = "JSON Lines"

    @classmethod
    def has_name(cls, path: str) -> bool:
        return path.endswith(JSON_SUFFIXES)

    @classmethod
    def match(cls, head: FileHead) -> FormatMatch:
        lines = head.lines if cls.has_name(head.name) else head.lines[:1]
        return FormatMatch.CONTENT if any(line[0] == "{" and object_in(line) for line in lines) else FormatMatch.NONE

    def read_as(self, head: FileHead, read_again: Callable[[], Iterable[bytes]] | None, *, named: bool) -> ReadAs:
        """JSON lines are read for progress in a log too, so in doubt they are a log."""
        if not self.has_name(head.name) or read_again is None:
            return ReadAs.LOG
        # Docker's and structured loggers' JSON lines are a log in an envelope.
        records = [object_in(line) or {} for line in head.lines]
        has_messages = any(isinstance(record.get(key), str) for record in records for key in _LOG_MESSAGE_KEYS)
        if named or self.records_training(head):
            is_log = has_messages or any(map(_FAILURE_WORDS.search, read_again()))
        else:
            is_log = has_messages and "log" in head.name  # or else a data set, which may say anything
        return ReadAs.LOG if is_log else ReadAs.ROWS

    def why_no_rows(self) -> str | None:
        return "none of its records has a number for the loss, the step or the epoch"

    def _rows(self, text: str, number: int, *, complete: bool) -> Iterable[Row]:
        text = text.strip().rstrip(",")
        if not text or text.startswith(COMMENT_MARKS):
            return ()
        record = object_in(text) or object_in(text.replace(",}", "}"))
        if record is None:
            self._skip(f"line {number}")
            return ()
        row = row_from(record, number)
        return [row] if row else ()


def object_in(text: str | bytes) -> dict[str, Any] | None:
    """The standard library's parser, because the files hold bare NaN."""
    try:
        record = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def row_from(record: dict[str, Any], line: int) -> Row | None:
    values = values_in(record)
    held_out = any(str(record[key]).lower() in WORDS.validation for key in PHASE_NAMES.intersection(record))
    return Row(values=values, line=line, held_out=held_out) if values else None


def values_in(record: dict[str, Any]) -> dict[str, float]:
    """A record's numbers. Those in nested objects are named like `train/loss`."""
    values: dict[str, float] = {}
    for parents, key, value in _leaves(record, ()):
        name = "/".join((*parents, key))
        if len(parents) > MAX_NAMED_NESTING:
            name = _short_name(parents, key, taken=values)
            # RLlib's results count many things at this depth, and none of them is the run's step.
            if not (meaning := meaning_of(name)) or meaning.quantity not in _MEASURES:
                continue
        if type(value) in (float, int) or (isinstance(value, str) and meaning_of(name)):
            with contextlib.suppress(OverflowError):
                if (number := read_number(value) if isinstance(value, str) else float(value)) is not None:
                    values[name] = number
    return values


def _leaves(
    record: dict[str, Any], parents: tuple[str, ...], depth: int = 0
) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    for key, value in record.items():
        if isinstance(value, list) and len(value) == 1:  # a scheduler's `get_last_lr()`
            value = value[0]
        if not isinstance(value, dict):
            yield parents, key, value
        elif depth < MAX_NESTING and key not in SETTINGS_KEYS and "_type" not in value:  # wandb's plots have a type
            yield from _leaves(value, parents if key in _GROUPING_KEYS else (*parents, key), depth + 1)


def _short_name(parents: tuple[str, ...], key: str, taken: dict[str, float]) -> str:
    """Keeps only the parents that change the meaning. The same name again, as for a second policy, gets a number."""
    telling = [parent for parent in parents if meaning_of(parent) or not WORDS.validation.isdisjoint(words_of(parent))]
    name = "/".join((*telling, key))
    return f"{name}#{len(taken)}" if name in taken else name
