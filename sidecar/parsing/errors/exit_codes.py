"""What an exit code or signal says about a process's end, as launchers, shells and Windows write it."""

from typing import NamedTuple

from sidecar.model import Kind, Role
from sidecar.observations import SIGNAL_BASE

TIMED_OUT = 124
_WINDOWS_CODES = 2**32

_CRASH_ADVICE = (
    "The fault is in native code: an extension, a driver, or libraries built for different versions. "
    "Rerun with PYTHONFAULTHANDLER=1 or under gdb to see where."
)
_ABORT_ADVICE = "Native code gave up. Read the lines before the abort; if there are none, rerun under gdb."
_STOP_ADVICE = "Find out who stopped it: a person, a time limit, or preemption."
_KILL_ADVICE = (
    "Confirm it with `dmesg -T | grep -i oom` or the scheduler's accounting. Then ask for more memory, "
    "or use fewer loader workers and smaller caches and shuffle buffers."
)
_LIBRARY_ADVICE = "Reinstall the framework with the CUDA and Visual C++ runtimes that it was built for."
_ERROR_ADVICE = "Read the last lines of the job's output, and of each rank's own log if the launcher keeps them apart."


class Ending(NamedTuple):
    code: int
    """As a shell gives it: 128 + N for signal N."""
    kind: Kind
    outcome: str
    """Completes a sentence about the process."""
    advice: str

    @property
    def role(self) -> Role:
        """An abort or an exit code usually follows the real message. A crash or a kill comes without one."""
        return Role.WRAPPER if self.kind in (Kind.NATIVE_ABORT, Kind.EXIT_ERROR) else Role.CAUSE


# Linux's numbers, whatever machine reads the log.
_SIGNALS = {
    1: ("SIGHUP", Kind.TERMINATED, "its terminal closed", "Start long jobs under nohup, tmux or a scheduler."),
    2: ("SIGINT", Kind.TERMINATED, "Ctrl-C", _STOP_ADVICE),
    3: ("SIGQUIT", Kind.TERMINATED, "a request to quit", _STOP_ADVICE),
    4: (
        "SIGILL",
        Kind.SEGFAULT,
        "an illegal instruction",
        "A library was probably built for a newer processor (AVX). Install a build that suits this machine.",
    ),
    5: ("SIGTRAP", Kind.NATIVE_ABORT, "a trap in native code", _ABORT_ADVICE),
    6: ("SIGABRT", Kind.NATIVE_ABORT, "an abort in native code", _ABORT_ADVICE),
    7: (
        "SIGBUS",
        Kind.SEGFAULT,
        "a bus error",
        "Mapped memory went missing. Check that /dev/shm is not full and that no mapped file was changed or lost.",
    ),
    8: ("SIGFPE", Kind.SEGFAULT, "an arithmetic fault", "Native code divided by zero. Look for an empty batch."),
    9: ("SIGKILL", Kind.HOST_OOM, "probably because the host ran out of memory", _KILL_ADVICE),
    10: ("SIGUSR1", Kind.TERMINATED, "often a scheduler's warning", _STOP_ADVICE),
    11: ("SIGSEGV", Kind.SEGFAULT, "a segmentation fault", _CRASH_ADVICE),
    12: ("SIGUSR2", Kind.TERMINATED, "often a scheduler's warning", _STOP_ADVICE),
    13: ("SIGPIPE", Kind.TERMINATED, "the reader of its output went away", "Check the command that it was piped to."),
    14: ("SIGALRM", Kind.TERMINATED, "a timer ran out", _STOP_ADVICE),
    15: ("SIGTERM", Kind.TERMINATED, "a request to stop", _STOP_ADVICE),
    24: ("SIGXCPU", Kind.TERMINATED, "its CPU time limit", "Raise the limit (`ulimit -t`, or the scheduler's)."),
    25: ("SIGXFSZ", Kind.DISK_FULL, "a file grew past the size limit", "Raise the limit (`ulimit -f`)."),
}
_NUMBERS = {name: number for number, (name, *_) in _SIGNALS.items()}
SHELL_CODES = {
    126: ("a command could not be run", "Check that the program is executable (`chmod +x`) and fits this machine."),
    127: ("a command was not found", "Check its spelling and the PATH, and that the right environment is active."),
}
_WINDOWS = {
    0xC0000005: (Kind.SEGFAULT, "an access violation", _CRASH_ADVICE),
    0xC0000006: (Kind.SEGFAULT, "a mapped page could not be read", _CRASH_ADVICE),
    0xC0000017: (Kind.HOST_OOM, "no memory", "Enlarge the paging file, or use fewer loader workers."),
    0xC000001D: (Kind.SEGFAULT, *_SIGNALS[4][2:]),
    0xC0000094: (Kind.SEGFAULT, *_SIGNALS[8][2:]),
    0xC00000FD: (Kind.SEGFAULT, "a stack overflow", "Look for endless recursion, or give the thread a larger stack."),
    0xC000012D: (Kind.HOST_OOM, "the commit limit", "Enlarge the paging file, or use fewer loader workers."),
    0xC0000135: (Kind.EXIT_ERROR, "a DLL was not found", _LIBRARY_ADVICE),
    0xC0000139: (Kind.EXIT_ERROR, "a DLL has the wrong version", _LIBRARY_ADVICE),
    0xC000013A: (Kind.TERMINATED, "Ctrl-C", _STOP_ADVICE),
    0xC0000374: (Kind.NATIVE_ABORT, "heap corruption", _CRASH_ADVICE),
    0xC0000409: (Kind.NATIVE_ABORT, "an abort in native code", f"{_ABORT_ADVICE} A missing cuDNN DLL often does this."),
}


def decode_exit(status: str) -> Ending | None:
    """Reads `1`, `-11`, `139`, `SIGSEGV`, `SIG11`, `0xC0000005` or `3221225477`. None if it is none of these."""
    try:
        if status.startswith("SIG"):
            code = -(_NUMBERS.get(status) or int(status.removeprefix("SIG")))
        else:
            code = int(status, 16 if status.lower().startswith("0x") else 10)
    except ValueError:
        return None
    if windows := _WINDOWS.get(code % _WINDOWS_CODES):
        kind, meaning, advice = windows
        return Ending(code, kind, f"ended with code 0x{code % _WINDOWS_CODES:X} ({meaning})", advice)
    if code == TIMED_OUT:
        advice = "Raise the limit given to `timeout`."
        return Ending(code, Kind.TERMINATED, f"exited with code {code} (the time limit of `timeout` ran out)", advice)
    if shell := SHELL_CODES.get(code):
        meaning, advice = shell
        return Ending(code, Kind.EXIT_ERROR, f"exited with code {code} ({meaning})", advice)
    # -1 is far more often exit(-1) than a hang-up. 245 and 247 are -11 and -9, passed on to exit().
    number = (
        -code if code < -1 or status.startswith("SIG") else 256 - code if code in (245, 247) else code - SIGNAL_BASE
    )
    if number not in _SIGNALS:
        return Ending(code, Kind.EXIT_ERROR, f"exited with code {code}", _ERROR_ADVICE)
    name, kind, meaning, advice = _SIGNALS[number]
    how = f"was ended by {name}" if code < 0 else f"exited with code {code}, which stands for {name}"
    return Ending(SIGNAL_BASE + number, kind, f"{how} ({meaning})", advice)
