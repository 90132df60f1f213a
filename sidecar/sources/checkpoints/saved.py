"""The checkpoints in files and folders that the user names, for `sidecar checkpoints` and `scan`."""

import itertools
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from sidecar.observations import Observation
from sidecar.observations.checkpoints import CheckpointRequest, CheckpointSeen
from sidecar.parsing.checkpoints import names
from sidecar.sources.checkpoints import layout
from sidecar.sources.checkpoints.check import check
from sidecar.sources.checkpoints.layout import StoredCheckpoint
from sidecar.sources.files.naming import is_foreign_folder, natural_order

MAX_ENTRIES = 500_000
_OWN_NAME = re.compile(r"last|best|checkpoint|ckpt", re.IGNORECASE)


class SavedCheckpoints:
    """The checkpoints of a finished run's folders."""

    def __init__(self, paths: Iterable[str]) -> None:
        found = [
            one for path in paths if os.path.isdir(path) for one in checkpoints_under(path, names.is_checkpoint_file)[0]
        ]
        self.found = {stored.path: stored for stored in _without_starting_models(found)}

    def observations(
        self, request: Callable[[], CheckpointRequest], advance: Callable[[int], None]
    ) -> Iterator[Observation]:
        """Checks what `request` asks for, which is asked again after each result has been taken."""
        for stored in self.found.values():
            yield CheckpointSeen(path=stored.path, version=stored.version, saved_at=stored.saved_at)
        for _ in self.found:
            if not (paths := request().check):
                return
            result = check(self.found[paths[0]], sample=True)
            yield check(self.found[paths[0]], advance=advance) if result.partial else result


def may_be_checkpoint(path: str) -> bool:
    """In a folder that the user says holds checkpoints, a file needs no telling name."""
    name = os.path.basename(path)
    is_numpy = name.endswith((".npy", ".npz")) and names.may_hold_tensors(name)
    return names.is_checkpoint_file(path) or names.has_sure_suffix(name) or is_numpy


def checkpoints_under(top: str, wanted: Callable[[str], bool]) -> tuple[list[StoredCheckpoint], list[str]]:
    """The checkpoints in their names' order, and the folders that could not be searched."""
    found: dict[str, StoredCheckpoint] = {}
    top = os.path.realpath(top)
    waiting, visited, unsearched = deque([top]), {top}, []
    entries = 0
    while waiting and entries < MAX_ENTRIES:
        try:
            files, folders = _listing(folder := waiting.popleft())
        except OSError:
            unsearched.append(folder)
            continue
        entries += len(files) + len(folders)
        if len(files) + len(folders) >= layout.MAX_FILES:
            unsearched.append(folder)
        for stored in layout.checkpoints_with(filter(wanted, files), wanted, skip=found.keys()):
            found[stored.path] = stored
        for path in folders:
            if path not in visited:
                visited.add(path)
                waiting.append(path)
    ordered = sorted(found.values(), key=lambda stored: natural_order(stored.path))
    return _with_expected_files(ordered), [*unsearched, *waiting]


def _with_expected_files(ordered: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
    """Compares the last of each series, the only one that a crash can have cut off, with the one before it."""
    series = defaultdict(list)
    for index, stored in enumerate(ordered):
        series[names.series_of(stored.path)].append(index)
    result = list(ordered)
    for *_, previous, last in (indexes for indexes in series.values() if len(indexes) > 1):
        result[last] = replace(ordered[last], expected=layout.lacking(ordered[last], ordered[previous]))
    return result


def _without_starting_models(found: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
    """A model that has no number, and is older than all checkpoints that have one, is what the run started from."""
    numbered = [stored.saved_at for stored in found if names.position_in(stored.path) != names.NamedPosition()]
    first = min(numbered, default=0)
    return [stored for stored in found if stored.saved_at >= first or _OWN_NAME.search(os.path.basename(stored.path))]


def _listing(folder: str) -> tuple[list[str], list[str]]:
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in itertools.islice(entries, layout.MAX_FILES):
            if not os.path.isdir(entry.path) if entry.is_symlink() else not entry.is_dir():
                files.append(entry.path)
            elif not is_foreign_folder(entry.path):
                folders.append(os.path.realpath(entry.path))
    return files, folders
