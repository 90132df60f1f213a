"""Receives the wrapper's signals, and sees to it that each reaches the job once."""

import contextlib
import math
import os
import select
import signal
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sidecar.relay import linux
from sidecar.relay.linux import STDERR, STDOUT, Wait

# The terminal sends SIGTTIN and SIGTTOU to the whole group, and we stop with it.
_LEFT_ALONE = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTTIN, signal.SIGTTOU}
FORWARDED = frozenset(signal.valid_signals() - _LEFT_ALONE - {signal.SIGCHLD})
HARMLESS = frozenset({signal.SIGCONT, signal.SIGTSTP, signal.SIGURG, signal.SIGWINCH})

# Slurm, systemd and pkill signal processes one after another: the witness's turn may come after ours.
SENDER_GRACE_SECONDS = 0.04
# Without an answer the signal is forwarded: twice is better than never.
ANSWER_SECONDS = 1.0
# A job that stops this soon after Ctrl-Z has stopped because of it.
STOP_FOLLOWS_WITHIN_SECONDS = 10.0

WITNESS_NAME = "signal-witness"
QUESTION = 0x80
MAX_SIGHTINGS_OF_A_SIGNAL = 64
# A sighting older than this was of some other signal, which the wrapper did not get.
SIGHTING_VALID_SECONDS = 1.0
# The pause doubles for as long as no witness answers.
FIRST_RESTART_PAUSE_SECONDS, MAX_RESTART_PAUSE_SECONDS = 0.25, 60.0


def ignored_signals() -> set[int]:
    # Python ignores these two at its start, and what they were before is lost.
    known = signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}
    return {number for number in known if signal.getsignal(number) is signal.SIG_IGN}


def report_signals(numbers: Iterable[int], fd: int) -> None:
    """From now on each of these signals does nothing but write its number to `fd`, as one byte."""
    signal.set_wakeup_fd(fd, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def suspend() -> None:
    """Stops this process as Ctrl-Z does, until it is continued."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


def signal_group_of(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(os.getpgid(pid), number)


@dataclass
class _Undecided:
    since: float
    times: int = 0
    asked_at: float | None = None


class Forwarder:
    """Holds each signal for a moment, asks the witness whether the job got it too, and passes it on if not."""

    def __init__(self, job_pid: int, command: list[str]) -> None:
        self.witness = Witness(command, self._decide)
        self._job_pid = job_pid
        self._undecided: dict[int, _Undecided] = {}
        self._stop_sent_at = -math.inf

    def due_at(self) -> float:
        times = [
            entry.since + SENDER_GRACE_SECONDS if entry.asked_at is None else entry.asked_at + ANSWER_SECONDS
            for entry in self._undecided.values()
        ]
        return min([*times, self.witness.due_at()])

    def receive(self, number: int) -> None:
        self._undecided.setdefault(number, _Undecided(time.monotonic())).times += 1

    def tick(self, now: float) -> None:
        self.witness.tick(now)
        for number, entry in list(self._undecided.items()):
            if entry.asked_at is None and now - entry.since >= SENDER_GRACE_SECONDS:
                entry.asked_at = now
                self.witness.ask(number)
            elif entry.asked_at is not None and now - entry.asked_at >= ANSWER_SECONDS:
                self._decide(number)

    def follow_stop(self) -> None:
        """The job is stopped. If Ctrl-Z did that, the shell waits for us to stop too.

        If the job alone was stopped, it alone will be continued, and we must be awake then.
        """
        if not self._undecided and time.monotonic() - self._stop_sent_at < STOP_FOLLOWS_WITHIN_SECONDS:
            self._stop_sent_at = -math.inf
            suspend()

    def close(self) -> None:
        self._undecided.clear()
        self.witness.close()

    def _decide(self, number: int) -> None:
        if (entry := self._undecided.pop(number, None)) is None:
            return
        with contextlib.suppress(OSError):  # the job may have changed its user
            if not self.witness.saw(number, since=entry.since, times=entry.times):
                for _ in range(entry.times):
                    os.kill(self._job_pid, number)
            elif os.getpgid(self._job_pid) != os.getpgrp():
                # The job has left our group, as `timeout` does. Unwrapped, it would lead the group.
                signal_group_of(self._job_pid, number)
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self._stop_sent_at = time.monotonic() if number == signal.SIGTSTP else -math.inf


class Witness:
    """Tells a signal sent to the wrapper alone from one that the job got as well.

    Nothing in a signal says whether it went to a whole group. So a process that nobody would address alone stands in
    the job's group: what reached the witness reached the job. It reports each signal's number as one byte, and echoes
    each byte that it is sent. An echo proves that all earlier signals have been reported.
    """

    def __init__(self, command: list[str], answered: Callable[[int], None]) -> None:
        # With the job's words and none of ours, `pkill -f train.py` counts as having reached the job,
        # and `pkill -f sidecar` does not.
        self._title = [WITNESS_NAME, *command]
        self._answered = answered
        self._sightings: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=MAX_SIGHTINGS_OF_A_SIGNAL))
        self._pid: int | None = None
        self._link = -1
        self._restart_at, self._restart_pause = 0.0, FIRST_RESTART_PAUSE_SECONDS

    def waits(self) -> list[Wait]:
        return [] if self._pid is None else [(self._link, select.POLLIN, self._read)]

    def due_at(self) -> float:
        return self._restart_at if self._pid is None else math.inf

    def tick(self, now: float) -> None:
        if now >= self.due_at():
            self._restart_at = now + self._restart_pause
            self._restart_pause = min(2 * self._restart_pause, MAX_RESTART_PAUSE_SECONDS)
            with contextlib.suppress(OSError):
                self._pid, self._link = linux.fork(self._title, [], _bear_witness)

    def ask(self, number: int) -> None:
        """`answered(number)` is called once the witness has reported all that it got until now."""
        if self._pid is None:
            self._answered(number)
            return
        linux.send(self._link, bytes([QUESTION | number]))

    def saw(self, number: int, *, since: float, times: int) -> bool:
        """Whether the witness got this signal too. Up to `times` sightings are used up."""
        sightings = self._sightings[number]
        while sightings and sightings[0] < since - SIGHTING_VALID_SECONDS:
            sightings.popleft()
        seen = bool(sightings)
        for _ in range(min(times, len(sightings))):
            sightings.popleft()
        return seen

    def child_stopped(self, pid: int, number: int) -> None:
        if pid == self._pid and number == signal.SIGSTOP:  # frozen, the witness is of no use
            self._end()

    def close(self) -> None:
        self._end()
        self._restart_at = math.inf

    def _end(self) -> None:
        if self._pid is not None:
            with contextlib.suppress(OSError):  # it has died, and been reaped
                if os.waitpid(self._pid, os.WNOHANG)[0] == 0:
                    os.kill(self._pid, signal.SIGKILL)
                    os.waitpid(self._pid, 0)
            os.close(self._link)
            self._pid = None

    def _read(self) -> None:
        if self._pid is None:
            return
        if not (reports := linux.receive(self._link)):
            self._end()
        for byte in reports:
            if byte & QUESTION:
                self._restart_pause = FIRST_RESTART_PAUSE_SECONDS
                self._answered(byte & ~QUESTION)
            else:
                self._sightings[byte].append(time.monotonic())


def _bear_witness(link: int) -> None:
    linux.release(STDOUT)
    linux.release(STDERR)
    report_signals(FORWARDED, link)
    while True:
        if linux.ready([(link, select.POLLIN, bool)]):
            if not (questions := linux.receive(link)):
                return
            linux.send(link, questions)
