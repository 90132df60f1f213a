"""Python stacks of another process, taken with py-spy."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import msgspec
import psutil

from sidecar.model import BlindSpot
from sidecar.observations.processes import Frame, ThreadStack
from sidecar.system import proc

ATTEMPTS = 4
"""A dump that does not pause the job fails now and then, when the stack changes under it."""
DUMP_SECONDS = 3.0
MAX_THREADS = 64
MAX_FRAMES = 100
"""A longer line is left out. Cut here, before it is masked, it could keep a part of a secret."""

_WITHOUT = "A stall is still found, but not the line to blame."
STACKS_OFF = BlindSpot("stacks_off", f"Stacks are off. {_WITHOUT} Use --stacks nonblocking to allow them.")
NO_PY_SPY = BlindSpot(
    "no_py_spy", f"py-spy was not found, so there are no stacks. {_WITHOUT} Run `pip install py-spy`."
)


class StacksRefused(Exception):
    """The system does not let us read the process's memory."""


class _DumpedFrame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _DumpedThread(msgspec.Struct):
    frames: list[_DumpedFrame]
    thread_name: str | None = None
    os_thread_id: int | None = None


def find_py_spy() -> str | None:
    folders = [str(Path(sys.executable).parent), sysconfig.get_path("scripts"), *os.get_exec_path()]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def may_read(pid: int) -> bool:
    """Opening a process's memory takes the same right as py-spy needs, and does nothing to the process."""
    try:
        os.close(os.open(proc.path_of(pid, "mem"), os.O_RDONLY))
    except PermissionError:
        return False
    except OSError:
        pass
    return True


def refusal() -> BlindSpot:
    fix = "watch as the job's own user or as root; in a container, add the SYS_PTRACE capability"
    if proc.read_file(proc.ROOT / "sys/kernel/yama/ptrace_scope").strip() == "1":
        fix = f"run `sudo sysctl kernel.yama.ptrace_scope=0`, and {fix}"
    words = f"The system refuses ptrace, so there are no stacks. {_WITHOUT} To allow them, {fix}."
    return BlindSpot("stacks_refused", words)


def unreadable(problem: str) -> BlindSpot:
    return BlindSpot("stacks_failed", f"py-spy could not read the job's stacks ({problem}). {_WITHOUT}")


def take_stacks(py_spy: str, pid: int, rank: int | None, *, blocking: bool, deadline: float) -> list[ThreadStack]:
    """Raises StacksRefused, or OSError with py-spy's own words if no attempt before the deadline worked."""
    problem = "it took too long"
    for _ in range(ATTEMPTS):
        seconds = min(DUMP_SECONDS, deadline - time.monotonic())
        if seconds <= 0:
            break
        try:
            done = _dump_paused(py_spy, pid, seconds) if blocking else _dump(py_spy, pid, seconds, "--nonblocking")
            threads = msgspec.json.decode(done.stdout, type=list[_DumpedThread]) if done.returncode == 0 else []
        except (subprocess.TimeoutExpired, msgspec.DecodeError):
            continue
        if threads:
            threads.sort(key=lambda thread: not _is_main(thread, pid))
            return [_stack(thread, pid, rank) for thread in threads[:MAX_THREADS]]
        if "permission denied" in done.stderr.lower() or "not permitted" in done.stderr:
            raise StacksRefused
        problem = done.stderr.strip().partition("\n")[0].removeprefix("Error: ")[:200] or "it found no threads"
    raise OSError(problem)


def _dump(py_spy: str, pid: int, seconds: float, *flags: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [py_spy, "dump", "--json", "--full-filenames", "--pid", str(pid), *flags],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=seconds,
        start_new_session=True,  # a Ctrl-Z must not freeze it while it holds the job
    )


def _dump_paused(py_spy: str, pid: int, seconds: float) -> subprocess.CompletedProcess[str]:
    """Pauses the process, and sees to it that it runs again even if py-spy dies or has to be killed."""
    try:
        process = psutil.Process(pid)
        pausable = process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)
    except psutil.Error as error:
        raise OSError("the process has ended") from error
    if not pausable:
        return _dump(py_spy, pid, seconds, "--nonblocking")
    try:
        return _dump(py_spy, pid, seconds)
    finally:
        time.sleep(0.02)  # a stop that is still on its way has to land before it can be undone
        with contextlib.suppress(psutil.Error):
            if process.status() == psutil.STATUS_STOPPED:
                process.resume()


def _is_main(thread: _DumpedThread, pid: int) -> bool:
    return thread.os_thread_id == pid or thread.thread_name == "MainThread"


def _stack(thread: _DumpedThread, pid: int, rank: int | None) -> ThreadStack:
    main = _is_main(thread, pid)
    return ThreadStack(
        pid=pid,
        rank=rank,
        thread=thread.thread_name or ("MainThread" if main else f"thread {thread.os_thread_id}"),
        thread_id=thread.os_thread_id,
        main=main,
        frames=tuple(Frame(frame.name, frame.filename, frame.line or None) for frame in thread.frames[:MAX_FRAMES]),
    )


def stack_access() -> tuple[bool, str]:
    """Whether stacks can be taken here, found by taking one of a process that is not py-spy's child."""
    if (py_spy := find_py_spy()) is None:
        return False, NO_PY_SPY.message
    command = [sys.executable, "-I", "-S", "-c", "import sys; print(flush=True); sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as subject:
        assert subject.stdout
        subject.stdout.readline()
        try:
            take_stacks(py_spy, subject.pid, None, blocking=False, deadline=time.monotonic() + 2 * DUMP_SECONDS)
        except StacksRefused:
            return False, refusal().message
        except OSError as error:
            return False, unreadable(str(error)).message
    return True, "py-spy can read the stacks of this user's processes, so a stall is traced to its line."
