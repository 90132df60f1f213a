"""Notices files that appear or change under some folders, at a cost that does not grow with what they hold."""

import contextlib
import itertools
import os
import re
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from sidecar.parsing.metrics_files.recognise import has_metrics_name
from sidecar.sources.files.cursor import Identity, Stamp, identity_at, identity_of, stamp_of
from sidecar.sources.files.naming import SYSTEM_FOLDERS, is_foreign_folder
from sidecar.sources.files.pace import Pace

MAX_NAMED_FOLDERS = 24
MAX_WORDS = 2000
MAX_TRACKED = 300
"""Folders and files whose changes are looked for. The shallow, the recent and the well named are kept."""
ALWAYS_CHECKED, CHECKED_IN_TURN = 30, 90
MAX_LISTINGS_PER_LOOK = 600
MAX_CHILDREN, MAX_ROOT_CHILDREN = 48, 150
MAX_EXAMINED = 2000
MAX_ENTRIES, MAX_ROOT_ENTRIES = 5000, 3_000_000
MAX_LISTING_SECONDS = 3.0
SETTLED_SECONDS = 2.0
"""Time stamps are coarse: a folder that changed this recently may have changed again without showing it."""
RECENT_BONUS, PROMISING_BONUS = 2, 3

_PROMISING = re.compile(
    r"(?<![a-z])(?:logs?|runs?|out|outputs?|results?|exps?|experiments?|work_dirs?|tb|tensorboard|vdl|version"
    r"|checkpoints?|metrics|history|tfevents|vdlrecords|trainer_state)(?![a-z])",
    re.IGNORECASE,
)
_USUAL_NAMES = ("lightning_logs", "runs", "logs", "out", "output", "outputs", "work_dirs", "metrics.csv")
_WORD_BREAK = re.compile(r"""[\s'"=,;()\[\]{}<>|&]+""")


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


def _possible_paths(command: Sequence[str]) -> Iterable[tuple[str, bool]]:
    """Each with whether it is an option's value. A word may be a whole script, as after `bash -c`."""
    for previous, word in itertools.pairwise(command):
        key, equals, value = word.partition("=")
        if equals and not re.search(r"[\s/]", key):
            yield value, True
        else:
            yield word, previous.startswith("-") and previous != "-c"
        if len(pieces := _WORD_BREAK.split(word)) > 1 + bool(equals):
            for before, piece in itertools.pairwise(["", *pieces]):
                if "/" in piece or before.startswith("--"):
                    yield piece, True


class _Entry:
    def __init__(self, path: str, depth: int, promising: bool) -> None:
        self.path, self.depth, self.promising = path, depth, promising
        self.identity: Identity | None = None
        self.stamp: Stamp | None = None
        """When it was last listed or reported."""
        self.modified = 0.0
        self.pace = Pace()


