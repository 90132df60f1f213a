"""Runs the command line so that a fault of ours never keeps a job from starting.

This module imports nothing heavy, because under `watch` its process lives as long as the job.
"""

import contextlib
import importlib
import marshal
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

Result = TypeVar("Result")

KUBELET_NOTICE_SECONDS = 30.0
"""Time enough for the kubelet to see a container running, and to start the next one."""


def main() -> NoReturn:
    words = sys.argv[1:]
    try:
        if words[:1] == ["watch"] and hasattr(os, "fork"):
            _exit(_watch(words))
        if words[:1] == ["attach"] and _is_sidecar_container(words):
            _exit(_attach_in_a_container(words))
        _exit(_start_job_if_asked(_run_command(words)))
    except KeyboardInterrupt:
        _exit(-signal.SIGINT)


def _is_sidecar_container(words: list[str]) -> bool:
    """True if this `attach` runs beside a trainer that Kubernetes starts only after it has seen us running."""

    def is_given(name: str) -> bool:
        in_words = any(word.partition("=")[0] == f"--{name}" for word in words)
        return in_words or bool(os.environ.get(f"SIDECAR_{name.upper()}"))

    return is_given("captured") or (is_given("stay") and "KUBERNETES_SERVICE_HOST" in os.environ)


def _run_command(words: list[str], *, in_sidecar_container: bool = False) -> int | dict[str, Any]:
    from sidecar.cli.app import run_command

    return run_command(words, in_sidecar_container=in_sidecar_container)


def _start_job_if_asked(result: int | dict[str, Any]) -> int:
    if isinstance(result, int):
        return result
    from sidecar.relay.main import run  # POSIX only, and `sidecar --help` must work on Windows

    return run(**result)


def _watch(words: list[str]) -> int:
    try:
        # Typer, and the libraries that check rule packs and URLs, would otherwise stay in memory as long as the job.
        result = call_in_a_child(lambda: _run_command(words))
        importlib.import_module("sidecar.relay.main")  # now, while the job can still be run without the relay
    except Exception as error:
        return _run_unwatched(words, str(error) if isinstance(error, ChildProcessError) else _describe(error))
    return _start_job_if_asked(result)


def call_in_a_child(function: Callable[[], Result]) -> Result:
    """Spares this process the function's imports. The result must be made of built-in types.

    Raises `ChildProcessError` if the function raised or its process was killed.
    """
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader:
        with open(write_end, "wb") as writer:
            if (child := os.fork()) == 0:
                try:
                    writer.write(_result_or_error(function))
                    writer.flush()
                finally:
                    os._exit(0)
        answer = reader.read()
    with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
        os.waitpid(child, 0)
    if not answer:
        raise ChildProcessError("a process of ours was killed")
    result: Result
    result, error = marshal.loads(answer)
    if error:
        raise ChildProcessError(error)
    return result


def _result_or_error(function: Callable[[], Any]) -> bytes:
    try:
        return marshal.dumps((function(), None))
    except Exception as error:
        return marshal.dumps((None, _describe(error)))


def _run_unwatched(words: list[str], reason: str) -> int:
    """Becomes the job. Returns only if the command cannot be run, or cannot be told from our options without typer."""
    command = words[1:]
    if command and command[0].startswith("-"):
        command = command[command.index("--") + 1 :] if "--" in command else []
    if not command:
        _say(f"sidecar: cannot start ({reason}).")
        return 2
    _say(f"sidecar: warning: cannot start ({reason}). The job runs unwatched.")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        _say(f"sidecar: {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126


def _attach_in_a_container(words: list[str]) -> int:
    """`attach` leaves out the settings that are wrong. This covers the faults that leave it nothing to watch.

    A sidecar container that exits before the kubelet has seen it running holds up the trainer through every back-off.
    """
    began = time.monotonic()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # `attach` lets it in once it has a handler
    try:
        status = _start_job_if_asked(_run_command(words, in_sidecar_container=True))
    except Exception:
        # A restart may cure a crash, so the wait is only as long as the kubelet needs.
        sys.excepthook(*sys.exc_info())
        _wait_for_sigterm(began + KUBELET_NOTICE_SECONDS - time.monotonic())
        return 1
    if status:
        _say("sidecar: The job is NOT watched. This container stays up only so as not to hold up the trainer.")
        _wait_for_sigterm(None)
    return status


def _wait_for_sigterm(seconds: float | None) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    while seconds is None:
        signal.pause()
    time.sleep(max(0.0, seconds))


def _describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))


def _exit(status: int) -> NoReturn:
    """Exits with this status, or dies of signal N if it is -N."""
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
