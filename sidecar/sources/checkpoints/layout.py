"""Which files make up one checkpoint."""

import contextlib
import itertools
import os
import re
import stat
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from sidecar.parsing.checkpoints import names

MAX_FILES = 50_000
"""In one checkpoint, and in one listing of a folder."""
MAX_LEVELS = 3
"""How deep a file lies in a checkpoint's folder, at most."""
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_INNER_FOLDER = re.compile(r"mp_rank_\d+(?:_\d+)*|variables")
_STAGE_FOLDER = re.compile(r"step[-_]?\d", re.IGNORECASE)
"""More often a pipeline's stage than a checkpoint."""


class StoredFile(Struct, frozen=True):
    name: str
    """Relative to its checkpoint's `folder`."""
    size: int
    modified_ns: int
    inode: int

    def matches(self, status: os.stat_result) -> bool:
        return (status.st_size, status.st_mtime_ns, status.st_ino) == (self.size, self.modified_ns, self.inode)


class StoredCheckpoint(Struct, frozen=True):
    """A checkpoint's files, as they were when they were listed."""

    path: str
    """What its loader is given: the folder, or the main file."""
    folder: str
    files: tuple[StoredFile, ...]
    expected: tuple[str, ...] = ()
    """The files that the checkpoint before this one has, and this one lacks."""
    descriptors: tuple[int, ...] = ()
    """One for each file, if the files are held open."""

    @property
    def version(self) -> int:
        return zlib.crc32(ascii(self.files).encode())

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def main_file(self) -> StoredFile:
        return max(self.files, key=lambda file: (names.may_hold_tensors(os.path.basename(file.name)), file.size))

    @property
    def saved_at(self) -> float:
        """Results that are added to a checkpoint's folder later do not make it newer."""
        return max(file.modified_ns for file in _essential(self) or self.files) / 1e9

    def open(self, file: StoredFile) -> int:
        """A descriptor that the caller closes."""
        if self.descriptors:
            return os.dup(self.descriptors[self.files.index(file)])
        return os.open(os.path.join(self.folder, file.name), _READ_FLAGS)

    def still_has(self, file: StoredFile, descriptor: int) -> bool:
        """False once the file has been changed, or removed unless it is held."""
        try:
            return file.matches(os.stat(descriptor if self.descriptors else os.path.join(self.folder, file.name)))
        except FileNotFoundError:
            return False


def checkpoints_with(
    files: Iterable[str], wanted: Callable[[str], bool], skip: Iterable[str] = ()
) -> list[StoredCheckpoint]:
    """The checkpoints that these files belong to."""
    whole, loose = set(), defaultdict(list)
    for path in map(without_link, files):
        if folder := whole_folder_of(path):
            whole.add(folder)
        else:
            loose[os.path.dirname(path)].append(os.path.basename(path))
    found = [stored for folder in sorted(whole.difference(skip)) if (stored := read_whole_folder(folder))]
    for folder, file_names in loose.items():
        found += loose_checkpoints_in(folder, wanted, file_names)
    return found


def whole_folder_of(path: str) -> str | None:
    """The folder above this file that is one checkpoint with all that it holds, if there is one."""
    folder, name = os.path.split(path)
    found = folder if name == names.ORBAX_MARKER else None
    if _INNER_FOLDER.fullmatch(os.path.basename(folder)):
        found = os.path.dirname(folder)
    own = _numbers_in(name) if names.has_own_step(name) else set()
    for level in range(MAX_LEVELS):
        folder_name = os.path.basename(folder)
        is_stage = level > 0 and _STAGE_FOLDER.fullmatch(folder_name)
        if names.is_numbered_folder(folder_name) and not is_stage and (not own or own & _numbers_in(folder)):
            found, own = folder, _numbers_in(folder)
        folder = os.path.dirname(folder)
    return found


def _numbers_in(path: str) -> set[int]:
    return {number for number in names.position_in(path) if number is not None}


