"""TensorBoard event files: TFRecord framing around `Event` messages."""

import re
import struct

import google_crc32c

from sidecar.parsing.metrics_files.protobuf import fields, varint
from sidecar.parsing.metrics_files.records import MAX_RECORD_BYTES, MAX_TAG_BYTES, RecordReader, Scalar

# Keras's `validation/`, and the `Loss_val/` that `add_scalars` makes, use the same tags as training.
_HELD_OUT_FOLDER = re.compile(r"(?:.*loss.*[_-])?(?:val|valid|validation|eval|evaluation)|.*loss.*[_-]test")
_EVENT_WALL_TIME, _EVENT_STEP, _EVENT_SUMMARY = 1, 2, 5
_VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR = 1, 2, 8
_TENSOR_DTYPE, _TENSOR_SHAPE, _TENSOR_CONTENT, _TENSOR_FLOATS, _TENSOR_DOUBLES, _TENSOR_HALVES = 1, 2, 4, 5, 6, 13
_SHAPE_DIMENSION, _DIMENSION_OF_ONE = 2, b"\x08\x01"
_BFLOAT16 = 14
_LAYOUTS = {1: "<f", 2: "<d", 3: "<i", 9: "<q", 19: "<e", _BFLOAT16: "<f"}
# The high half of the length, the length's checksum, and the key of the wall time that opens every event.
_AFTER_LOW_LENGTH = re.compile(rb"\x00{4}.{4}\x09", re.DOTALL)


class EventReader(RecordReader):
    title, name_mark = "TensorBoard events", "tfevents"
    header_bytes, trailer_bytes, probe_bytes = 12, 4, 13

    def is_held_out(self) -> bool:
        return bool(_HELD_OUT_FOLDER.fullmatch(self.path.parent.name.lower()))

    @classmethod
    def payload_size(cls, probe: bytes) -> int | None:
        return _checked_length(probe[:12])

    def _next_start(self, data: bytearray, position: int) -> int | None:
        found = _AFTER_LOW_LENGTH.search(data, position + 4)
        return found.start() - 4 if found else None

    def _scalars(self, payload: bytes, trailer: bytes) -> list[Scalar]:
        if _checksum(payload) != trailer:
            raise ValueError("wrong checksum")
        written_at, step, values = None, 0, []
        for number, integer, content in fields(payload):
            if number == _EVENT_WALL_TIME:
                (written_at,) = struct.unpack("<d", content)
            elif number == _EVENT_STEP:
                step = integer
            elif number == _EVENT_SUMMARY:
                values += [found for _, _, value in fields(content) if (found := _tagged_number(value))]
        return [Scalar(tag, value, step, written_at) for tag, value in values]


def _tagged_number(value: bytes) -> tuple[str, float] | None:
    tag, found = b"", None
    for number, _, content in fields(value):
        if number == _VALUE_TAG:
            tag = content
        elif number == _VALUE_SIMPLE:
            (found,) = struct.unpack("<f", content)
        elif number == _VALUE_TENSOR:
            found = _only_element(content)
    return None if found is None else (tag[:MAX_TAG_BYTES].decode(errors="replace"), found)


def _only_element(tensor: bytes) -> float | None:
    dtype, element = 0, b""
    for number, integer, content in fields(tensor):
        if number == _TENSOR_DTYPE:
            dtype = integer
        elif number == _TENSOR_SHAPE:
            if any(key == _SHAPE_DIMENSION and size != _DIMENSION_OF_ONE for key, _, size in fields(content)):
                return None
        elif number in (_TENSOR_CONTENT, _TENSOR_FLOATS, _TENSOR_DOUBLES):
            element = content
        elif number == _TENSOR_HALVES:
            element = struct.pack("<H", varint(content, 0)[0] if content else integer)
    if dtype == _BFLOAT16:
        element = b"\0\0" + element
    layout = _LAYOUTS.get(dtype)
    return float(struct.unpack(layout, element)[0]) if layout and len(element) == struct.calcsize(layout) else None


def _checked_length(header: bytes) -> int | None:
    length = int.from_bytes(header[:8], "little")
    return length if length < MAX_RECORD_BYTES and _checksum(header[:8]) == header[8:] else None


def _checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF).to_bytes(4, "little")
