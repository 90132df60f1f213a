"""Copies a checkpoint aside for `--keep-checkpoint`."""

import contextlib
import errno
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator

from sidecar.observations.checkpoints import CheckpointCopied
from sidecar.sources.checkpoints.check import LET_GO_BYTES
from sidecar.sources.checkpoints.layout import StoredCheckpoint, StoredFile
from sidecar.text import size

BLOCK_BYTES = 1 << 20
FLUSH_BYTES = 256 << 20
"""Unwritten pages count towards the job's memory limit, so no more than this are left waiting."""


class _Refused(Exception):
    """Why there is no copy, as the end of a sentence."""


def keep(checkpoint: StoredCheckpoint, folder: str, earlier: str | None) -> Iterator[CheckpointCopied]:
    """Tells where the copy will be, and then how it went. `earlier` is our last copy, which this one replaces.

    The files are written under a hidden name, and get their own only once all of them are on the disk.
    """
    path, version = checkpoint.path, checkpoint.version
    try:
        os.makedirs(folder, exist_ok=True)
        _check_room(checkpoint, folder)
        is_one_item = checkpoint.path == checkpoint.folder or len(checkpoint.files) == 1
        name = os.path.basename(path)
        target = _free_path(folder, name if is_one_item else name.partition(".")[0])
        copy = target if is_one_item else os.path.join(target, name)
        yield CheckpointCopied(path=path, version=version, copy=copy)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as draft:
            item = os.path.join(draft, "copy")
            is_file = is_one_item and checkpoint.path != checkpoint.folder
            for file in checkpoint.files:
                _copy(checkpoint, file, item if is_file else os.path.join(item, file.name))
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if os.path.lexists(target):
                raise _Refused(f"something else has been saved as {target}")
            os.rename(item, target)
    except (_Refused, OSError) as error:
        problem = error.strerror if isinstance(error, OSError) else str(error)
        yield CheckpointCopied(path=path, version=version, problem=problem or "the copy failed")
        return
    yield CheckpointCopied(path=path, version=version, copy=copy, done=True, written=target)
    if earlier:
        _remove(earlier)


def _remove(copy: str) -> None:
    """Hidden first, so that an interrupted removal leaves nothing that looks whole."""
    with (
        contextlib.suppress(OSError),
        tempfile.TemporaryDirectory(dir=os.path.dirname(copy), prefix=".partial-") as draft,
    ):
        os.rename(copy, os.path.join(draft, "old"))


def _check_room(checkpoint: StoredCheckpoint, folder: str) -> None:
    """On the job's own disk, room for its next two checkpoints must be left."""
    free, needed, why = shutil.disk_usage(folder).free, checkpoint.size, ""
    job_folder = checkpoint.folder if os.path.exists(checkpoint.folder) else os.path.dirname(checkpoint.folder)
    if os.stat(folder).st_dev == os.stat(job_folder).st_dev:
        needed, why = 3 * needed, ", with room for the job's next two checkpoints"
    if free < needed:
        raise _Refused(f"{folder} has {size(free)} free, and {size(needed)} are needed{why}")


def _free_path(folder: str, name: str) -> str:
    """Nothing is overwritten. The name is kept, since some loaders read the step from it."""
    places = itertools.chain([folder], (os.path.join(folder, str(number)) for number in itertools.count(2)))
    return next(path for place in places if not os.path.lexists(path := os.path.join(place, name)))


def _copy(checkpoint: StoredCheckpoint, file: StoredFile, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            source = checkpoint.open(file)
        except FileNotFoundError:
            raise _Refused("the job removed it first") from None
        stack.callback(os.close, source)
        mode = os.fstat(source).st_mode & 0o777
        copy = stack.enter_context(open(target, "xb", opener=lambda name, flags: os.open(name, flags, mode)))
        for start in range(0, file.size, BLOCK_BYTES):
            copy.write(os.pread(source, BLOCK_BYTES, start))
            if start % LET_GO_BYTES == 0 and not checkpoint.still_has(file, source):
                break
            if start and start % FLUSH_BYTES == 0:
                _flush(copy.fileno(), source)
        copy.flush()
        if not checkpoint.still_has(file, source):
            raise _Refused("the job overwrote or removed it first")
        if copy.tell() != file.size:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        _flush(copy.fileno(), source)
    os.utime(target, ns=(file.modified_ns, file.modified_ns))


def _flush(copy: int, source: int) -> None:
    os.fsync(copy)
    for descriptor in (copy, source):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
