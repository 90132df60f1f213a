"""Copies a checkpoint aside for `--keep-checkpoint`."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator

from msgspec.structs import replace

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
    """Tells where the copy will be, and then how it went. `earlier` is our last copy, which this one replaces."""
    status = CheckpointCopied(path=checkpoint.path, version=checkpoint.version, copy=folder)
    yield status
    name = os.path.basename(checkpoint.path)
    is_one_item = checkpoint.path == checkpoint.folder or len(checkpoint.files) == 1
    try:
        with _only_copier_in(folder):
            target = _target_in(folder, name if is_one_item else name.partition(".")[0], checkpoint)
            yield (status := replace(status, copy=target if is_one_item else os.path.join(target, name)))
            if is_new := not os.path.lexists(target):
                _check_room(checkpoint, folder)
                _copy_whole(checkpoint, folder, target)
    except (_Refused, OSError) as error:
        yield replace(status, problem=(error.strerror if isinstance(error, OSError) else None) or str(error))
        return
    yield replace(status, done=True, written=target if is_new else "")
    if earlier and earlier != target:
        _remove(earlier)


@contextlib.contextmanager
def _only_copier_in(folder: str) -> Iterator[None]:
    """All nodes of a job may be about to copy the same checkpoint. The first does, and the others find its copy."""
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, ".partial-lock")
    with open(path, "a") as lock:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _copy_whole(checkpoint: StoredCheckpoint, folder: str, target: str) -> None:
    """The files are written under a hidden name, and get their own only once all of them are on the disk."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as draft:
        item = os.path.join(draft, "copy")
        for file in checkpoint.files:
            _copy(checkpoint, file, _path_in(item, checkpoint, file))
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.lexists(target):
            raise _Refused(f"something else has been saved as {target}")
        os.rename(item, target)


def _path_in(copy: str, checkpoint: StoredCheckpoint, file: StoredFile) -> str:
    is_one_file = len(checkpoint.files) == 1 and checkpoint.path != checkpoint.folder
    return copy if is_one_file else os.path.join(copy, file.name)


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


def _target_in(folder: str, name: str, checkpoint: StoredCheckpoint) -> str:
    """A free path, or one that has this very checkpoint. The name is kept, since some loaders read the step from it."""
    places = itertools.chain([folder], (os.path.join(folder, str(number)) for number in itertools.count(2)))
    paths = (os.path.join(place, name) for place in places)
    return next(path for path in paths if not os.path.lexists(path) or _is_copy(path, checkpoint))


def _is_copy(path: str, checkpoint: StoredCheckpoint) -> bool:
    try:
        statuses = [(file, os.stat(_path_in(path, checkpoint, file))) for file in checkpoint.files]
    except OSError:
        return False
    return all(
        (status.st_size, status.st_mtime_ns) == (file.size, file.modified_ns) and status.st_ino != file.inode
        for file, status in statuses
    )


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