class FolderWatch:
    def __init__(self, roots: Iterable[str], wanted: Callable[[str], bool], since: float) -> None:
        """A root may also be a file, and need not exist yet. `wanted` chooses files by name."""
        self._wanted, self._since = wanted, since
        self._entries = {root: _Entry(root, 0, promising=False) for root in roots}
        self._ranked = list(self._entries.values())
        self._turn = 0
        self._heard: deque[str] = deque(maxlen=MAX_CHILDREN)

    @property
    def files(self) -> list[str]:
        return [entry.path for entry in self._ranked if entry.stamp and self._wanted(os.path.basename(entry.path))]

    def hear_of(self, path: str) -> None:
        """May be called from any thread."""
        self._heard.append(path)

    def changes(self, *, thorough: bool = False) -> list[tuple[str, os.stat_result]]:
        """The wanted files that are seen for the first time or have changed, oldest first."""
        due = self._ranked if thorough else self._in_turn()
        while self._heard:
            folder, name = os.path.split(self._heard.popleft())
            if parent := self._entries.get(folder):
                due = [*due, *self._admit(parent, [name])]
                self._rank()
        changed: list[tuple[str, os.stat_result]] = []
        listings = 0
        while due and listings < MAX_LISTINGS_PER_LOOK:
            found = []
            for entry in due:
                status = self._status(entry)
                if status is None or stamp_of(status) == entry.stamp:
                    continue
                entry.modified = status.st_mtime
                if stat.S_ISDIR(status.st_mode):
                    listings += 1
                    found += self._list(entry, status, urgent=thorough)
                elif self._wanted(os.path.basename(entry.path)):
                    entry.stamp = stamp_of(status)
                    changed.append((entry.path, status))
            if found or changed or len(self._entries) != len(self._ranked):
                self._rank()
            due = [entry for entry in found if entry.path in self._entries]
        return sorted(changed, key=lambda change: change[1].st_mtime_ns)

    def _in_turn(self) -> list[_Entry]:
        start = ALWAYS_CHECKED + self._turn
        self._turn = 0 if start + CHECKED_IN_TURN >= len(self._ranked) else self._turn + CHECKED_IN_TURN
        return self._ranked[:ALWAYS_CHECKED] + self._ranked[start : start + CHECKED_IN_TURN]

    def _status(self, entry: _Entry) -> os.stat_result | None:
        try:
            status = os.stat(entry.path)
        except OSError:
            entry.stamp = None
            if entry.depth:
                self._entries.pop(entry.path, None)
            return None
        entry.identity = identity_of(status)
        return status

    def _list(self, folder: _Entry, status: os.stat_result, *, urgent: bool) -> list[_Entry]:
        if not folder.pace.due(urgent=urgent):
            return self._admit(folder, _USUAL_NAMES)
        folder.stamp = stamp_of(status) if abs(time.time() - status.st_mtime) > SETTLED_SECONDS else None
        with folder.pace.working():
            names, whole = self._names_in(folder)
            return self._admit(folder, names if whole else [*_USUAL_NAMES, *names])

    def _names_in(self, folder: _Entry) -> tuple[list[str], bool]:
        limit, deadline = MAX_ENTRIES if folder.depth else MAX_ROOT_ENTRIES, time.monotonic() + MAX_LISTING_SECONDS
        folders: list[str] = []
        others: list[str] = []
        with contextlib.suppress(OSError), os.scandir(folder.path) as entries:
            for count, entry in enumerate(entries):
                if count >= limit or (count % 1000 == 0 and time.monotonic() > deadline):
                    return folders + others, False
                is_folder = entry.is_dir(follow_symlinks=False)
                if is_folder or entry.is_symlink() or self._wanted(entry.name):
                    names = folders if is_folder else others
                    if len(names) < MAX_EXAMINED or (len(names) < 2 * MAX_EXAMINED and _PROMISING.search(entry.name)):
                        names.append(entry.name)
        return folders + others, True

    def _admit(self, folder: _Entry, names: Iterable[str]) -> list[_Entry]:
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
            if not is_alias if stat.S_ISDIR(status.st_mode) else self._wanted(name):
                child = _Entry(path, folder.depth + 1, folder.promising or bool(_PROMISING.search(name)))
                child.identity, child.modified = identity_of(status), status.st_mtime
                children.append(child)
        children = sorted(children, key=self._standing)[: MAX_CHILDREN if folder.depth else MAX_ROOT_CHILDREN]
        self._entries.update((child.path, child) for child in children)
        return children

    def _rank(self) -> None:
        self._ranked = sorted(self._entries.values(), key=self._standing)[:MAX_TRACKED]
        self._entries = {entry.path: entry for entry in self._ranked}

    def _standing(self, entry: _Entry) -> tuple[bool, int, float]:
        bonus = RECENT_BONUS * (entry.modified >= self._since) + PROMISING_BONUS * entry.promising
        return entry.depth > 0, entry.depth - bonus, -entry.modified
