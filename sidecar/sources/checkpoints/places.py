"""Where a live job's checkpoints may appear, and whether one that has appeared is the job's."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence

import psutil
from cachetools import FIFOCache

from sidecar.observations.checkpoints import CheckpointMentioned
from sidecar.parsing.checkpoints import names
from sidecar.sources.checkpoints import layout
from sidecar.sources.checkpoints.layout import StoredCheckpoint
from sidecar.sources.files.cursor import STAMP_SLACK
from sidecar.sources.files.finding import CpuBudget, FolderWatch
from sidecar.sources.files.naming import SYSTEM_FOLDERS
from sidecar.sources.files.owner import OURS, OwnerCheck, OwnerVerdict
from sidecar.system import proc
from sidecar.system.process_tree import JobTree

MAX_LEARNED_FOLDERS = 12
MAX_PROCESSES = 16
MAX_REMEMBERED = 256
_FOLDER_VARIABLE = re.compile(
    r"(?:.*_)?(?:CHECKPOINTS?|CKPTS?|OUT|OUTPUT|SAVE|MODEL|RUN)(?:_(?:DIR|PATH|ROOT|FOLDER))?"
)
_RESUME_OPTION = re.compile(r"(?:^|\s)[-+]*(?:[\w.-]*resume[\w-]*|ckpt_path)[= ]([^\s'\"]+)")


class CheckpointPlaces:
    """Watches the working folder and those that the command names, and learns of others as the job runs.

    It learns from the paths that the log names, from variables such as `OUTPUT_DIR`, and from checkpoints that the
    job's processes have open for writing.
    """

    def __init__(self, tree: JobTree, roots: Sequence[str], *, since: float, watched_since: float) -> None:
        """The first root is the working folder."""
        self._tree, self._roots = tree, list(roots)
        self._since, self._watched_since = since - STAMP_SLACK, watched_since - STAMP_SLACK
        self._watches = [FolderWatch(roots, names.is_checkpoint_file, self._since)]
        self._owner = OwnerCheck(tree, self._roots, self._watched_since)
        self._own_series: FIFOCache[str, bool] = FIFOCache(MAX_REMEMBERED)
        self._named: FIFOCache[str, bool] = FIFOCache(MAX_REMEMBERED)
        """The paths that the job itself has named or opened, with True for those that it resumed from."""
        self._mentions: Sequence[CheckpointMentioned] = ()
        self._pending: list[str] = []
        self._budget = CpuBudget()
        self._has_searched = self._looked_for_resumed = False
        self._command: Sequence[str] = ()
        self._learn_from_command()

    def changed_files(self, mentions: Sequence[CheckpointMentioned], *, thorough: bool) -> list[str]:
        for mention in mentions:
            if mention not in self._mentions:
                self._learn(mention.path, resumed=mention.resumed)
        self._mentions = mentions
        if self._budget.due():
            with self._budget.working():
                self._learn_from_command()
                for path in self._files_being_written():
                    self._learn(path, resumed=False)
        self._owner.nearby.update_cheaply()
        changes = [change for watch in self._watches for change in watch.changes(thorough=thorough)]
        paths, self._pending, self._has_searched = self._pending, [], True
        return paths + [path for path, status in changes if status.st_mtime >= self._since]

    def learn_resumed(self, steps: range) -> None:
        """Many trainers resume without a word. One older checkpoint just before the run's first step gives it away."""
        if not steps or self._looked_for_resumed or not self._has_searched:
            return
        self._looked_for_resumed = True
        paths = {layout.whole_folder_of(file) or file for watch in self._watches for file in watch.files}
        positions = {path: names.position_in(path) for path in paths if not names.is_auxiliary(os.path.basename(path))}
        found = [path for path, named in positions.items() if (named.step or named.number or -1) in steps]
        if len(found) == 1:
            self._learn(found[0], resumed=True)

    def judge(self, checkpoint: StoredCheckpoint) -> OwnerVerdict:
        """The checkpoint that the job resumed from counts as its own: it may be the only good one."""
        paths = [checkpoint.path, *(os.path.join(checkpoint.folder, file.name) for file in checkpoint.files)]
        if checkpoint.saved_at < self._since:
            return OwnerVerdict(ours=any(map(self._named.get, paths)))
        series = names.series_of(checkpoint.path)
        if series in self._own_series or any(path in self._named for path in paths):
            verdict = OURS
        else:
            path = os.path.join(checkpoint.folder, checkpoint.main_file.name)
            verdict = self._owner.judge(path, os.stat(path))
        if verdict.ours:
            self._own_series[series] = True
        return verdict

    def _learn_from_command(self) -> None:
        """Once for each command: a launch script often sets its variables and then becomes the trainer."""
        if not (job := self._tree.root) or (command := proc.command_of(job.pid)) == self._command:
            return
        self._command = command
        for path in _RESUME_OPTION.findall(" ".join(command)):
            self._learn(path, resumed=True)
        with contextlib.suppress(psutil.Error, OSError):
            for name, value in job.environ().items():
                if _FOLDER_VARIABLE.fullmatch(name) and value.startswith("/"):
                    self._watch(os.path.realpath(value))

    def _learn(self, text: str, *, resumed: bool) -> None:
        path = os.path.realpath(os.path.join(self._roots[0], os.path.expanduser(text)))
        if self._named.get(path) in (True, resumed):
            return
        self._named[path] = resumed
        is_file = names.is_checkpoint_file(path)
        if is_file or names.is_numbered_folder(os.path.basename(path)):
            self._pending += [path] if is_file and not os.path.isdir(path) else _files_in(path)
            if not resumed:
                self._watch(os.path.dirname(layout.whole_folder_of(path) or path))
        elif not resumed and not os.path.splitext(path)[1]:
            self._watch(path if os.path.isdir(path) else os.path.dirname(path))

    def _watch(self, folder: str) -> None:
        is_system = any(f"{folder}/".startswith(f"{system}/") for system in SYSTEM_FOLDERS) or folder == "/"
        is_watched = folder in self._roots or os.path.dirname(folder) in self._roots
        if not is_system and not is_watched and len(self._watches) <= MAX_LEARNED_FOLDERS:
            self._roots.append(folder)
            self._watches.append(FolderWatch([folder], names.is_checkpoint_file, self._since))
            self._owner = OwnerCheck(self._tree, self._roots, self._watched_since)

    def _files_being_written(self) -> Iterator[str]:
        for process in self._tree.members()[:MAX_PROCESSES]:
            yield from (path for path, _ in proc.written_files(process.pid) if names.is_checkpoint_file(path))


def _files_in(folder: str) -> Iterable[str]:
    paths = (os.path.join(above, name) for above, _, files in os.walk(folder) for name in files)
    return itertools.islice(filter(names.is_checkpoint_file, itertools.islice(paths, layout.MAX_FILES)), 1)
