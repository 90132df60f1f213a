"""VisualDL record files: an 8-byte length, then a `Record` message. There is no checksum."""

import struct

from sidecar.parsing.metrics_files.protobuf import fields, varint
from sidecar.parsing.metrics_files.records import MAX_RECORD_BYTES, MAX_TAG_BYTES, RecordReader, Scalar

_RECORD_VALUES = 1
_VALUE_STEP, _VALUE_TAG, _VALUE_MILLISECONDS, _VALUE_NUMBER = 1, 2, 3, 4
# The high half of the length, and the key of the record's first value.
_AFTER_LOW_LENGTH = b"\0\0\0\0\n"


class VisualDlReader(RecordReader):
    title, name_mark = "VisualDL records", "vdlrecords"
    header_bytes, trailer_bytes, probe_bytes = 8, 0, 14

    @classmethod
    def payload_size(cls, probe: bytes) -> int | None:
        """The writer puts one value in each record, so that value's own length stands in for a checksum."""
        length = int.from_bytes(probe[:8], "little")
        if probe[4:9] != _AFTER_LOW_LENGTH or length >= MAX_RECORD_BYTES:
            return None
        try:
            inner, start = varint(probe, 9)
        except ValueError:
            return None
        return length if inner and start + inner == cls.header_bytes + length else None

    def _next_start(self, data: bytearray, position: int) -> int | None:
        found = data.find(_AFTER_LOW_LENGTH, position + 4)
        return found - 4 if found >= 0 else None

    def _scalars(self, payload: bytes, trailer: bytes) -> list[Scalar]:
        values = [_scalar(value) for number, _, value in fields(payload) if number == _RECORD_VALUES]
        return [value for value in values if value]


def _scalar(value: bytes) -> Scalar | None:
    step, tag, written_at, found = 0, "", None, None
    for number, integer, content in fields(value):
        if number == _VALUE_STEP:
            step = integer
        elif number == _VALUE_TAG:
            tag = content.decode()[:MAX_TAG_BYTES]
        elif number == _VALUE_MILLISECONDS:
            written_at = integer / 1000
        elif number == _VALUE_NUMBER:
            (found,) = struct.unpack("<f", content)
    return None if found is None else Scalar(tag, found, step, written_at)
