"""Writes a file so that a reader, or a kill, never finds half of it."""

import contextlib
import errno
import os
from pathlib import Path

_IN_PLACE_ONLY = (errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS, errno.EXDEV)


def write_whole(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Replaces the file in one step. Devices, pipes, links and mounted files can only be written in place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_bytes(data)
        return
    # Not named by process id, which the nodes and containers that share a folder have in common.
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        os.replace(draft, path)
    except OSError as error:
        if error.errno not in _IN_PLACE_ONLY:
            raise
        path.write_bytes(data)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