def read_whole_folder(folder: str) -> StoredCheckpoint | None:
    paths = (os.path.join(above, name) for above, _, files in os.walk(folder) for name in files)
    inside = (os.path.relpath(path, folder) for path in itertools.islice(paths, MAX_FILES))
    return _stored(folder, folder, inside)


def loose_checkpoints_in(
    folder: str, wanted: Callable[[str], bool], containing: Iterable[str] | None = None
) -> Iterator[StoredCheckpoint]:
    """The checkpoints made of a folder's own files. With `containing`, only those that have a file of such a name."""
    try:
        with os.scandir(folder) as entries:
            listed = [entry.name for entry in itertools.islice(entries, MAX_FILES) if not entry.is_dir()]
    except OSError:
        listed = []
    sought = None if containing is None else set(containing)
    for path, group in _groups(folder, sorted({*listed, *(sought or ())}), wanted):
        if (sought is None or not sought.isdisjoint(group)) and (found := _stored(path, folder, group)):
            yield found


def lacking(checkpoint: StoredCheckpoint, previous: StoredCheckpoint) -> tuple[str, ...]:
    """The files that a save which was cut off between two files did not get to. Numbers of steps may differ."""

    def patterns(stored: StoredCheckpoint) -> dict[str, str]:
        own = "|".join(f"0*{number}" for number in _numbers_in(stored.path)) or "$^"
        step = re.compile(rf"(?<!rank_)(?<!rank)(?<![\d_]_)(?<!\d)(?:{own})(?!\d|-of-)")
        return {step.sub("#", file.name): file.name for file in _essential(stored)}

    had, has = patterns(previous), patterns(checkpoint)
    return tuple(had[key] for key in sorted(had.keys() - has.keys())) if len(has) < len(had) else ()


def without_link(path: str) -> str:
    """The file that a link such as `last.ckpt` points to. The hub's cache links to files with no telling name."""
    folder, name = os.path.split(path)
    target = os.path.realpath(path)
    return target if names.may_hold_tensors(os.path.basename(target)) else os.path.join(os.path.realpath(folder), name)


def _essential(checkpoint: StoredCheckpoint) -> list[StoredFile]:
    named = ((file, os.path.basename(file.name)) for file in checkpoint.files)
    return [file for file, name in named if names.may_hold_tensors(name) or name == names.TRAINER_STATE]


def _groups(folder: str, listed: list[str], wanted: Callable[[str], bool]) -> Iterator[tuple[str, list[str]]]:
    """Each checkpoint's path, and its files' names."""
    paths = ((name, os.path.join(folder, name)) for name in listed)
    files = [name for name, path in paths if wanted(path) and not whole_folder_of(path) and without_link(path) == path]
    has_config = "config.json" in listed or "adapter_config.json" in listed
    if parts := {name for name in files if names.is_folder_part(name, beside_config=has_config)}:
        parts.update(name for name in listed if names.is_companion(name) or _is_unnumbered_auxiliary(name))
        yield folder, sorted(parts)
    groups = defaultdict(list)
    for name in files:
        if name not in parts:
            groups[names.group_key(name)].append(name)
    for group in groups.values():
        if main := next((name for name in group if not names.is_auxiliary(name)), None):
            yield os.path.join(folder, names.loaded_as(main) if len(group) > 1 else main), group


def _is_unnumbered_auxiliary(name: str) -> bool:
    return names.may_hold_tensors(name) and names.is_auxiliary(name) and not names.group_key(name)[0]


def _stored(path: str, folder: str, file_names: Iterable[str]) -> StoredCheckpoint | None:
    files = []
    for name in sorted(file_names):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.stat(os.path.join(folder, name))).st_mode):
                files.append(StoredFile(name, status.st_size, status.st_mtime_ns, status.st_ino))
    return StoredCheckpoint(path, folder, tuple(files)) if files else None


def single_file(path: str) -> StoredCheckpoint | None:
    return _stored(path, os.path.dirname(path), [os.path.basename(path)])
