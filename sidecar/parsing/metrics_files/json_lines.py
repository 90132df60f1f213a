"""JSON Lines, as MMEngine, Detectron2 and home-made loggers write them."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

from sidecar.parsing.metrics_files.rows import Row
from sidecar.parsing.metrics_files.text import PHASE_NAMES, LineReader, number_in
from sidecar.parsing.names import VALIDATION_WORDS, meaning_of

MAX_NESTING = 2
_GROUPING_KEYS = frozenset({"metrics", "logs", "data", "values", "scalars", "stats"})
_SETTINGS_KEYS = frozenset({"config", "cfg", "args", "hparams", "params", "settings"})


class JsonLinesReader(LineReader):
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
            with contextlib.suppress(ValueError, OverflowError):
                if (number := number_in(value) if isinstance(value, str) else float(value)) is not None:
                    values[prefix + key] = number
