"""Finds out who else writes to the file that the job's output goes to. Their lines must not pass for the job's."""

import contextlib
import fcntl
import os
from collections.abc import Iterable

from sidecar.relay import linux
from sidecar.relay.linux import STDERR, STDOUT


def is_shared(fd: int) -> bool:
    """Whether the file is another process's output too, or may become that unnoticed.

    A file that is opened to append (`>>`, nohup.out, Slurm) can get lines from any process or host at any time. The
    shell or script that started us holds the file as well, but is only waiting for us. Its later children can be seen
    only if the kernel lists them.
    """
    if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND or not os.path.exists("/proc/thread-self/children"):
        return True
    path, ours = _path_of(fd), {os.getpid(), *linux.ancestors(os.getpid())}
    return any(_positions(pid, path, (STDOUT, STDERR)) for pid in linux.all_pids() - ours)


class LateWriters:
    """Looks for writers that appear after the file was left to the job."""

    def __init__(self, fd: int, wrapper_pid: int, job_pid: int) -> None:
        self._fd, self._family = fd, {wrapper_pid, job_pid, os.getpid()}
        self._holders = {pid for pid in linux.ancestors(wrapper_pid) if _positions(pid, _path_of(fd))}

    def share_the_jobs_position(self) -> bool:
        """Whether a script that started us has handed the open file to another child, whose writes look the same."""
        parents, seen = list(self._holders - {1}), {*self._holders, *self._family}
        for parent in parents:
            for pid in linux.children(parent) - seen:
                if _positions(pid, _path_of(self._fd), (STDOUT, STDERR)):
                    return True
                seen.add(pid)
                parents.append(pid)
        return False

    def furthest_write_of_the_job(self) -> int | None:
        """For a job that has opened the file again, as /dev/stdout or by name. None if a stranger has it open too."""
        path, furthest = _path_of(self._fd), 0
        for pid in linux.all_pids() - self._holders:
            if positions := _positions(pid, path):
                if self._family.isdisjoint([pid, *linux.ancestors(pid)]):
                    return None
                furthest = max(furthest, *positions)
        return furthest


def _path_of(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")


def _positions(pid: int, path: str, descriptors: Iterable[int] | None = None) -> list[int]:
    """Where the process would write in the file. Paths are compared, because `stat` can hang on a dead mount."""
    found = []
    with contextlib.suppress(OSError):
        for fd in descriptors or map(int, os.listdir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{fd}") == path:
                    with open(f"/proc/{pid}/fdinfo/{fd}", "rb") as file:
                        _, position, _, flags = file.read().split()[:4]
                    if int(flags, 8) & os.O_ACCMODE != os.O_RDONLY:
                        found.append(int(position))
    return found
