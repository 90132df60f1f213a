"""Zip archives, in which both PyTorch and NumPy keep tensors."""

import struct
import zipfile
from collections.abc import Callable
from functools import partial
from typing import IO, NamedTuple

from sidecar.parsing.checkpoints.contents import Incomplete, Tensor, Unsupported, Window
from sidecar.parsing.checkpoints.floats import FloatType

SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class ArchiveMember(NamedTuple):
    """Bytes that hold tensors: a range of the file, or a stream that unpacks them."""

    size: int
    window: Window | None = None
    unpack: Callable[[], IO[bytes]] | None = None

    def open(self) -> IO[bytes]:
        if self.window:
            return self.window.buffered()
        assert self.unpack
        return self.unpack()

    def tensor(self, keys: tuple[str, ...], kind: FloatType, offset: int, size: int) -> Tensor:
        if self.window:
            return Tensor(keys, kind, self.window.absolute(offset, size), size)
        if offset < 0 or size < 0 or offset + size > self.size:
            raise Incomplete("is damaged: a tensor lies outside its data")
        return Tensor(keys, kind, offset, size, self.unpack)


class Archive:
    def __init__(self, file: Window) -> None:
        self._file = file
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise Incomplete("is cut short: the zip directory that ends such a file is missing") from None
        self.names = self._zip.namelist()

    @property
    def start(self) -> int:
        """Where the archive begins, if other data comes before it."""
        return min(entry.header_offset for entry in self._zip.infolist())

    def member(self, name: str) -> ArchiveMember:
        try:
            entry = self._zip.getinfo(name)
        except KeyError:
            raise Incomplete("is damaged: the data of a tensor is missing") from None
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            return ArchiveMember(entry.file_size, unpack=partial(self._zip.open, entry))
        if entry.compress_type != zipfile.ZIP_STORED:
            raise Unsupported("is compressed in a way that cannot be checked")
        signature, name_size, extra_size = _LOCAL_HEADER.unpack(self._file.at(entry.header_offset, _LOCAL_HEADER.size))
        if signature != SIGNATURE:
            raise Incomplete("is damaged: a part of the archive is not where its directory says")
        start = entry.header_offset + _LOCAL_HEADER.size + name_size + extra_size
        return ArchiveMember(entry.file_size, self._file.part(start, entry.file_size))
