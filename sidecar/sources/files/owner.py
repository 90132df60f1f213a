"""Whether a metrics file that turned up in the job's folders is the job's, or another process's."""

import contextlib
import itertools
import math
import os
import re
import socket
import stat
import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil

from sidecar.sources.files.cursor import STAMP_SLACK, Identity, identity_of
from sidecar.sources.files.finding import CpuBudget, folders_named_by
from sidecar.system import proc
from sidecar.system.process_tree import JobTree

MAX_NEARBY = 256
REMEMBERED_SECONDS = 120.0
ACTIVE_SECONDS = 3.0

MAX_SIBLINGS = 200
_EVENT_FILE = re.compile(r".*tfevents\.\d+\.(?P<host>.+?)(?:\.(?P<pid>\d+)\.\d+(?:\.\D.*)?)?")
_RUN_FOLDER = re.compile(r"version_\d+")

MAX_PROCESSES = 128
_SIDECAR_COMMAND = re.compile(
    r"(?:^|[\s/])sidecar\s+(?:watch|attach)\b|\bsidecar[./](?:relay|monitor)\b|\bsidecar/__main__\.py"
    r"|^signal-witness |^output-(?:copier|standby)"
)
_SHELLS = re.compile(r"-?(?:ba|da|z|k|fi|t?c|a)?sh")
_VIEWERS = re.compile(
    r"tail|tee|cat|less|more|p?grep|watch|sleep|[hb]?top|nv[it]+op|nvidia-smi|gpustat|py-spy|tmux(?::.*)?|screen|SCREEN|ssh"
    r"|n?vim?|nano|emacs|git|code|tensorboard(?:\.main)?|visualdl|jupyter-(?:lab|notebook|server)|prometheus|curl"
)


class NearbyProcess:
    """A process outside the job that works in, or names, one of the job's folders."""

    def __init__(self, pid: int, command: list[str], folder: str | None, started_at: float) -> None:
        self.pid, self.command, self.folder, self.started_at = pid, command, folder, started_at
        self.gone_at: float | None = None
        self._first_seen_at = time.time()
        self._written = proc.bytes_written_by(pid)
        self.wrote_at = 0.0

    @cached_property
    def named(self) -> list[str]:
        return [str(path) for path in folders_named_by(self.command, Path(self.folder or "/"))]

    def update(self) -> None:
        written = proc.bytes_written_by(self.pid)
        if written != self._written:
            self._written, self.wrote_at = written, time.time()

    def may_have_written(self, moment: float) -> bool:
        """False if the process did not exist at that moment, or has written nothing anywhere since before it."""
        if self.started_at > moment + STAMP_SLACK or (self.gone_at and self.gone_at < moment - STAMP_SLACK):
            return False
        if self.gone_at or self._written is None:
            return True
        unobserved = self._written > 0 and self._first_seen_at > moment - STAMP_SLACK
        return unobserved or self.wrote_at >= min(moment, time.time() - ACTIVE_SECONDS)


class NearbyProcesses:
    """Keeps the list of nearby processes, and remembers for a while those that have ended."""

    def __init__(self, tree: JobTree, roots: Sequence[str]) -> None:
        self._tree, self._roots = tree, roots
        self._examined: set[int] = set()
        self._young: set[int] = set()
        self._budget = CpuBudget()
        self._found: dict[int, NearbyProcess] = {}
        self._above = set(proc.ancestors_of(os.getpid()))
        self._above.update(proc.ancestors_of(tree.root.pid) if tree.root else ())

    def all(self) -> list[NearbyProcess]:
        return [process for pid, process in self._found.items() if not self._tree.was_member(pid)]

    def update_cheaply(self) -> None:
        """Cheap and regular, because a job that writes its file as it exits is gone by the time we ask."""
        if not self._budget.due():
            return
        with self._budget.working():
            pids = set(self._tree.machine.get(fresh=False))
        # A second update at the new ones: they may have been caught before their `exec` or `cd`.
        again, self._young = self._young & pids, pids - self._examined
        self._update(pids, self._young | again)

    def update_all(self) -> None:
        pids = set(self._tree.machine.get(fresh=True))
        self._update(pids, pids)

    def _update(self, pids: set[int], to_examine: set[int]) -> None:
        now, self._examined = time.time(), pids
        for pid, process in list(self._found.items()):
            if pid in pids and not process.gone_at:
                process.update()
            elif now - (gone_at := process.gone_at or now) > REMEMBERED_SECONDS or pid in pids:
                del self._found[pid]
            else:
                process.gone_at = gone_at
        for pid in to_examine - self._above:
            self._examine(pid)

    def _examine(self, pid: int) -> None:
        folder, command = proc.folder_of(pid), proc.command_of(pid)
        known = self._found.get(pid)
        if not command or (known and (known.folder, known.command) == (folder, command)):
            return
        self._found.pop(pid, None)
        if not self._is_near(folder, command) or is_viewer(command) or not (found := proc.stat_of(pid)):
            return
        ours = {os.getpid(), self._tree.root.pid if self._tree.root else None}
        if ours.isdisjoint([pid, *proc.ancestors_of(pid)]):
            if len(self._found) >= MAX_NEARBY:
                del self._found[min(self._found, key=lambda other: self._found[other].gone_at or float("inf"))]
            self._found[pid] = NearbyProcess(pid, command, folder, found.started_at)

    def _is_near(self, folder: str | None, command: list[str]) -> bool:
        line = " ".join(command)
        if any(root in line for root in self._roots) or (folder and ".." in line):
            return True
        if folder is None or folder == "/":
            return folder in self._roots
        return any(_is_within(folder, root) or _is_within(root, folder) for root in self._roots)


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


