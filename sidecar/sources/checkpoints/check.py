"""Reads one checkpoint's weights, and says whether it is good."""

import contextlib
import io
import math
import os
import re
from collections.abc import Callable, Iterator
from operator import attrgetter

from msgspec.structs import replace

from sidecar.model import CheckpointState
from sidecar.observations.checkpoints import CheckpointChecked
from sidecar.parsing.checkpoints import distributed, names
from sidecar.parsing.checkpoints.contents import Contents, Incomplete, Tensor, Unsupported, Window
from sidecar.parsing.checkpoints.floats import SMALL_BYTES, has_nan
from sidecar.parsing.checkpoints.registry import contents_of, malformed_as_incomplete
from sidecar.parsing.checkpoints.weights import is_parameter, split_weights
from sidecar.sources.checkpoints.layout import StoredCheckpoint, StoredFile
from sidecar.text import from_system

BLOCK_BYTES = 1 << 20
"""Small enough to stay in the CPU's cache between the read and the comparison."""
LET_GO_BYTES = 16 << 20
"""We look this often whether the job has removed the file: on NFS, its folder cannot go until we close it."""
SAMPLE_BYTES, SAMPLED_TENSORS, SAMPLED_FILES = 4096, 256, 8
"""A sample is both ends of that many tensors, in each of that many files."""
SMALL_CHECKPOINT_BYTES = 1 << 20
"""Up to here the sample is everything."""
NEGLIGIBLE_SHARE = 0.1
"""A file in another format that is less than this share of a checkpoint is not where its weights are."""
MAX_METADATA_BYTES = 4 << 20
"""A distributed checkpoint of very many shards is checked without its metadata, which would not fit in memory."""
MAX_NAME_CHARS = 120
_GLOBAL_STEP = re.compile(rb'"global_step": ?(\d{1,15})\b')


class _Changed(Exception):
    pass


class _NanFound(Exception):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def check(
    checkpoint: StoredCheckpoint,
    *,
    sample: bool = False,
    drop_cache: bool = False,
    advance: Callable[[int], None] = lambda _: None,
) -> CheckpointChecked:
    """`drop_cache` leaves the page cache to a running job. `advance` is told of the bytes read."""
    return _Check(checkpoint, sample and checkpoint.size > SMALL_CHECKPOINT_BYTES, drop_cache, advance).run()


