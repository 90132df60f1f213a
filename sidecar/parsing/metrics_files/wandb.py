"""wandb's `run-<id>.wandb`: `Record` messages in the framing of a LevelDB log."""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from sidecar.parsing.metrics_files.json_lines import values_in
from sidecar.parsing.metrics_files.protobuf import fields
from sidecar.parsing.metrics_files.reader import FileHead, FormatMatch, Row, RowReader, quantities_in
from sidecar.parsing.metrics_files.records import HF_SUMMARY_TAG
from sidecar.parsing.names import Quantity
from sidecar.rules.words import WORDS

BLOCK_BYTES = 1 << 15
MAX_RECORD_BYTES = 16 << 20
_SIGNATURE = b":W&B\xe1\xbe"
_FILE_HEADER_BYTES = 7
_CHUNK_HEADER = struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_RECORD_HISTORY, _HISTORY_ITEM = 2, 1
_ITEM_KEY, _ITEM_NESTED_KEY, _ITEM_JSON = 1, 2, 16


class WandbReader(RowReader):
    """Reads the history records, one for each `wandb.log`.

    The file is a series of 32 KB blocks. A record is cut into chunks, each with a checksum, and no chunk crosses the
    end of a block. So after damage, reading goes on at the next block.
    """

    title = "a wandb run"

    def __init__(self, path: PurePath) -> None:
        super().__init__(path)
        self._buffer = b""
        self._buffer_at = 0
        self._position = _FILE_HEADER_BYTES
        """Where in the file the next chunk starts."""
        self._record: bytearray | None = None
        self._has_own_steps = False

    @classmethod
    def has_name(cls, path: str) -> bool:
        return path.endswith(".wandb")

    @classmethod
    def match(cls, head: FileHead) -> FormatMatch:
        return FormatMatch.SIGNATURE if head.data.startswith(_SIGNATURE) else FormatMatch.NONE

    def records_training(self, head: FileHead) -> bool:
        return True

    @property
    def awaits_rows(self) -> bool:
        return True

    def feed(self, data: bytes) -> Iterator[Row]:
        self._buffer += data
        while chunk := self._next_chunk():
            if (record := self._join(*chunk)) is None:
                continue
            try:
                row = self._row(record)
            except (ValueError, RecursionError):
                self._skip(f"byte {self._position}")
                continue
            if row:
                yield row
        used = min(self._position - self._buffer_at, len(self._buffer))
        self._buffer, self._buffer_at = self._buffer[used:], self._buffer_at + used

    def finish(self) -> list[Row]:
        if self._buffer.strip(b"\0") or self._record is not None:
            self._skip(f"byte {self._position}")
        return []

    def _next_chunk(self) -> tuple[int, bytes] | None:
        """The next sound chunk's type and payload, or None until more bytes come."""
        while True:
            left_in_block = BLOCK_BYTES - self._position % BLOCK_BYTES
            start = self._position - self._buffer_at + _CHUNK_HEADER.size
            if left_in_block >= _CHUNK_HEADER.size:
                if start > len(self._buffer):
                    return None
                checksum, length, kind = _CHUNK_HEADER.unpack_from(self._buffer, start - _CHUNK_HEADER.size)
                if _CHUNK_HEADER.size + length <= left_in_block:
                    if start + length > len(self._buffer):
                        return None
                    if zlib.crc32(self._buffer[start - 1 : start + length]) == checksum:  # of the type and payload
                        self._position += _CHUNK_HEADER.size + length
                        return kind, self._buffer[start : start + length]
                if checksum or length or kind:  # zeros are padding
                    self._skip(f"byte {self._position}")
                    self._record = None
            self._position += left_in_block

    def _join(self, kind: int, payload: bytes) -> bytes | None:
        """The record that this chunk completes, if any."""
        if kind in (_WHOLE, _FIRST):
            self._record = bytearray()
        if self._record is None:  # its first chunk was lost
            return None
        self._record += payload
        if len(self._record) > MAX_RECORD_BYTES:
            self._skip(f"byte {self._position}")
            self._record = None
        elif kind in (_WHOLE, _LAST):
            record, self._record = bytes(self._record), None
            return record
        return None

    def _row(self, record: bytes) -> Row | None:
        history = next((content for number, _, content in fields(record) if number == _RECORD_HISTORY), b"")
        values = values_in(_logged(history))
        written_at, calls = values.pop("_timestamp", None), values.pop("_step", None)
        if HF_SUMMARY_TAG in values:
            values[WORDS.run_summary_name] = values.pop(HF_SUMMARY_TAG)
        # `_step` counts the calls to `log`, so it stands in only where the job logs no step of its own.
        self._has_own_steps |= Quantity.STEP in quantities_in(values)
        if calls is not None and not self._has_own_steps:
            values["step"] = calls
        return Row(values=values, written_at=written_at) if values else None


def _logged(history: bytes) -> dict[str, Any]:
    """The dictionary that was given to `wandb.log`."""
    logged: dict[str, Any] = {}
    for item in (content for number, _, content in fields(history) if number == _HISTORY_ITEM):
        keys, value = [], None
        for number, _, content in fields(item):
            if number in (_ITEM_KEY, _ITEM_NESTED_KEY) and content:
                keys.append(content.decode(errors="replace"))
            elif number == _ITEM_JSON and content:
                value = json.loads(content)
        parent = logged
        for key in keys[:-1]:
            if not isinstance(parent.get(key), dict):
                parent[key] = {}
            parent = parent[key]
        if keys:
            parent[keys[-1]] = value
    return logged
