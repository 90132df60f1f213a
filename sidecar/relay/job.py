"""Starts the job as the user's shell would have, and ends this process as the job ended."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import stat
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn

from sidecar.relay.linux import STDERR

CANNOT_RUN, NOT_FOUND, BY_SIGNAL = 126, 127, 128
PIPES_VARIABLE = b"TRAINING_SIDECAR_PIPES"
"""The pipes that stand in for files. Even when empty, it tells hook/training_sidecar.pth that the job is watched."""
HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")


def environment() -> dict[bytes, bytes]:
    """The variables that we were started with: `os.environ` also has what Python added, such as LC_CTYPE."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
        return {name: value for name, equals, value in entries if name and equals}
    except OSError:
        return dict(os.environb)


def add_python_settings(variables: dict[bytes, bytes], outputs: Mapping[int, int]) -> None:
    """Without these, a Python job's last lines are lost when it crashes, and a segfault names no frame.

    hook/sitecustomize.py reads the list of pipes, and the final slash that marks a PYTHONPATH that was empty.
    """
    variables.setdefault(b"PYTHONFAULTHANDLER", b"1")
    hook, path = os.fsencode(HOOK_FOLDER), variables.get(b"PYTHONPATH", b"")
    if b":" not in hook and path.split(b":")[0].rstrip(b"/") != hook:
        variables[b"PYTHONPATH"] = hook + b":" + path if path else hook + b"/"
    listed = variables.get(PIPES_VARIABLE, b"").split()  # by a `watch` around this one
    for users, ours in outputs.items():
        if stat.S_ISREG(os.fstat(users).st_mode) or _identity(users) in listed:
            listed.append(_identity(ours))
    variables[PIPES_VARIABLE] = b" ".join(dict.fromkeys(listed))


def _identity(fd: int) -> bytes:
    status = os.fstat(fd)
    return b"%d:%d" % (status.st_dev, status.st_ino)


def start(
    command: list[str],
    variables: dict[bytes, bytes],
    outputs: Mapping[int, int],
    *,
    ignored: Iterable[int],
    blocked: Iterable[int],
) -> tuple[int, Callable[[], None]]:
    """Returns the job's pid, and the function that lets it begin. `outputs` maps its descriptors to ours."""
    gate, opener = os.pipe()
    if pid := os.fork():
        os.close(gate)
        return pid, lambda: os.close(opener)
    try:
        os.close(opener)
        os.read(gate, 1)
        for target, source in outputs.items():
            os.dup2(source, target)
        _become(command, variables, ignored, blocked)
    finally:
        os._exit(CANNOT_RUN)


def run_unwatched(command: list[str], why: Exception, *, ignored: Iterable[int], blocked: Iterable[int]) -> NoReturn:
    """Replaces this process with the job, after one line of warning."""
    warn_unwatched(why)
    _become(command, environment(), ignored, blocked)


def warn_unwatched(why: BaseException | str) -> None:
    reason = " ".join(str(why).split()) or type(why).__name__
    with contextlib.suppress(OSError):
        os.write(STDERR, f"sidecar: warning: the job runs unwatched ({reason}).\n".encode(errors="replace"))


def _become(
    command: list[str], variables: dict[bytes, bytes], ignored: Iterable[int], blocked: Iterable[int]
) -> NoReturn:
    for changed_by_python in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(changed_by_python, signal.SIG_DFL)
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    code, reason = _execute(command, variables)
    with contextlib.suppress(OSError):
        os.write(STDERR, os.fsencode(f"sidecar: {command[0]}: {reason}\n"))
    os._exit(code)


def _execute(command: list[str], variables: dict[bytes, bytes]) -> tuple[int, str]:
    """Returns only if the command cannot be run: the shell's code for that, and why."""
    name = command[0]
    program = name if os.sep in name else shutil.which(name) or shutil.which(name, os.F_OK)
    if program is None:
        return NOT_FOUND, "command not found"
    try:
        try:
            os.execve(program, command, variables)
        except OSError as error:
            if error.errno != errno.ENOEXEC or _is_binary(program):
                raise
            os.execve("/bin/sh", ["sh", program, *command[1:]], variables)  # a script without "#!"
    except FileNotFoundError as error:
        return NOT_FOUND, "its interpreter was not found" if os.path.exists(program) else str(error.strerror)
    except OSError as error:
        return CANNOT_RUN, os.strerror(errno.EISDIR) if os.path.isdir(program) else str(error.strerror)


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(256)


def end_as(returncode: int) -> NoReturn:
    """Exits with this code, or dies of signal N if it is -N."""
    if returncode >= 0:
        os._exit(returncode)
    number = -returncode
    # Our core would overwrite the job's. Linux takes a limit of 1 to mean "none" even where cores go to a program.
    for limit in (0, 1):
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_CORE, (limit, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    with contextlib.suppress(OSError, ValueError):  # SIGKILL has no disposition
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    with contextlib.suppress(OSError):
        signal.raise_signal(number)
    os._exit(BY_SIGNAL + number)  # PID 1 cannot die of its own signal
