"""JSON Lines, as MMEngine, Detectron2 and home-made loggers write them."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from sidecar.parsing.metrics_files.lines import PHASE_NAMES, LineReader
from sidecar.parsing.metrics_files.reader import FileHead, FormatMatch, ReadAs, Row
from sidecar.parsing.names import VALIDATION_WORDS, meaning_of
from sidecar.parsing.numbers import read_number

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
MAX_NESTING = 2
_LOG_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload")
_FAILURE_WORDS = re.compile(rb"Traceback|Error|Exception|Assertion|Segmentation|Killed|Aborted")
_GROUPING_KEYS = frozenset({"metrics", "logs", "data", "values", "scalars", "stats"})
_SETTINGS_KEYS = frozenset({"config", "cfg", "args", "hparams", "params", "settings"})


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
        if not text or text.startswith(("//", "#", "```")):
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
    values: dict[str, float] = {}
    _collect(record, "", MAX_NESTING, values)
    held_out = any(str(record[key]).lower() in VALIDATION_WORDS for key in PHASE_NAMES.intersection(record))
    return Row(values=values, line=line, held_out=held_out) if values else None


def _collect(record: dict[str, Any], prefix: str, depth: int, values: dict[str, float]) -> None:
    for key, value in record.items():
        if isinstance(value, list) and len(value) == 1:  # a scheduler's `get_last_lr()`
            value = value[0]
        if isinstance(value, dict):
            if depth and key not in _SETTINGS_KEYS:
                _collect(value, prefix if key in _GROUPING_KEYS else f"{prefix}{key}/", depth - 1, values)
        elif type(value) in (float, int) or (isinstance(value, str) and meaning_of(prefix + key)):
            with contextlib.suppress(OverflowError):
                if (number := read_number(value) if isinstance(value, str) else float(value)) is not None:
                    values[prefix + key] = number
