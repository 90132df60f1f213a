"""Tells from a file's name and first bytes what it is."""

import itertools
import re
from collections.abc import Iterable

from sidecar.parsing.lines.encoding import Utf8Transcoder
from sidecar.parsing.metrics_files.json_lines import JsonLinesReader, object_in
from sidecar.parsing.metrics_files.records import RecordReader
from sidecar.parsing.metrics_files.rows import RowReader
from sidecar.parsing.metrics_files.table import TableReader, header_in
from sidecar.parsing.metrics_files.tensorboard import EventReader
from sidecar.parsing.metrics_files.trainer_state import HISTORY_START, TrainerStateReader
from sidecar.parsing.metrics_files.visualdl import VisualDlReader
from sidecar.parsing.names import Quantity, meaning_of

HEAD_BYTES = 1 << 16
SAMPLE_ROWS = 50
MAX_LINES_ABOVE_HEADER = 3
"""In a file whose name does not say that it is a table."""
MAX_CONTROL_SHARE = 0.05
TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TRAINER_STATE = "trainer_state.json"

_CHECKPOINT = "a checkpoint or other binary data"
_SPREADSHEET = "a spreadsheet (save it as CSV)"
_SIGNATURES = {
    rb"PK\x03\x04(?s:.{0,2000})(?:\[Content_Types\]|xl/|spreadsheet)|\xd0\xcf\x11\xe0": _SPREADSHEET,
    rb"PK\x03\x04": "a zip archive or a PyTorch checkpoint",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image",
    rb"%PDF-": "a PDF document",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|(?s:.{257})ustar[\0 ]": "an archive (unpack it first)",
    rb'\x80[\x02-\x05]|\x89HDF|\x93NUMPY|GGUF[\0-\x09]|PAR1\x15|\x7fELF|SQLite format|(?s:.{4})\0{4}\{"': _CHECKPOINT,
}
# NUL, bell, backspace and escape are left out: logs are full of them.
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_METRICS_NAME = re.compile(r"(?:train(?:ing)?[_-])?(?:metrics|history|log|loss|losses|progress)\.\w+", re.IGNORECASE)
_LOG_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload")


def is_event_file(name: str) -> bool:
    return "tfevents" in name.lower()


def has_metrics_name(name: str) -> bool:
    name = name.lower()
    return name.endswith(TABLE_SUFFIXES + JSON_SUFFIXES) or is_event_file(name) or "vdlrecords" in name


def binary_kind(head: bytes) -> str | None:
    """In words, what a file is that is not text."""
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head):
            return kind
    text = Utf8Transcoder().feed(head)
    controls = len(text) - len(text.translate(None, _CONTROL_BYTES))
    return _CHECKPOINT if controls > 1 + MAX_CONTROL_SHARE * len(text) else None


def reader_for(name: str, head: bytes) -> RowReader | None:
    """None for what is not, or is not yet known to be, a metrics file."""
    name = name.lower()
    binary_formats: dict[str, type[RecordReader]] = {"tfevents": EventReader, "vdlrecords": VisualDlReader}
    for reader in binary_formats.values():
        if len(head) >= reader.probe_bytes and reader.payload_size(head[: reader.probe_bytes]) is not None:
            return reader()
    if not name.endswith((*TABLE_SUFFIXES, *JSON_SUFFIXES, ".txt")):
        for mark, reader in binary_formats.items():
            if mark in name and (len(head) < reader.probe_bytes or b"\0" in head):
                return reader()
    if binary_kind(head):
        return None
    text = Utf8Transcoder().feed(head)
    lines = [line for line in text.decode(errors="replace").splitlines() if line.strip(" \t,;")][:SAMPLE_ROWS]
    if name.endswith(TABLE_SUFFIXES):
        return TableReader()
    if _is_history(name, text):
        return TrainerStateReader()
    if any(object_in(line) for line in lines[: SAMPLE_ROWS if name.endswith(JSON_SUFFIXES) else 1] if line[0] == "{"):
        return JsonLinesReader()
    return TableReader() if _is_table(lines) else None


def is_training_record(name: str, reader: RowReader, head: bytes) -> bool:
    """Whether a file that nobody named records training, or is a data set: those have steps and losses too."""
    if isinstance(reader, RecordReader) or name.lower() == TRAINER_STATE:
        return True
    scout = reader.successor()
    rows = [*itertools.islice(scout.feed(head), SAMPLE_ROWS), *scout.settle()]
    found = quantities_in(name for row in rows for name in row.values)
    if isinstance(scout, TableReader) and scout.header:
        found |= quantities_in(column.name for column in scout.header.columns)
    counted = Quantity.STEP in found or Quantity.EPOCH in found
    return Quantity.LOSS in found and (counted or bool(_METRICS_NAME.fullmatch(name)))


def quantities_in(names: Iterable[str]) -> set[Quantity]:
    return {meaning.quantity for name in names if (meaning := meaning_of(name))}


def carries_log_messages(head: bytes) -> bool:
    """Docker's and structured loggers' JSON lines are a log in an envelope."""
    records = [object_in(line) or {} for line in Utf8Transcoder().feed(head).splitlines()[:SAMPLE_ROWS]]
    return any(isinstance(record.get(key), str) for record in records for key in _LOG_MESSAGE_KEYS)


def _is_history(name: str, text: bytes) -> bool:
    start = HISTORY_START.search(text)
    if not start:
        return False
    if b"log_history" in start[0]:
        return name.endswith(JSON_SUFFIXES) or text.lstrip().startswith(b"{")
    return name.endswith(JSON_SUFFIXES) and text[start.end() :].lstrip().startswith(b"{")


def _is_table(lines: list[str]) -> bool:
    """Strict, because a log must never pass: a header near the top, and under it hardly anything but its rows."""
    for index, line in enumerate(lines[: MAX_LINES_ABOVE_HEADER + 1]):
        if (header := header_in(line)) and len(header.columns) > 1:
            body = lines[index + 1 :]
            rows = list(TableReader(header).feed("\n".join([*body, ""]).encode()))
            return len(rows) >= max(1, len(body) / 2)
    return False