class OwnerVerdict(NamedTuple):
    ours: bool
    doubt: str = ""
    """Why we cannot tell, as the end of a sentence."""
    written_by_other: bool = False
    """Another process was seen writing, so the rows so far stay unread even if the file later proves to be ours."""


OURS, NOT_OURS = OwnerVerdict(ours=True), OwnerVerdict(ours=False, written_by_other=True)


class OwnerCheck:
    """Decides whose a file is, and says so when it cannot tell.

    The first evidence that applies decides: a pid in the file's name, a process that has the file open for writing,
    an event file beside it, and last which of the processes that wrote anything at that time works closest to it.
    """

    def __init__(self, tree: JobTree, roots: Sequence[str], watched_since: float) -> None:
        """The first root is the working folder. Before `watched_since` we did not see who else was here."""
        self._tree, self._roots, self._watched_since = tree, roots, watched_since
        self._command = proc.command_of(tree.root.pid) if tree.root else []
        self._named = [root for root in roots if not _is_within(roots[0], root)]
        self._user = os.geteuid()
        self.nearby = NearbyProcesses(tree, roots)

    def judge(self, path: str, status: os.stat_result) -> OwnerVerdict:
        members = [process.pid for process in self._tree.members(fresh=True)][:MAX_PROCESSES]
        file = identity_of(status)
        if file in output_files([os.getpid(), os.getppid(), *members]):
            return NOT_OURS
        if verdict := self._by_name(os.path.basename(path), members):
            return verdict
        self.nearby.update_all()
        writer = self._other_writer(status)
        if any(_is_writing(pid, file) for pid in members):
            return _shared_with(writer) if writer else OURS
        if writer:
            return NOT_OURS
        if verdict := self._by_siblings(path, members):
            return verdict
        if status.st_mtime < self._watched_since and _distance(path, self._named) == math.inf:
            return OwnerVerdict(False, "it was last written before we could see by whom")
        if status.st_uid not in self._users():
            return OwnerVerdict(False, "it belongs to another user")
        return self._by_elimination(path, status)

    def judge_again(self, path: str, status: os.stat_result, *, shrank: bool) -> OwnerVerdict:
        """For a file that was ours and has changed: a job started later may have taken it over."""
        if _EVENT_FILE.fullmatch(os.path.basename(path)):
            return OURS
        if shrank:
            return self.judge(path, status)
        writer = self._other_writer(status)
        return _shared_with(writer) if writer else OURS

    def _by_name(self, name: str, members: list[int]) -> OwnerVerdict | None:
        """TensorBoard's writers sign their files with their host and, but for tensorboardX, their pid."""
        signed = _EVENT_FILE.fullmatch(name)
        if not signed:
            return None
        host = socket.gethostname()
        if not f"{signed['host']}.".startswith(f"{host}.") and f".{host}." not in f"{name}.":
            return OwnerVerdict(False, f"it was written on {signed['host']}, not on this host")
        if not signed["pid"] or signed["host"] != host:
            return None
        pid = int(signed["pid"])
        if pid in members or self._tree.was_member(pid):
            return OURS
        if proc.stat_of(pid) or any(process.pid == pid for process in self.nearby.all()):
            return NOT_OURS
        return OwnerVerdict(False, f"its writer, process {pid}, ended before it was seen")

    def _by_siblings(self, path: str, members: list[int]) -> OwnerVerdict | None:
        """Lightning gives each run a folder of its own, where an event file vouches for the CSV."""
        folder = os.path.dirname(path)
        verdicts = set()
        if _RUN_FOLDER.fullmatch(os.path.basename(folder)):
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                verdicts = {self._by_name(entry.name, members) for entry in itertools.islice(entries, MAX_SIBLINGS)}
        decided = verdicts & {OURS, NOT_OURS}
        return decided.pop() if len(decided) == 1 else None

    def _other_writer(self, status: os.stat_result) -> NearbyProcess | None:
        active = (one for one in self.nearby.all() if not one.gone_at and one.may_have_written(status.st_mtime))
        return next((one for one in active if _is_writing(one.pid, identity_of(status))), None)

    def _by_elimination(self, path: str, status: os.stat_result) -> OwnerVerdict:
        """Of the processes that could have written the file, its owner works in or names the closest folder."""
        ours = _distance(path, self._roots)
        doubt = None
        for other in self.nearby.all():
            if not other.may_have_written(status.st_mtime):
                continue
            if _distance(path, other.named) < ours:
                return NOT_OURS
            theirs = _distance(path, [*other.named, *filter(None, [other.folder])])
            if theirs <= ours or (theirs < math.inf and self._may_share_default(other)):
                doubt = _shared_with(other)
        return doubt or OURS

    def _may_share_default(self, other: NearbyProcess) -> bool:
        """The same script with no folder named may write, by default, to the one that our job spells out."""
        scripts = {word for word in self._command if word.endswith(".py")}
        same_start = other.folder in self._roots and not scripts.isdisjoint(other.command)
        return same_start and not any(map(os.path.isdir, other.named))

    def _users(self) -> set[int]:
        users = {self._user}
        for process in self._tree.members()[:MAX_PROCESSES]:
            with contextlib.suppress(psutil.Error):
                users.add(process.uids().effective)
        return users


