"""Finds files: the folders that a command names, what changes under them, and what `--log` and `--metrics` match."""

import contextlib
import glob
import itertools
import math
import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from sidecar.parsing.metrics_files.registry import has_metrics_name
from sidecar.sources.files.cursor import Identity, Stamp, identity_at, identity_of, stamp_of
from sidecar.sources.files.naming import SYSTEM_FOLDERS, is_foreign_folder, unrotated
from sidecar.system import proc

REST_PER_CPU_SECOND = 2000
SAVED_UP_SECONDS = 60.0
"""Rest that was not needed counts towards later work, so that the first few searches never wait."""
CHEAP_SECONDS = 0.1

MAX_NAMED_FOLDERS = 24
MAX_WORDS = 2000
MAX_TRACKED = 300
"""Folders and files whose changes are looked for. The shallow, the recent and the well named are kept."""
ALWAYS_CHECKED, CHECKED_IN_TURN = 30, 90
MAX_LISTINGS_PER_POLL = 600
MAX_CHILDREN, MAX_ROOT_CHILDREN = 48, 150
MAX_EXAMINED = 2000
MAX_ENTRIES, MAX_ROOT_ENTRIES = 5000, 3_000_000
MAX_LISTING_SECONDS = 3.0
SETTLED_SECONDS = 2.0
"""Time stamps are coarse: a folder that changed this recently may have changed again without showing it."""
RECENT_BONUS, PROMISING_BONUS = 2, 3

_PROMISING = re.compile(
    r"(?<![a-z])(?:logs?|runs?|out|outputs?|results?|exps?|experiments?|work_dirs?|tb|tensorboard|vdl|version"
    r"|wandb|mlruns|mlflow|checkpoints?|metrics|history|tfevents|vdlrecords|trainer_state)(?![a-z])",
    re.IGNORECASE,
)
_USUAL_NAMES = (
    "lightning_logs",
    "runs",
    "logs",
    "out",
    "output",
    "outputs",
    "work_dirs",
    "metrics.csv",
    "wandb",
    "mlruns",
    "mlflow.db",
)
_WORD_BREAK = re.compile(r"""[\s'"=,;()\[\]{}<>|&]+""")

MAX_MATCHES = 2000
_WILDCARD = re.compile(r"[*?\[]")


class CpuBudget:
    """Keeps a repeated search to a fixed share of a core, however large the thing searched."""

    def __init__(self) -> None:
        self._cost = 0.0
        self._rested_at = -math.inf

    def due(self, *, urgent: bool = False) -> bool:
        """An urgent search does not wait its turn, unless it is a costly one."""
        return (urgent and self._cost < CHEAP_SECONDS) or time.monotonic() >= self._rested_at

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        started = time.thread_time()
        try:
            yield
        finally:
            self._cost = time.thread_time() - started
            rest = self._cost * REST_PER_CPU_SECOND
            self._rested_at = max(self._rested_at, time.monotonic() - SAVED_UP_SECONDS) + rest


def folders_named_by(command: Sequence[str], cwd: Path) -> list[Path]:
    """The folders that a command line names, or that it may be about to make."""
    existing, possible = [], []
    for word, is_value in itertools.islice(_possible_paths(command), MAX_WORDS):
        if not word.strip("/") or word.startswith("-") or "://" in word or "\0" in word or "\n" in word:
            continue
        path = os.path.realpath(os.path.join(cwd, os.path.expanduser(word)))
        if path == "/" or any(path == system or path.startswith(f"{system}/") for system in SYSTEM_FOLDERS):
            continue
        if os.path.isdir(path) or (has_metrics_name(path) and "/" in word):
            existing.append(path)
        elif not os.path.lexists(path) and ("/" in word or (is_value and not re.fullmatch(r"[\d.e+-]+", word))):
            possible.append(path)
    possible.sort(key=lambda path: os.path.dirname(path) == str(cwd))  # those would be found anyway
    return [Path(path) for path in dict.fromkeys(existing + possible)][:MAX_NAMED_FOLDERS]


def folders_of_process(pid: int) -> list[str]:
    """Its working folder, and those that its command line names."""
    folder = proc.folder_of(pid)
    named = [str(path) for path in folders_named_by(proc.command_of(pid), Path(folder or "/"))]
    with contextlib.suppress(OSError):
        # In another container the same path may be another folder.
        if folder and os.path.samefile(folder, proc.path_of(pid, "cwd")):
            return [folder, *named]
    return named


