"""Whether a metrics file that turned up in the job's folders is the job's. In doubt it says so, and never guesses."""

import contextlib
import itertools
import math
import os
import re
import socket
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import psutil

from sidecar.sources.files import processes
from sidecar.sources.files.cursor import identity_of
from sidecar.sources.files.job_output import MAX_PROCESSES, output_files
from sidecar.sources.files.neighbours import Neighbour, Neighbours, is_within
from sidecar.system.process_tree import JobTree

MAX_SIBLINGS = 200
_EVENT_FILE = re.compile(r".*tfevents\.\d+\.(?P<host>.+?)(?:\.(?P<pid>\d+)\.\d+(?:\.\D.*)?)?")
_RUN_FOLDER = re.compile(r"version_\d+")


class Verdict(NamedTuple):
    ours: bool
    doubt: str = ""
    """Why we cannot tell, as the end of a sentence."""
    contested: bool = False
    """Another process was seen writing, so the rows so far stay unread even if the file later proves to be ours."""


OURS, NOT_OURS = Verdict(ours=True), Verdict(ours=False, contested=True)


class Ownership:
    def __init__(self, tree: JobTree, roots: Sequence[str], watched_since: float) -> None:
        """The first root is the working folder. Before `watched_since` we did not see who else was here."""
        self._tree, self._roots, self._watched_since = tree, roots, watched_since
        self._command = processes.command_of(tree.root.pid) if tree.root else []
        self._named = [root for root in roots if not is_within(roots[0], root)]
        self._user = os.geteuid()
        self.neighbours = Neighbours(tree, roots)

    def judge(self, path: str, status: os.stat_result) -> Verdict:
        members = [process.pid for process in self._tree.members(fresh=True)][:MAX_PROCESSES]
        file = identity_of(status)
        if file in output_files([os.getpid(), os.getppid(), *members]):
            return NOT_OURS
        if verdict := self._by_name(os.path.basename(path), members):
            return verdict
        self.neighbours.look_afresh()
        writer = self._other_writer(status)
        if any(processes.is_writing(pid, file) for pid in members):
            return _shared_with(writer) if writer else OURS
        if writer:
            return NOT_OURS
        if verdict := self._by_siblings(path, members):
            return verdict
        if status.st_mtime < self._watched_since and _distance(path, self._named) == math.inf:
            return Verdict(False, "it was last written before we could see by whom")
        if status.st_uid not in self._users():
            return Verdict(False, "it belongs to another user")
        return self._by_elimination(path, status)

    def challenge(self, path: str, status: os.stat_result, *, shrank: bool) -> Verdict:
        """For a file that was ours and has changed: a job started later may have taken it over."""
        if _EVENT_FILE.fullmatch(os.path.basename(path)):
            return OURS
        if shrank:
            return self.judge(path, status)
        writer = self._other_writer(status)
        return _shared_with(writer) if writer else OURS

    def _by_name(self, name: str, members: list[int]) -> Verdict | None:
        """TensorBoard's writers sign their files with their host and, but for tensorboardX, their pid."""
        signed = _EVENT_FILE.fullmatch(name)
        if not signed:
            return None
        host = socket.gethostname()
        if not f"{signed['host']}.".startswith(f"{host}.") and f".{host}." not in f"{name}.":
            return Verdict(False, f"it was written on {signed['host']}, not on this host")
        if not signed["pid"] or signed["host"] != host:
            return None
        pid = int(signed["pid"])
        if pid in members or self._tree.ever_held(pid):
            return OURS
        if processes.lineage_of(pid) or any(neighbour.pid == pid for neighbour in self.neighbours.all()):
            return NOT_OURS
        return Verdict(False, f"its writer, process {pid}, ended before it was seen")

    def _by_siblings(self, path: str, members: list[int]) -> Verdict | None:
        """Lightning gives each run a folder of its own, where an event file vouches for the CSV."""
        folder = os.path.dirname(path)
        verdicts = set()
        if _RUN_FOLDER.fullmatch(os.path.basename(folder)):
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                verdicts = {self._by_name(entry.name, members) for entry in itertools.islice(entries, MAX_SIBLINGS)}
        decided = verdicts & {OURS, NOT_OURS}
        return decided.pop() if len(decided) == 1 else None

    def _other_writer(self, status: os.stat_result) -> Neighbour | None:
        active = (one for one in self.neighbours.all() if not one.gone_at and one.may_have_written(status.st_mtime))
        return next((one for one in active if processes.is_writing(one.pid, identity_of(status))), None)

    def _by_elimination(self, path: str, status: os.stat_result) -> Verdict:
        """Of all who could have written it, it is that one's who works in or names the closest folder."""
        ours = _distance(path, self._roots)
        doubt = None
        for rival in self.neighbours.all():
            if not rival.may_have_written(status.st_mtime):
                continue
            if _distance(path, rival.named) < ours:
                return NOT_OURS
            theirs = _distance(path, [*rival.named, *filter(None, [rival.folder])])
            if theirs <= ours or (theirs < math.inf and self._may_share_default(rival)):
                doubt = _shared_with(rival)
        return doubt or OURS

    def _may_share_default(self, rival: Neighbour) -> bool:
        """The same script with no folder named may write, by default, to the one that our job spells out."""
        scripts = {word for word in self._command if word.endswith(".py")}
        same_start = rival.folder in self._roots and not scripts.isdisjoint(rival.command)
        return same_start and not any(map(os.path.isdir, rival.named))

    def _users(self) -> set[int]:
        users = {self._user}
        for process in self._tree.members()[:MAX_PROCESSES]:
            with contextlib.suppress(psutil.Error):
                users.add(process.uids().effective)
        return users


def _shared_with(rival: Neighbour) -> Verdict:
    program = " ".join(os.path.basename(word) for word in rival.command[:2])
    return Verdict(False, f"process {rival.pid} ({program[:60]}) could be writing it too", contested=rival.wrote_at > 0)


def _distance(path: str, folders: Iterable[str]) -> float:
    """How many levels the file lies below the closest of these."""
    spellings = {path, os.path.realpath(path)}
    levels = [
        spelling[len(folder.rstrip("/")) :].count("/")
        for folder in folders
        for spelling in spellings
        if is_within(spelling, folder)
    ]
    return min(levels, default=math.inf)
