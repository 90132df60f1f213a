"""Picks the logs and metrics files out of a finished run's folder, and puts them in reading order."""

import contextlib
import os
import re
from collections import deque

from sidecar.parsing.metrics_files.registry import has_metrics_name
from sidecar.sources.files.naming import (
    checkpoint_of,
    generation,
    has_log_name,
    is_foreign_folder,
    is_wandb_extra,
    natural_order,
    unrotated,
)

MAX_ENTRIES = 200_000
MAX_ENTRIES_PER_FOLDER = 20_000
MAX_FILES = 2_000
MAX_FILES_PER_FOLDER = 512
_DATA_FOLDER = re.compile(r"(?:^|[/\\])(?:data|datasets?|corpus|labels|samples|predictions)(?:$|[/\\])", re.IGNORECASE)


def run_files(folder: str) -> tuple[list[str], bool]:
    """The files, and whether the whole folder was searched. Raises OSError if it cannot be listed."""
    os.scandir(folder).close()
    files: list[str] = []
    waiting, visited = deque([folder]), {os.path.realpath(folder)}
    entries, whole = 0, True
    while waiting and entries < MAX_ENTRIES and len(files) < MAX_FILES:
        found, folders, count = _list(current := waiting.popleft())
        entries += count + 1
        whole = whole and count < MAX_ENTRIES_PER_FOLDER and len(found) <= MAX_FILES_PER_FOLDER
        if _DATA_FOLDER.search(current.removeprefix(folder)):  # a corpus may say anything
            found = [path for path in found if not path.lower().endswith(".txt")]
        files += found[:MAX_FILES_PER_FOLDER]
        for path in folders:
            if (real := os.path.realpath(path)) not in visited:
                visited.add(real)
                waiting.append(path)
    return sorted(_without_older_states(files), key=_reading_order), whole and not waiting


def oldest_first(paths: list[str]) -> list[str]:
    """Keeps the order given, but for each log's rotated files, which a shell's `train.log*` gives newest first."""
    places = {unrotated(path): place for place, path in reversed(list(enumerate(paths)))}
    named = set(paths)

    def order(path: str) -> tuple[int, tuple[int, int, str]]:
        return places[unrotated(path)], generation(path) if unrotated(path) in named else (0, 0, "")

    return sorted(paths, key=order)


def _list(folder: str) -> tuple[list[str], list[str], int]:
    files, folders, count = [], [], 0
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for count, entry in enumerate(entries, 1):
            with contextlib.suppress(OSError):
                if entry.is_dir():
                    folders += [] if is_foreign_folder(entry.path) else [entry.path]
                elif _is_wanted(entry) and entry.is_file():
                    files.append(entry.path)
            if count >= MAX_ENTRIES_PER_FOLDER:
                break
    return sorted(files, key=natural_order), sorted(folders, key=natural_order), count


def _is_wanted(entry: os.DirEntry[str]) -> bool:
    path = os.path.abspath(entry.path)
    if entry.name.startswith(".") or is_wandb_extra(path):
        return False
    return has_log_name(path) or has_metrics_name(unrotated(path))


def _without_older_states(files: list[str]) -> list[str]:
    """Each `trainer_state.json` holds the whole history so far. The one outside the checkpoints is written last."""
    newest: dict[str, tuple[float, str]] = {}
    for path in files:
        if checkpoint := checkpoint_of(path):
            run, step = checkpoint
            newest[run] = max(newest.get(run, (-1, "")), (float("inf") if step is None else step, path))
    return [path for path in files if not checkpoint_of(path)] + [path for _, path in newest.values()]


def _reading_order(path: str) -> tuple[bool, list[str], tuple[int, int, str]]:
    """Metrics first: how the logs end is how the run ended."""
    base = unrotated(path)
    return not has_metrics_name(base), natural_order(base), generation(path)