class _Check:
    """Goes through a checkpoint one file at a time, and closes each before it opens the next."""

    def __init__(
        self, checkpoint: StoredCheckpoint, sample: bool, drop_cache: bool, advance: Callable[[int], None]
    ) -> None:
        self._checkpoint, self._sample, self._drop_cache, self._advance = checkpoint, sample, drop_cache, advance
        self._buffer = memoryview(bytearray(BLOCK_BYTES))
        self._pieces: dict[str, list[distributed.Piece]] = {}
        self._file = checkpoint.files[0]
        self._step: int | None = None
        self._epoch: int | None = None
        self._tensors = 0
        self._unsupported = self._harmless_nan = ""

    def run(self) -> CheckpointChecked:
        try:
            if lack := _what_is_missing(self._checkpoint):
                return self._result("incomplete", lack)
            self._read_files()
        except _NanFound as found:
            name = _shortened(found.tensor.name)
            where = f" in {self._file.name}" if len(self._checkpoint.files) > 1 else ""
            result = self._result("ruined", f"The tensor {name}{where} holds NaN.")
            return replace(result, nan_tensor=name, nan_in_parameter=is_parameter(found.tensor))
        except Incomplete as error:
            return self._result("incomplete", f"{self._subject} {error}.")
        except Unsupported as error:
            return self._result("unverified", f"{self._subject} {error}.")
        except (_Changed, FileNotFoundError):
            return self._result("gone", "It was removed or overwritten while it was being read.")
        except OSError as error:
            return self._result("unverified", f"{self._subject} cannot be read: {error.strerror}.")
        if self._unsupported or not self._tensors:
            return self._result("unverified", self._unsupported or "It holds no weights that can be checked.")
        if self._sample:
            return replace(self._result("unverified", "A sample of its weights holds no NaN."), partial=True)
        tensors = "its tensor" if self._tensors == 1 else f"its {self._tensors:,} tensors"
        aside = f" Only {self._harmless_nan} is NaN, which is not a weight." if self._harmless_nan else ""
        return self._result("good", f"No NaN in {tensors}.{aside}")

    @property
    def _subject(self) -> str:
        return (
            self._file.name
            if self._checkpoint.path == self._checkpoint.folder or len(self._checkpoint.files) > 1
            else "The file"
        )

    def _result(self, state: CheckpointState, reason: str) -> CheckpointChecked:
        path, version = self._checkpoint.path, self._checkpoint.version
        return CheckpointChecked(
            path=path, version=version, state=state, reason=from_system(reason), step=self._step, epoch=self._epoch
        )

    def _read_files(self) -> None:
        files = self._checkpoint.files
        for file in files:
            if file.name == names.TRAINER_STATE:
                self._read_trainer_state(file)
            elif os.path.basename(file.name) == distributed.METADATA:
                self._read_metadata(file)
        if len(files) > 1:
            files = tuple(file for file in files if names.may_hold_tensors(os.path.basename(file.name)))
        if not files or any(file.name == names.ORBAX_MARKER for file in self._checkpoint.files):
            self._unsupported = "It is in a format whose weights cannot be checked."
        # The model first: if it holds NaN so does the optimizer, but its names mean more to the user.
        ordered = sorted(files, key=lambda file: names.is_auxiliary(os.path.basename(file.name)))
        for file in ordered[:: math.ceil(len(files) / SAMPLED_FILES) or 1] if self._sample else ordered:
            try:
                self._read_weights(file)
            except Unsupported as error:
                if file.size >= NEGLIGIBLE_SHARE * self._checkpoint.size or names.has_sure_suffix(file.name):
                    self._unsupported = self._unsupported or f"{self._subject} {error}."

    @contextlib.contextmanager
    def _opened(self, file: StoredFile) -> Iterator[Window]:
        """What was read from a file that changed meanwhile means nothing, be it good or bad."""
        self._file, descriptor = file, self._checkpoint.open(file)
        try:
            with malformed_as_incomplete():
                yield Window(io.FileIO(descriptor, closefd=False), 0, file.size)
        finally:
            unchanged = self._checkpoint.still_has(file, descriptor)
            os.close(descriptor)
            if not unchanged:
                raise _Changed

    def _read_trainer_state(self, file: StoredFile) -> None:
        with self._opened(file) as window:
            part = min(file.size, SMALL_BYTES)
            if not window.at(file.size - part, part).rstrip().endswith(b"}"):
                raise Incomplete("is cut short")
            if found := _GLOBAL_STEP.search(window.at(0, part)):
                self._step = int(found[1])

    def _read_metadata(self, file: StoredFile) -> None:
        folder, present = os.path.dirname(file.name), {other.name for other in self._checkpoint.files}
        if file.size > MAX_METADATA_BYTES or not any(name.endswith(distributed.SUFFIX) for name in present):
            return
        with self._opened(file) as window, contextlib.suppress(Unsupported):
            for name, pieces in distributed.read_metadata(window).items():
                if os.path.join(folder, name) not in present:
                    raise Incomplete(f"names {_shortened(name)}, which is missing")
                self._pieces[os.path.join(folder, name)] = pieces

    def _read_weights(self, file: StoredFile) -> None:
        with self._opened(file) as window:
            contents = self._contents(file, window)
            self._step = contents.step if self._step is None else self._step
            self._epoch = contents.epoch if self._epoch is None else self._epoch
            weights, others = split_weights(contents.tensors)
            if not weights and len(self._checkpoint.files) == 1:
                weights, others = others, []
            self._tensors += len(weights)
            if self._sample:
                weights, others = weights[:: math.ceil(len(weights) / SAMPLED_TENSORS) or 1], []
            elif hasattr(os, "posix_fadvise"):
                os.posix_fadvise(window.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)  # the disk reads on while we compare
            if tensor := self._first_with_nan(window, weights):
                raise _NanFound(tensor)
            if not self._harmless_nan and (tensor := self._first_with_nan(window, others)):
                self._harmless_nan = _shortened(tensor.name)

    def _contents(self, file: StoredFile, window: Window) -> Contents:
        if not file.name.endswith(distributed.SUFFIX):
            return contents_of(window, os.path.basename(file.name))
        if not self._pieces:
            return distributed.read_unlisted(
                window, limit=SAMPLED_TENSORS // SAMPLED_FILES if self._sample else file.size
            )
        pieces = self._pieces.get(file.name, [])
        every = math.ceil(len(pieces) * SAMPLED_FILES / SAMPLED_TENSORS) if self._sample else 1
        return distributed.read(window, pieces, every=every) if pieces else Contents()

    def _first_with_nan(self, window: Window, tensors: list[Tensor]) -> Tensor | None:
        """Reads in the file's order, and only once what tied weights and views share."""
        read_to: dict[object, int] = {}
        released = min((tensor.offset for tensor in tensors), default=0)
        for tensor in sorted(tensors, key=attrgetter("offset")):
            stream, end = (tensor.unpack, tensor.type), tensor.offset + tensor.size
            start = max(tensor.offset, read_to.get(stream, 0))
            start -= (start - tensor.offset) % tensor.type.width
            read_to[stream] = max(start, end)
            for offset, block in self._blocks(window, tensor, start, end):
                if has_nan(block, tensor.type):
                    return tensor
                if offset - released >= LET_GO_BYTES and not tensor.unpack:
                    self._release(window.fileno(), released, offset)
                    released = offset
        return None

    def _blocks(self, window: Window, tensor: Tensor, start: int, end: int) -> Iterator[tuple[int, memoryview]]:
        size = SAMPLE_BYTES if self._sample else BLOCK_BYTES
        offsets = range(start, end, size)
        if tensor.unpack:
            with tensor.unpack() as stream:
                if start:
                    stream.seek(start)
                for offset in offsets[:1] if self._sample else offsets:
                    if len(data := stream.read(min(size, end - offset))) < min(size, end - offset):
                        raise Incomplete("is damaged: a tensor's data ends early")
                    yield offset, memoryview(data)
            return
        for offset in (start, end - size) if self._sample and len(offsets) > 1 else offsets:
            block = self._buffer[: min(size, end - offset)]
            window.fill(block, offset)
            self._advance(len(block))
            yield offset, block

    def _release(self, descriptor: int, start: int, end: int) -> None:
        if not self._checkpoint.still_has(self._file, descriptor):
            raise _Changed
        if self._drop_cache and not self._sample:
            os.posix_fadvise(descriptor, start, end - start, os.POSIX_FADV_DONTNEED)


def _what_is_missing(checkpoint: StoredCheckpoint) -> str | None:
    """A save that stopped between two files leaves only whole files."""
    present = {file.name for file in checkpoint.files}
    is_folder = checkpoint.path == checkpoint.folder
    if is_folder and names.is_temporary(checkpoint.path) and names.position_in(checkpoint.path) != (None,) * 3:
        return "It still has its temporary name, so the save did not finish."
    if is_folder and (shard := names.missing_shard(present)):
        return f"{shard} is missing."
    for name in present:
        if is_folder and name.endswith(distributed.SUFFIX):
            metadata = os.path.join(os.path.dirname(name), distributed.METADATA)
            if metadata not in present:
                return f"{metadata} is missing, which is written last."
    is_trainers = "training_args.bin" in present and os.path.basename(checkpoint.path).startswith("checkpoint-")
    if is_trainers and names.TRAINER_STATE not in present:
        return f"{names.TRAINER_STATE} is missing, which is written last."
    if checkpoint.expected:
        return f"It lacks a file that the checkpoint before it has: {checkpoint.expected[0]}."
    return None


def _shortened(name: str) -> str:
    return name if len(name) <= MAX_NAME_CHARS else "…" + name[1 - MAX_NAME_CHARS :]
