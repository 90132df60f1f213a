"""NumPy arrays inside a pickle, which is how Paddle, and many a hand-written trainer, save their weights."""

import re
from typing import Any

from sidecar.parsing.checkpoints.contents import Contents, Tensor, Unsupported, Window
from sidecar.parsing.checkpoints.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FloatType
from sidecar.parsing.checkpoints.pickles import Blob, Node, read_pickle, walk

_ARRAYS = frozenset({"_reconstruct", "_frombuffer", "NumpyArrayWrapper"})
_TYPES = {"f2": FLOAT16, "f4": FLOAT32, "f8": FLOAT64, "c8": FLOAT32, "c16": FLOAT64, "V2": BFLOAT16}
"""NumPy has no bfloat16 of its own, and writes that of ml_dtypes as two raw bytes."""
_STEP_KEYS = ("global_step", "global_steps", "num_updates", "iteration", "iter_num", "iter", "step", "steps")
"""The surest first."""
COUNTER_KEYS = (*_STEP_KEYS, "epoch")
MAX_SECTIONS = 32
_NOT_THE_RUNS = re.compile(r"args|config|cfg|param|sched|opt|scaler|best", re.IGNORECASE)


def is_pickle(head: bytes) -> bool:
    return re.match(rb"\x80[\x02-\x05]", head) is not None


def read(file: Window, name: str) -> Contents:
    root = read_pickle(file.buffered())
    if isinstance(root, Node) and root.name == "_reconstruct" and isinstance(root.state[4], list):
        root = root.state[4][0]  # `numpy.save` wraps a dictionary in an array of one object
    contents = counters_in(root)
    for keys, array in walk(root, _ARRAYS):
        if not array.arguments:  # the function itself, as JAX passes it on
            raise Unsupported("holds arrays of a kind that cannot be checked")
        dtype, data = _parts_of(array)
        code = dtype.arguments[0] if isinstance(dtype.arguments[0], str) else dtype.arguments[0].name
        is_bfloat16 = code == "bfloat16" or (code == "u2" and ".pd" in name)  # Paddle keeps it in uint16
        if kind := BFLOAT16 if is_bfloat16 else float_type(dtype.state[1] + code):
            if not isinstance(data, Blob):
                raise Unsupported("keeps its arrays as text (pickle protocol 2), which cannot be checked")
            contents.add(Tensor(keys, kind, file.absolute(*data), data.size))
    return contents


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


def _parts_of(array: Node) -> tuple[Node, Any]:
    if array.name == "_frombuffer":
        return array.arguments[1], array.arguments[0]
    if array.name == "_reconstruct":
        state = array.state[0] if isinstance(array.state[0], tuple) else array.state
        return state[2], state[4]
    raise Unsupported("was written by joblib, whose arrays cannot be checked")
