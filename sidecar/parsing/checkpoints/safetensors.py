"""safetensors: the size of a JSON header, the header, and the tensors' bytes."""

import msgspec

from sidecar.parsing.checkpoints.contents import Contents, Tensor, Window
from sidecar.parsing.checkpoints.floats import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, FLOAT64
from sidecar.parsing.checkpoints.pickled_arrays import COUNTER_KEYS, counters_from

_SIZE_BYTES = 8
_FLOATS = {
    "F64": FLOAT64,
    "F32": FLOAT32,
    "C64": FLOAT32,
    "F16": FLOAT16,
    "BF16": BFLOAT16,
    "F8_E4M3": FLOAT8_E4M3,
    "F8_E5M2": FLOAT8_E5M2,
}


class _HeaderEntry(msgspec.Struct):
    dtype: str
    data_offsets: tuple[int, int]


def is_safetensors(head: bytes) -> bool:
    return head[4 : _SIZE_BYTES + 1] == b"\0\0\0\0{"


def read(file: Window, name: str) -> Contents:
    header_size = int.from_bytes(file.at(0, _SIZE_BYTES), "little")
    header = msgspec.json.decode(file.at(_SIZE_BYTES, header_size), type=dict[str, msgspec.Raw])
    notes = msgspec.json.decode(header.pop("__metadata__", b"null"), type=dict[str, str] | None) or {}
    contents = counters_from({key: int(notes[key]) for key in COUNTER_KEYS if _is_count(notes.get(key, ""))})
    for key, text in header.items():
        entry = msgspec.json.decode(text, type=_HeaderEntry)
        begin, end = entry.data_offsets
        offset = file.absolute(_SIZE_BYTES + header_size + begin, end - begin)
        if kind := _FLOATS.get(entry.dtype):
            contents.add(Tensor((key,), kind, offset, end - begin))
    return contents


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) <= 15
