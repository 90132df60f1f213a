"""NumPy's `.npy`, and `.npz`, which is a zip archive of those."""

import re

from sidecar.parsing.checkpoints import pickled_arrays
from sidecar.parsing.checkpoints.archives import Archive, ArchiveMember
from sidecar.parsing.checkpoints.contents import Contents, Incomplete, Unsupported, Window

_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16
_HEADER = re.compile(
    rb"\{'descr': '(?P<descr>[<>|][A-Za-z](?P<width>\d{0,9})[^']*)', 'fortran_order': \w+, "
    rb"'shape': \((?P<shape>[\d, L]{0,400})\)"
)


def is_array(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def read_array(file: Window, name: str) -> Contents:
    contents = Contents()
    _add(contents, name.removesuffix(".npy"), ArchiveMember(file.size, file))
    return contents


def is_archive(archive: Archive) -> bool:
    return bool(archive.names) and all(name.endswith(".npy") for name in archive.names)


def read_archive(archive: Archive) -> Contents:
    contents = Contents()
    for name in dict.fromkeys(archive.names):
        _add(contents, name.removesuffix(".npy"), archive.member(name))
    return contents


def _add(contents: Contents, key: str, member: ArchiveMember) -> None:
    stream = member.open()
    version = stream.read(len(_MAGIC) + 2)[len(_MAGIC)]
    size = int.from_bytes(stream.read(2 if version == 1 else 4), "little")
    text = stream.read(min(size, _MAX_HEADER_BYTES))
    if stream.tell() >= member.size and not text.endswith(b"\n"):
        raise Incomplete("is cut short inside its header")
    if not (header := _HEADER.match(text)):
        raise Unsupported("holds an array of a kind that cannot be checked")
    descr, start, count = header["descr"].decode("latin-1"), stream.tell(), 1
    for length in re.findall(rb"\d+", header["shape"]):
        count *= int(length)
    if descr == "|O":
        if not member.window:
            raise Unsupported("holds compressed Python objects, which cannot be checked")
        inner = pickled_arrays.read(member.window.part(start, member.size - start), key)
        for tensor in inner.tensors:
            contents.add(tensor._replace(keys=(key, *tensor.keys)))
    elif kind := pickled_arrays.float_type(descr):
        contents.add(member.tensor((key,), kind, start, count * int(header["width"])))
    elif descr in ("<i4", "<i8") and count == 1 and key in pickled_arrays.COUNTER_KEYS:
        counters = pickled_arrays.counters_from({key: int.from_bytes(stream.read(int(header["width"])), "little")})
        contents.step = counters.step if contents.step is None else contents.step
        contents.epoch = counters.epoch if contents.epoch is None else contents.epoch
