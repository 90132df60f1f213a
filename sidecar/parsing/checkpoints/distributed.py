"""PyTorch's distributed checkpoints: `.metadata` says where each piece of a tensor is in the `.distcp` files."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from sidecar.parsing.checkpoints import safetensors, torch_save
from sidecar.parsing.checkpoints.archives import SIGNATURE, Archive
from sidecar.parsing.checkpoints.contents import Contents, Incomplete, Tensor, Unsupported, Window
from sidecar.parsing.checkpoints.pickled_arrays import COUNTER_KEYS, counters_from
from sidecar.parsing.checkpoints.pickles import read_pickle

METADATA = ".metadata"
SUFFIX = ".distcp"


class Piece(NamedTuple):
    """One tensor's shard, or one other value. It is stored as a whole `torch.save` file."""

    name: str
    offset: int
    size: int


def read_metadata(file: Window) -> dict[str, list[Piece]]:
    """The pieces in each file."""
    pieces = defaultdict(list)
    for index, place in read_pickle(file.buffered()).field("storage_data").items():
        name, path, offset, size = index.field("fqn"), *map(place.field, ("relative_path", "offset", "length"))
        if not (isinstance(name, str) and isinstance(path, str) and type(offset) is type(size) is int):
            raise Incomplete("is damaged: it does not say where a tensor is")
        pieces[path].append(Piece(name, offset, size))
    return pieces


def read(file: Window, pieces: list[Piece], *, every: int = 1) -> Contents:
    """With `every` above 1, only some of the pieces are opened. All must be inside the file."""
    parts = [(piece.name, file.part(piece.offset, piece.size)) for piece in pieces]
    contents = counters_from(dict(_counters(parts)))
    for name, part in parts[::every]:
        if not _is_archive(part):
            contents.tensors = _safetensors_in(file, [part for _, part in parts])
            break
        for tensor in torch_save.read_archive(Archive(part)).tensors:
            contents.add(tensor._replace(keys=(name, *tensor.keys)))
    return contents


def read_unlisted(file: Window, *, limit: int) -> Contents:
    """Without the metadata, up to `limit` pieces are found from the file's end, but their names are not known."""
    contents, end = Contents(), file.size
    if end and not _is_archive(file):
        raise Unsupported("cannot be checked without its metadata")
    for _ in range(limit):
        if not end:
            break
        archive = Archive(file.part(0, end))
        if not 0 <= archive.start < end:
            raise Incomplete("is damaged: its pieces overlap")
        end = archive.start
        for tensor in torch_save.read_archive(archive).tensors:
            contents.add(tensor._replace(keys=(f"at byte {end:,}",)))
    return contents


def _is_archive(part: Window) -> bool:
    return part.at(0, min(part.size, len(SIGNATURE))) == SIGNATURE


def _safetensors_in(file: Window, parts: list[Window]) -> list[Tensor]:
    """With that serialization, all the tensors come as one safetensors file, behind the other values."""
    start = max((part.start + part.size - file.start for part in parts if _is_archive(part)), default=0)
    rest = file.part(start, file.size - start)
    if not safetensors.is_safetensors(rest.at(0, min(rest.size, 16))):
        raise Unsupported("is compressed or encoded in a way that cannot be checked")
    return safetensors.read(rest, "").tensors


def _counters(parts: list[tuple[str, Window]]) -> Iterator[tuple[str, int]]:
    for name, part in parts:
        key = name.rpartition(".")[2]
        if key in COUNTER_KEYS and name.count(".") <= 1 and _is_archive(part):
            value = torch_save.saved_object(Archive(part))
            if type(value) is int:
                yield key, value