def _shared_with(other: NearbyProcess) -> OwnerVerdict:
    # Any argument but a script could be a secret, and another process's secrets are not known to the redactor.
    scripts = [word for word in other.command[1:2] if word.endswith((".py", ".sh"))]
    program = " ".join(os.path.basename(word) for word in [*other.command[:1], *scripts])
    return OwnerVerdict(
        False, f"process {other.pid} ({program[:60]}) could be writing it too", written_by_other=other.wrote_at > 0
    )


def _distance(path: str, folders: Iterable[str]) -> float:
    """How many levels the file lies below the closest of these."""
    spellings = {path, os.path.realpath(path)}
    levels = [
        spelling[len(folder.rstrip("/")) :].count("/")
        for folder in folders
        for spelling in spellings
        if _is_within(spelling, folder)
    ]
    return min(levels, default=math.inf)


def is_sidecar(command: list[str]) -> bool:
    return bool(_SIDECAR_COMMAND.search(" ".join(command)))


def is_viewer(command: list[str]) -> bool:
    """Viewers, editors, interactive shells and other sidecars do no training."""
    program, *arguments = (os.path.basename(word) for word in command)
    if _SHELLS.fullmatch(program) and all(word.startswith("-") for word in arguments):
        return True
    if program.startswith("python"):
        program = next((word for word in arguments if word != "-m"), program)
    return bool(_VIEWERS.fullmatch(program)) or "/.vscode-server/" in command[0] or is_sidecar(command)


def output_files(pids: Iterable[int]) -> dict[Identity, str]:
    """The regular files that these processes' standard output and error go to.

    Each comes with its link under /proc, which can be opened even if the file is deleted or in another container.
    """
    found: dict[Identity, str] = {}
    for pid in itertools.islice(pids, MAX_PROCESSES):
        for link in (proc.path_of(pid, "fd/1"), proc.path_of(pid, "fd/2")):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := os.stat(link)).st_mode):
                    found.setdefault(identity_of(status), link)
    return found


def _is_writing(pid: int, file: Identity) -> bool:
    return any(identity_of(status) == file for _, status in proc.written_files(pid))
