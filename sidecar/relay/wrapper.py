"""The wrapper: starts the job, passes on its signals, keeps a copier running, and ends as the job did."""

import contextlib
import gc
import math
import os
import resource
import select
import signal
import time
from collections.abc import Callable
from typing import NoReturn

from sidecar.relay import copier, job, linux, signals
from sidecar.relay.channels import job_outputs, new_relay_state, open_channels
from sidecar.relay.copier import Relay
from sidecar.relay.listener import Listener

OUTPUT_LOST = 74
INTERRUPTED_SECONDS = 2.0
# Our processes and threads count against `ulimit -u`. With less room than this, the job may need it all.
MIN_FREE_TASKS = 64
_GENEROUS_TASK_LIMIT = 4096
_HANDLED = signals.FORWARDED | {signal.SIGCHLD}


def run(command: list[str], listen: Callable[[int], Listener], *, pty: bool, set_env: bool) -> NoReturn:
    """`listen` makes the listener, given the job's pid. If the relay cannot be set up, the job runs without it."""
    ignored, blocked = signals.ignored_signals(), signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would cost us the job's exit status
    pid = None
    try:
        _check_room_for_processes()
        channels, state, inbox = open_channels(pty=pty), new_relay_state(), linux.open_pipe()
        _check_system_calls()
        variables, outputs = job.environment(), job_outputs(channels)
        if set_env:
            job.add_python_settings(variables, outputs)
        pid, begin = job.start(command, variables, outputs, ignored=ignored, blocked=blocked)
        for job_end in set(outputs.values()):
            os.close(job_end)
        relay = Relay(channels, state, listen(pid), os.getpid(), pid, linux.start_time(pid))
    except Exception as error:
        if pid:  # it has not begun
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        job.run_unwatched(command, error, ignored=ignored, blocked=blocked)
    linux.adopt_orphans()
    gc.freeze()  # so that our children go on sharing our memory
    wrapper = Wrapper(relay, command, inbox, ignored)
    begin()
    linux.release_inherited()
    job.end_as(wrapper.run())


def _check_room_for_processes() -> None:
    limit, user = resource.getrlimit(resource.RLIMIT_NPROC)[0], os.getuid()
    if user == 0 or not 0 <= limit < _GENEROUS_TASK_LIMIT:
        return
    tasks = 0
    for pid in linux.all_pids():
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid == user:
                tasks += int(linux.stat_fields(pid)[17])
    if limit - tasks < MIN_FREE_TASKS:
        raise OSError(f"`ulimit -u` leaves room for only {max(limit - tasks, 0)} more processes")


def _check_system_calls() -> None:
    """Raises OSError in a sandbox that lacks /proc, `tee` or `splice`, and where `ulimit -n` leaves us too little."""
    linux.stat_fields("self")
    pipes = [linux.open_pipe() for _ in range(4)]
    os.write(pipes[0].write_end, b"?")
    linux.peek(pipes[0].read_end, pipes[1], 1)
    os.splice(pipes[0].read_end, pipes[1].write_end, 1)
    for fd in (fd for pipe in pipes for fd in pipe):
        os.close(fd)


class Wrapper:
    """Has no threads and no timer of its own: it wakes for a signal, and when the copier dies or has finished."""

    def __init__(self, relay: Relay, command: list[str], inbox: linux.Pipe, ignored: set[int]) -> None:
        self._relay, self._state, self._inbox, self._ignored = relay, relay.state, inbox, ignored
        self._copier: int | None = None
        self._link: int | None = None
        self._job_is_stopped = False
        self._give_up_at = math.inf
        self._start_copier()
        self._forwarder = signals.Forwarder(relay.job_pid, command)
        self._forwarder.tick(time.monotonic())

    def run(self) -> int:
        state, forwarder = self._state, self._forwarder
        signals.report_signals(_HANDLED, self._inbox.write_end)
        while not state.wrapper_may_exit and (now := time.monotonic()) < self._give_up_at:
            waits = self._relay.plain_waits() if self._link is None else [(self._link, select.POLLIN, self._read_link)]
            waits += [*forwarder.witness.waits(), (self._inbox.read_end, select.POLLIN, self._read_signals)]
            for action in linux.ready(waits, min(forwarder.due_at(), self._give_up_at) - now):
                action()
            forwarder.tick(time.monotonic())
            if self._job_is_stopped:
                forwarder.follow_stop()
            if self._link is None and state.job_has_ended:
                self._finish_plainly()
        if state.stop_status:
            return int(state.stop_status)
        if state.returncode == 0 and any(channel.state.lost_errno for channel in self._relay.channels):
            return OUTPUT_LOST
        return int(state.returncode)

    def _start_copier(self) -> None:
        """If there can be none, `_link` stays None and this process copies the output by itself."""
        relay = self._relay
        if self._state.copier_failures >= copier.MAX_FAILURES:
            job.warn_unwatched("its output could not be copied for analysis")
            return
        self._state.copier_failures += 1  # until the copier has started, and takes it back
        try:
            self._copier, self._link = linux.fork(
                [copier.NAME], relay.descriptors(), lambda link: copier.run_copier(relay, link)
            )
            os.setpgid(self._copier, self._copier)  # before the job can kill its group
        except OSError as error:
            if self._link is None:
                job.warn_unwatched(error)

    def _finish_plainly(self) -> None:
        deadline = time.monotonic() + copier.STRAGGLER_SECONDS
        for channel in self._relay.channels:
            channel.copy_plainly()
            while channel.copy_plainly() and time.monotonic() < deadline:
                pass
        self._state.wrapper_may_exit = True

    def _read_link(self) -> None:
        assert self._link is not None
        has_died = not linux.receive(self._link)
        self._relay.let_go_of_closed_channels()
        if has_died and not self._state.wrapper_may_exit:
            os.close(self._link)
            self._link = None
            self._start_copier()

    def _read_signals(self) -> None:
        numbers = os.read(self._inbox.read_end, select.PIPE_BUF)
        for number in numbers:
            if number != signal.SIGCHLD:
                self._on_signal(number)
        if signal.SIGCHLD in numbers:
            self._reap()

    def _on_signal(self, number: int) -> None:
        running = not self._state.job_has_ended
        ending = number not in signals.HARMLESS and number not in self._ignored
        if self._link is not None and (ending or (running and number in signals.HARMLESS)):
            linux.send(self._link, bytes([number]))
        if running:
            self._forwarder.receive(number)
        elif ending:
            self._give_up_at = min(self._give_up_at, time.monotonic() + INTERRUPTED_SECONDS)
        elif number == signal.SIGTSTP:
            signals.suspend()

    def _reap(self) -> None:
        """Every child, since the job's orphans are ours too."""
        with contextlib.suppress(ChildProcessError):
            while (found := os.wait4(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status, usage = found
                if pid == self._relay.job_pid and not self._state.job_has_ended:
                    self._job_is_stopped = os.WIFSTOPPED(status)
                    if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                        self._end_of_job(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime)
                elif os.WIFSTOPPED(status) and pid == self._copier:
                    os.kill(pid, signal.SIGCONT)  # frozen, it would block the job
                elif os.WIFSTOPPED(status):
                    self._forwarder.witness.child_stopped(pid, os.WSTOPSIG(status))

    def _end_of_job(self, returncode: int, cpu_seconds: float) -> None:
        self._forwarder.close()
        state = self._state
        state.has_orphans = bool(linux.children(os.getpid()) - {self._copier})
        state.returncode, state.cpu_seconds, state.job_has_ended = returncode, cpu_seconds, True
        if self._link is not None:
            linux.send(self._link)
