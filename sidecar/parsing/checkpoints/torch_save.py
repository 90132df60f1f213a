"""Files of `torch.save`: a pickle that describes the tensors, and their storages as raw bytes."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sidecar.parsing.checkpoints.archives import Archive, ArchiveMember
from sidecar.parsing.checkpoints.contents import MAX_DIMENSIONS, Contents, Incomplete, Window
from sidecar.parsing.checkpoints.floats import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, FLOAT64
from sidecar.parsing.checkpoints.pickled_arrays import add_arrays, counters_in
from sidecar.parsing.checkpoints.pickles import read_pickle, walk

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_COUNT_BYTES = 8
_TENSORS = frozenset({"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"})
_FLOATS = {
    "FloatStorage": FLOAT32,
    "DoubleStorage": FLOAT64,
    "HalfStorage": FLOAT16,
    "BFloat16Storage": BFLOAT16,
    "ComplexFloatStorage": FLOAT32,
    "ComplexDoubleStorage": FLOAT64,
    "float8_e4m3fn": FLOAT8_E4M3,
    "float8_e5m2": FLOAT8_E5M2,
}
_INTEGER_WIDTHS = {"LongStorage": 8, "IntStorage": 4, "QInt32Storage": 4, "ShortStorage": 2}


def is_archive(archive: Archive) -> bool:
    return _pickle_in(archive) is not None


def read_archive(archive: Archive) -> Contents:
    folder = (_pickle_in(archive) or "").removesuffix("data.pkl")
    is_big = f"{folder}byteorder" in archive.names and archive.member(f"{folder}byteorder").open().read(3) == b"big"
    pickle = archive.member(f"{folder}data.pkl")
    return _contents(
        read_pickle(pickle.open()),
        pickle,
        cache(lambda key: archive.member(f"{folder}data/{key}")),
        ">" if is_big else "<",
    )


def saved_object(archive: Archive) -> Any:
    return read_pickle(archive.member(_pickle_in(archive) or "").open())


def is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


def read_legacy(file: Window, name: str) -> Contents:
    """The format before PyTorch 1.6: five pickles, then each storage behind its number of values."""
    stream = file.buffered()
    for _ in ("magic number", "version", "system"):
        read_pickle(stream)
    root, keys = read_pickle(stream), read_pickle(stream)
    ids = [node.arguments for _, node in walk(root, frozenset({"persistent_id"}))]
    widths = {_text(found[2]): _width(found[1].name) for found in ids if found[0] == "storage"}
    storages, offset = {}, stream.tell()
    for key in map(_text, keys):
        size = int.from_bytes(file.at(offset, _COUNT_BYTES), "little") * widths[key]
        storages[key] = ArchiveMember(size, file.part(offset + _COUNT_BYTES, size))
        offset += _COUNT_BYTES + size
    return _contents(root, ArchiveMember(file.size, file), storages.__getitem__, "<")


def _pickle_in(archive: Archive) -> str | None:
    return next((name for name in archive.names if name.partition("/")[2] == "data.pkl"), None)


def _contents(
    root: Any, pickle: ArchiveMember, storage_of: Callable[[str], ArchiveMember], byte_order: str
) -> Contents:
    contents = counters_in(root)
    add_arrays(contents, root, pickle)
    for keys, tensor in walk(root, _TENSORS):
        if tensor.arguments:
            storage, start, shape, strides = tensor.arguments[:4]
            type_name = (tensor.arguments[6] if tensor.name.endswith("v3") else storage.arguments[1]).name
            member, width = storage_of(_text(storage.arguments[2])), _width(type_name)
            if (kind := _FLOATS.get(type_name)) and (count := _extent(shape, strides)):
                kind = kind._replace(byte_order=byte_order)
                contents.add(member.tensor(keys, kind, _whole(start) * width, count * width))
    return contents


def _extent(shape: Any, strides: Any) -> int:
    """The values from a tensor's first to its last. The rest of its storage may never have been initialised."""
    pairs = zip(shape[:MAX_DIMENSIONS], strides[:MAX_DIMENSIONS], strict=True)
    dimensions = [(_whole(length), _whole(stride)) for length, stride in pairs]
    if not all(length for length, _ in dimensions):
        return 0
    return 1 + sum((length - 1) * stride for length, stride in dimensions)


def _width(type_name: str) -> int:
    if kind := _FLOATS.get(type_name):
        return 2 * kind.width if type_name.startswith("Complex") else kind.width
    return _INTEGER_WIDTHS.get(type_name, 1)


def _whole(value: Any) -> int:
    if not isinstance(value, int):
        raise Incomplete("is damaged: a tensor's size is not a number")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise Incomplete("is damaged: a storage has no name")
    return value