def _possible_paths(command: Sequence[str]) -> Iterable[tuple[str, bool]]:
    """Each word that may be a path, with whether it is an option's value."""
    for previous, word in itertools.pairwise(command):
        key, equals, value = word.partition("=")
        if equals and not re.search(r"[\s/]", key):
            yield value, True
        else:
            yield word, previous.startswith("-") and previous != "-c"
        # A word may be a whole script, as after `bash -c`.
        if len(pieces := _WORD_BREAK.split(word)) > (2 if equals else 1):
            for before, piece in itertools.pairwise(["", *pieces]):
                if "/" in piece or before.startswith("--"):
                    yield piece, True


class _TrackedPath:
    def __init__(self, path: str, depth: int, promising: bool) -> None:
        self.path, self.depth, self.promising = path, depth, promising
        self.identity: Identity | None = None
        self.stamp: Stamp | None = None
        """As of the last time that the folder was listed, or the file reported."""
        self.modified = 0.0
        self.budget = CpuBudget()


class FolderWatch:
    """Notices files that appear or change under some folders, at a cost that does not grow with what they hold.

    A bounded number of folders and files are tracked, ranked by depth, age and name. Each poll checks the time stamps
    of the best and of some others in turn, and lists only the folders that have changed.
    """

    def __init__(self, roots: Iterable[str], wanted: Callable[[str], bool], since: float) -> None:
        """A root may also be a file, and need not exist yet. `wanted` chooses files by their path."""
        self._wanted, self._since = wanted, since
        self._entries = {root: _TrackedPath(root, 0, promising=False) for root in roots}
        self._ranked = list(self._entries.values())
        self._turn = 0
        self._new_paths: deque[str] = deque(maxlen=MAX_CHILDREN)

    @property
    def files(self) -> list[str]:
        return [entry.path for entry in self._ranked if entry.stamp and self._wanted(entry.path)]

    def note_new_path(self, path: str) -> None:
        """May be called from any thread."""
        self._new_paths.append(path)

    def changes(self, *, thorough: bool = False) -> list[tuple[str, os.stat_result]]:
        """The wanted files that are seen for the first time or have changed, oldest first."""
        due = self._ranked if thorough else self._in_turn()
        while self._new_paths:
            folder, name = os.path.split(self._new_paths.popleft())
            if parent := self._entries.get(folder):
                due = [*due, *self._track_children(parent, [name])]
                self._rank()
        changed: list[tuple[str, os.stat_result]] = []
        listings = 0
        while due and listings < MAX_LISTINGS_PER_POLL:
            found = []
            for entry in due:
                status = self._status(entry)
                if status is None or stamp_of(status) == entry.stamp:
                    continue
                entry.modified = status.st_mtime
                if stat.S_ISDIR(status.st_mode):
                    listings += 1
                    found += self._list(entry, status, urgent=thorough)
                elif self._wanted(entry.path):
                    entry.stamp = stamp_of(status)
                    changed.append((entry.path, status))
            if found or changed or len(self._entries) != len(self._ranked):
                self._rank()
            due = [entry for entry in found if entry.path in self._entries]
        return sorted(changed, key=lambda change: change[1].st_mtime_ns)

    def _in_turn(self) -> list[_TrackedPath]:
        start = ALWAYS_CHECKED + self._turn
        self._turn = 0 if start + CHECKED_IN_TURN >= len(self._ranked) else self._turn + CHECKED_IN_TURN
        return self._ranked[:ALWAYS_CHECKED] + self._ranked[start : start + CHECKED_IN_TURN]

    def _status(self, entry: _TrackedPath) -> os.stat_result | None:
        try:
            status = os.stat(entry.path)
        except OSError:
            entry.stamp = None
            if entry.depth:
                self._entries.pop(entry.path, None)
            return None
        entry.identity = identity_of(status)
        return status

    def _list(self, folder: _TrackedPath, status: os.stat_result, *, urgent: bool) -> list[_TrackedPath]:
        if not folder.budget.due(urgent=urgent):
            return self._track_children(folder, _USUAL_NAMES)
        folder.stamp = stamp_of(status) if abs(time.time() - status.st_mtime) > SETTLED_SECONDS else None
        with folder.budget.working():
            names, whole = self._names_in(folder)
            return self._track_children(folder, names if whole else [*_USUAL_NAMES, *names])

    def _names_in(self, folder: _TrackedPath) -> tuple[list[str], bool]:
        limit, deadline = MAX_ENTRIES if folder.depth else MAX_ROOT_ENTRIES, time.monotonic() + MAX_LISTING_SECONDS
        folders: list[str] = []
        others: list[str] = []
        with contextlib.suppress(OSError), os.scandir(folder.path) as entries:
            for count, entry in enumerate(entries):
                if count >= limit or (count % 1000 == 0 and time.monotonic() > deadline):
                    return folders + others, False
                is_folder = entry.is_dir(follow_symlinks=False)
                if is_folder or entry.is_symlink() or self._wanted(entry.path):
                    names = folders if is_folder else others
                    if len(names) < MAX_EXAMINED or (len(names) < 2 * MAX_EXAMINED and _PROMISING.search(entry.name)):
                        names.append(entry.name)
        return folders + others, True

    def _track_children(self, folder: _TrackedPath, names: Iterable[str]) -> list[_TrackedPath]:
        """Starts tracking the best of a folder's children."""
        children, known = [], None
        for name in names:
            path = os.path.join(folder.path, name)
            if path in self._entries or is_foreign_folder(path):
                continue
            try:
                status = os.stat(path)
            except OSError:
                continue
            known = known or {entry.identity: entry.path for entry in self._entries.values()}
            # A link back up, or a folder that is named as well as found. One that was renamed is not an alias.
            is_alias = identity_of(status) in known and identity_at(known[identity_of(status)]) == identity_of(status)
            if not is_alias if stat.S_ISDIR(status.st_mode) else self._wanted(path):
                child = _TrackedPath(path, folder.depth + 1, folder.promising or bool(_PROMISING.search(name)))
                child.identity, child.modified = identity_of(status), status.st_mtime
                children.append(child)
        children = sorted(children, key=self._priority)[: MAX_CHILDREN if folder.depth else MAX_ROOT_CHILDREN]
        self._entries.update((child.path, child) for child in children)
        return children

    def _rank(self) -> None:
        self._ranked = sorted(self._entries.values(), key=self._priority)[:MAX_TRACKED]
        self._entries = {entry.path: entry for entry in self._ranked}

    def _priority(self, entry: _TrackedPath) -> tuple[bool, int, float]:
        bonus = PROMISING_BONUS if entry.promising else 0
        if entry.modified >= self._since:
            bonus += RECENT_BONUS
        return entry.depth > 0, entry.depth - bonus, -entry.modified


