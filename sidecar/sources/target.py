"""The process that `attach` watches: finding it, and seeing it end."""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from sidecar.model import BlindSpot, UserError
from sidecar.observations import JobExit, Observation, SourceStatus
from sidecar.sources.base import Source
from sidecar.sources.files.cursor import STAMP_SLACK
from sidecar.sources.files.owner import is_sidecar, is_viewer
from sidecar.system import proc
from sidecar.system.exit_status import ExitWatch
from sidecar.system.process_tree import JobTree

EXIT_FILE_WAIT_SECONDS = 2.0
"""Seconds that a shell wrapper is given to write down the status of a process that has ended."""
EXIT_FILE_INTERVAL = 0.05
SEARCH_INTERVAL = 1.0


class TargetSource(Source):
    name = "job"
    interval = 0.5

    def __init__(self, tree: JobTree, *, pid: int | None, match: str | None, exit_file: Path | None) -> None:
        super().__init__()
        self._tree, self._exit_file = tree, exit_file
        self._pattern = _compile(match) if match is not None else None
        self._process: psutil.Process | None = None
        self._exit_watch: ExitWatch | None = None
        self._started_at = 0.0
        self._ended = False
        self._search_at = 0.0
        if pid is not None:
            self._adopt(_process(pid))

    def poll(self) -> Iterator[Observation]:
        if self._ended:
            return
        if self._pattern and not self._process and time.monotonic() >= self._search_at:
            self._search_at = time.monotonic() + SEARCH_INTERVAL
            if found := _topmost_match(self._pattern):
                self._adopt(found)
        yield self._status()
        yield from self._exit(expected=False)

    def last_poll(self) -> Iterable[Observation]:
        return () if self._ended else self._exit(expected=not self._process)

    def _adopt(self, process: psutil.Process) -> None:
        self._process, self._exit_watch = process, ExitWatch(process.pid)
        self._tree.adopt(process.pid)
        if stat := proc.stat_of(process.pid):
            self._started_at = stat.started_at

    def _status(self) -> SourceStatus:
        if self._pattern and not self._process:
            waiting = BlindSpot("no_match", f"No process has matched --match '{self._pattern.pattern}'.")
            return SourceStatus(source=self.name, up=False, blind_spots=(waiting,))
        return SourceStatus(source=self.name, up=True)

    def _exit(self, *, expected: bool) -> list[Observation]:
        gone, seen = _how_it_ended(self._process) if self._process else (False, None)
        written = self._written_status(EXIT_FILE_WAIT_SECONDS if gone or expected else 0)
        if written is None and not gone:
            return []
        self._ended = True
        if self._exit_watch and (code := self._exit_watch.returncode()) is not None:
            seen = JobExit.from_returncode(code)
        return [JobExit.from_shell_status(written) if written is not None else seen or JobExit(code=None)]

    def _written_status(self, timeout: float) -> int | None:
        deadline = time.monotonic() + timeout
        while self._exit_file:
            with contextlib.suppress(OSError, ValueError):
                # A restarted container finds its predecessor's file.
                if self._exit_file.stat().st_mtime >= self._started_at - STAMP_SLACK:
                    return int(self._exit_file.read_bytes())
            if time.monotonic() >= deadline:
                break
            time.sleep(EXIT_FILE_INTERVAL)
        return None


def _compile(match: str) -> re.Pattern[str]:
    if not match:
        raise UserError("--match needs a pattern: an empty one matches every process.")
    try:
        return re.compile(match)
    except re.error as error:
        raise UserError(f"--match '{match}' is not a regular expression: {error}.") from None


def _process(pid: int) -> psutil.Process:
    if pid == os.getpid():
        raise UserError(f"Process {pid} is the sidecar itself. In a Pod, set shareProcessNamespace: true.")
    try:
        return psutil.Process(pid)
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise UserError(f"There is no process {pid}.") from None


def _topmost_match(pattern: re.Pattern[str]) -> psutil.Process | None:
    """The oldest matching process with no matching ancestor: the launcher, not a rank or a loader worker."""
    me = os.getpid()
    matching: dict[int, list[int]] = {}
    for pid in proc.list_processes().keys() - {me, *proc.ancestors_of(me)}:
        command = proc.command_of(pid)
        if command and pattern.search(" ".join(command)) and not _only_mentions(pattern, command):
            matching[pid] = proc.ancestors_of(pid)
    found = []
    for pid, ancestors in matching.items():
        if me not in ancestors and matching.keys().isdisjoint(ancestors):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                found.append((process.create_time(), pid, process))
    return min(found)[2] if found else None


def _only_mentions(pattern: re.Pattern[str], command: list[str]) -> bool:
    """`vim train.py` is not the job, unless it is the editor itself that the pattern asks for."""
    if is_sidecar(command):
        return True
    asked_for = (found := pattern.search(" ".join(command))) and found.start() < len(command[0])
    return is_viewer(command) and not asked_for


def _how_it_ended(process: psutil.Process) -> tuple[bool, JobExit | None]:
    """Whether the process has ended, and how if its parent has not collected the status yet."""
    try:
        if not process.is_running():
            return True, None
        if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
            return False, None
    except psutil.NoSuchProcess:
        return True, None
    code = proc.returncode_of(process.pid)
    return True, None if code is None else JobExit.from_returncode(code)
