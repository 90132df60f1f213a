"""Lists the formats of checkpoint files. A file's first bytes decide, whatever its name."""

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Iterator

from sidecar.parsing.checkpoints import numpy_files, pickled_arrays, safetensors, torch_save
from sidecar.parsing.checkpoints.archives import SIGNATURE, Archive
from sidecar.parsing.checkpoints.contents import Contents, Incomplete, Unsupported, Window

HEAD_BYTES = 64
_SHORTEST_SIGNATURE = 9
_UNKNOWN = "is in a format whose weights cannot be checked"

_FORMATS = (
    (safetensors.is_safetensors, safetensors.read),  # first, since its header's size can look like any signature
    (torch_save.is_legacy, torch_save.read_legacy),
    (numpy_files.is_array, numpy_files.read_array),
    (pickled_arrays.is_pickle, pickled_arrays.read),
)
_ARCHIVE_FORMATS = (
    (torch_save.is_archive, torch_save.read_archive),
    (numpy_files.is_archive, numpy_files.read_archive),
)
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, EOFError, RuntimeError),
    *(struct.error, zlib.error, zipfile.BadZipFile),
)


def contents_of(file: Window, name: str) -> Contents:
    head = file.at(0, min(file.size, HEAD_BYTES))
    for matches, read in _FORMATS:
        if matches(head):
            return read(file, name)
    if head.startswith(SIGNATURE):
        archive = Archive(file)
        for holds, read_archive in _ARCHIVE_FORMATS:
            if holds(archive):
                return read_archive(archive)
    elif len(head) < _SHORTEST_SIGNATURE:
        raise Incomplete(f"is cut short: it has only {len(head)} bytes" if head else "is empty")
    elif head.startswith(b"version https://git-lfs"):
        raise Incomplete("is only a Git LFS pointer: run `git lfs pull`")
    elif name.endswith((".safetensors", ".pt", ".pth", ".ckpt")) and not any(head):
        raise Incomplete("begins with zeros, as a file does whose data never reached the disk")
    elif name.endswith(".safetensors"):
        raise Incomplete("is damaged: it has no safetensors header")
    raise Unsupported(_UNKNOWN)


@contextlib.contextmanager
def malformed_as_incomplete() -> Iterator[None]:
    """The readers take a file's structure on trust, so a wrong one shows as any of Python's errors."""
    try:
        yield
    except _MALFORMED as error:
        raise Incomplete("is damaged: its structure is not valid") from error