class PathPattern:
    """What `--log` or `--metrics` names: a file, a folder or a glob, which need not exist yet."""

    def __init__(self, text: str, wanted: Callable[[str], bool], since: float) -> None:
        """`wanted` chooses, by path, among the files of a folder."""
        self.text = text
        self.path = os.path.abspath(os.path.expanduser(text))
        self.is_folder = False
        self._wanted, self._since = wanted, since
        self._folders: list[str] = []
        self._watch: FolderWatch | None = None
        self._matches: list[str] = []
        self._budget = CpuBudget()

    @property
    def home(self) -> str:
        """The folder in which matching files are most likely to appear."""
        return self.path if self.is_folder else os.path.dirname(self._matches[-1] if self._matches else self.path)

    def covers(self, path: str) -> bool:
        """Whether a new file matches, as far as that can be told without a search."""
        if self.is_folder:
            return os.path.dirname(path) == self.path and self._wanted(path)
        return PurePath(path).match(self.path) and not os.path.basename(path).startswith(".")

    def paths(self, *, urgent: bool = False) -> list[str]:
        """A plain name is given whether or not it exists, so that its reader can say what is wrong with it."""
        if not _WILDCARD.search(self.text) or os.path.lexists(self.path):
            self.is_folder = os.path.isdir(self.path)
            return self._files_under([self.path], urgent) if self.is_folder else [self.path]
        if self._budget.due(urgent=urgent):
            with self._budget.working():
                self._expand()
        return self._matches + self._files_under(self._folders, urgent)

    def _expand(self) -> None:
        # From the text, so that brackets in the working folder's own name are not taken for wildcards.
        found = glob.iglob(os.path.expanduser(self.text), recursive=True)
        paths = sorted(os.path.abspath(path) for path in itertools.islice(found, MAX_MATCHES))
        self._matches = [path for path in paths if not os.path.isdir(path)]
        folders = [] if self._matches else paths
        # In the middle of a rotation only the old name exists, and the next search may be long in coming.
        self._matches += filter(self.covers, sorted(set(map(unrotated, self._matches)) - set(paths)))
        if folders != self._folders:
            self._folders, self._watch = folders, None

    def _files_under(self, folders: list[str], urgent: bool) -> list[str]:
        if not folders:
            return []
        self._watch = self._watch or FolderWatch(folders, self._wanted, self._since)
        self._watch.changes(thorough=urgent)
        return self._watch.files
