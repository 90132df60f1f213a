"""NumPy arrays inside a pickle, which is how Paddle, and many a hand-written trainer, save their weights."""

import codecs
import io
import math
import operator
import re
from functools import partial
from typing import IO, Any, cast

from sidecar.parsing.checkpoints.archives import ArchiveMember
from sidecar.parsing.checkpoints.contents import MAX_DIMENSIONS, Contents, Tensor, Unsupported, Window
from sidecar.parsing.checkpoints.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FloatType
from sidecar.parsing.checkpoints.pickles import Blob, Node, read_pickle, walk

_ARRAYS = frozenset({"_reconstruct", "_frombuffer", "NumpyArrayWrapper"})
_TYPES = {"f2": FLOAT16, "f4": FLOAT32, "f8": FLOAT64, "c8": FLOAT32, "c16": FLOAT64, "V2": BFLOAT16}
"""NumPy has no bfloat16 of its own, and writes that of ml_dtypes as two raw bytes."""
_STEP_KEYS = ("global_step", "global_steps", "num_updates", "iteration", "iter_num", "iter", "step", "steps")
"""The surest first."""
COUNTER_KEYS = (*_STEP_KEYS, "epoch")
MAX_SECTIONS = 32
_OTHER_ARRAYS = "holds arrays of a kind that cannot be checked"
_NOT_THE_RUNS = re.compile(r"args|config|cfg|param|sched|opt|scaler|best", re.IGNORECASE)


def is_pickle(head: bytes) -> bool:
    return re.match(rb"\x80[\x02-\x05]", head) is not None


def read(file: Window, name: str) -> Contents:
    root = read_pickle(file.buffered())
    if isinstance(root, Node) and root.name == "_reconstruct" and isinstance(root.state[4], list):
        root = root.state[4][0]  # `numpy.save` wraps a dictionary in an array of one object
    contents = counters_in(root)
    add_arrays(contents, root, ArchiveMember(file.size, file), uint16_is_bfloat16=".pd" in name)  # as in Paddle
    return contents


def add_arrays(contents: Contents, root: Any, pickle: ArchiveMember, *, uint16_is_bfloat16: bool = False) -> None:
    """`root` is what was read from `pickle`."""
    for keys, array in walk(root, _ARRAYS):
        dtype, shape, data = _parts_of(array)
        code = dtype.arguments[0] if isinstance(dtype.arguments[0], str) else dtype.arguments[0].name
        is_bfloat16 = code == "bfloat16" or (code == "u2" and uint16_is_bfloat16)
        kind = BFLOAT16 if is_bfloat16 else float_type(dtype.state[1] + code)
        if kind is None or 0 in shape:
            continue
        if isinstance(data, Blob):
            contents.add(pickle.tensor(keys, kind, *data))
        elif isinstance(data, Node) and data.name == "encode":
            size = math.prod(map(operator.index, shape[:MAX_DIMENSIONS])) * (2 if is_bfloat16 else int(code[1:]))
            contents.add(Tensor(keys, kind, 0, size, partial(_bytes_of_text, pickle, data.arguments[0])))
        else:
            raise Unsupported(_OTHER_ARRAYS)


def float_type(descr: str) -> FloatType | None:
    """For a type as NumPy spells it, such as `<f4`."""
    kind = _TYPES.get(descr[1:])
    return kind._replace(byte_order=">") if kind and descr[0] == ">" else kind


def counters_in(root: Any) -> Contents:
    """The step and the epoch that were saved beside the weights."""
    found: dict[str, int] = {}
    if not isinstance(root, Node):
        return Contents()
    sections = [value for key, value in root.items() if isinstance(key, str) and not _NOT_THE_RUNS.search(key)]
    for section in [root, *(value for value in sections[:MAX_SECTIONS] if isinstance(value, Node))]:
        for key, value in section.items():
            if type(value) is int and value >= 0 and key in COUNTER_KEYS:
                found.setdefault(key, value)
    return counters_from(found)


def counters_from(found: dict[str, int]) -> Contents:
    return Contents(step=next((found[key] for key in _STEP_KEYS if key in found), None), epoch=found.get("epoch"))


def _parts_of(array: Node) -> tuple[Node, Any, Any]:
    """Its type, its shape and its data."""
    if array.name == "_frombuffer" and array.arguments:
        return array.arguments[1], array.arguments[2], array.arguments[0]
    if array.name == "_reconstruct" and array.arguments:
        state = array.state[0] if isinstance(array.state[0], tuple) else array.state
        return state[2], state[1], state[4]
    raise Unsupported(_OTHER_ARRAYS)  # joblib's, or JAX's


def _bytes_of_text(pickle: ArchiveMember, text: str | Blob) -> IO[bytes]:
    """Protocol 2, which `torch.save` uses, has no bytes. Each is written as the character of that number, in UTF-8."""
    if isinstance(text, str):
        return io.BytesIO(text.encode("latin-1"))
    stream = pickle.open()
    stream.seek(text.offset)
    return cast(IO[bytes], _CharactersAsBytes(stream))


class _CharactersAsBytes(io.RawIOBase):
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._decode = stream, codecs.getincrementaldecoder("utf-8")().decode

    def read(self, size: int = -1) -> bytes:
        """Never reads past the last character that is asked for, since other data follows the text."""
        data = bytearray()
        while len(data) < size and (encoded := self._stream.read(size - len(data))):
            data += self._decode(encoded).encode("latin-1")
        return bytes(data)
