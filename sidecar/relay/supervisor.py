"""Keeps a monitor running and fed, without ever depending on it."""

import contextlib
import json
import math
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable

from sidecar.relay import linux
from sidecar.relay.backlog import BATCH_BYTES, LAST_PART_BYTES, Backlog
from sidecar.relay.batches import Batch
from sidecar.relay.channels import RelayState
from sidecar.relay.linux import STDERR, STDIN, STDOUT, Wait
from sidecar.relay.listener import Listener
from sidecar.relay.protocol import FrameReader, Message, frame

# The job may wait this long for a monitor that is behind, and again once a minute has passed without waiting.
HOLD_SECONDS = 0.9
HOLD_RENEWED_AFTER_SECONDS = 60.0
BEHIND_BYTES = 4 << 20
# One pause for each death in a row. After the last, the monitor is given up.
RESTART_PAUSES = (0.0, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0)
RESTARTS_AFTER_THE_JOB = 2
STABLE_AFTER_SECONDS = 30.0
STUCK_AFTER_SECONDS = 120.0
VERDICT_SECONDS = 12.0
MAX_BACKLOG_SECONDS = 120.0
# So long after the job's end the monitor is given only the last part, for a verdict with a gap is better than none.
LAST_PART_AFTER_SECONDS = 100.0

MODULE = "sidecar.monitor.watch"
MONITOR_FD = 3
SOCKET_BYTES = 256 * 1024
READ_BYTES = 64 * 1024
KEPT_ERROR_BYTES = 2048
MAX_LAST_WORDS = 200

# Slurm and systemd signal every process of a job, and the monitor has to live to tell of it. Handlers, unlike
# SIG_IGN, are not passed on to the programs that it starts.
_SURVIVED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_BOOTSTRAP = (
    "import os, signal, sys; module, *sys.path[:] = sys.argv[1:]; "
    "[signal.signal(number, lambda *_: None) for number in signal.pthread_sigmask(signal.SIG_BLOCK, [])]; "
    f"signal.pthread_sigmask(signal.SIG_SETMASK, []); os.set_inheritable({MONITOR_FD}, False); "
    f"__import__(module, fromlist=['main']).main({MONITOR_FD})"
)


class Supervisor(Listener):
    """The listener of `watch`. It queues the output in a backlog, and sends the monitor what its socket takes.

    A monitor that dies or stops reading is replaced, and the new one starts with what the old one had not read. After
    the job's end the monitor has a bounded time for its verdict.
    """

    def __init__(self, config: str, pid: int) -> None:
        """`config` is handed to the monitor unread."""
        self._start_fields = {"config": config, "pid": pid, "wrapper_pid": os.getpid(), "started_at": time.time()}
        self._start_fields["started_tick"] = linux.start_time(pid)

    def open(self, state: RelayState, notify: Callable[[bytes], None]) -> None:
        self._state, self._notify = state, notify
        self.finished, self.carries_on, self.due_at = state.listener_has_finished, False, 0.0
        self._backlog, self._batch, self._unsent = Backlog(), Batch(), memoryview(b"")
        self._process: MonitorProcess | None = None
        self._deaths_in_a_row = self._deaths_after_the_job = 0
        self._restart_at = self._extended_until = 0.0
        self._fed_at = time.monotonic()
        self._hold_left, self._held_at = HOLD_SECONDS, -math.inf
        self._standing: dict[Message, bytes] = {}
        """What still holds, and so what a new monitor must be told again."""
        self._ended_at = math.inf

    def copy(self, stream: Message, data: bytes) -> None:
        if self.finished:
            return
        self._backlog.add(stream, data)
        if self._backlog.size < BATCH_BYTES and self._batch.keeps(data, time.monotonic()):
            self._plan()
        elif not self._unsent:
            self._flush()
        if self._backlog.is_full():
            self._hold_the_job()
            self._backlog.drop_oldest()

    def note_written(self, data: bytes, fd: int, offset: int) -> None:
        self._backlog.note_written(data, fd, offset)

    def gathering(self) -> tuple[float, float]:
        return self._batch.ripe_at, self._batch.due_at

    def tell(self, message: Message, number: int) -> None:
        self._send(message, b"%d" % number)

    def end_of_job(self, returncode: int | None) -> None:
        self._ended_at, self._restart_at = time.monotonic(), 0.0
        self._send(
            Message.EXIT, json.dumps({"returncode": returncode, "cpu_seconds": self._state.cpu_seconds}).encode()
        )
        if self._process:
            self._process.signal(signal.SIGCONT)  # if someone has frozen it, the verdict is still wanted

    def is_behind(self) -> bool:
        is_stuck = self._state.job_has_ended and time.monotonic() - self._fed_at > VERDICT_SECONDS
        return self._backlog.waiting_bytes > BEHIND_BYTES and not is_stuck

    def waits(self) -> list[Wait]:
        if not self._process:
            return []
        events = select.POLLIN | select.POLLOUT if self._unsent else select.POLLIN
        return [
            (self._process.socket.fileno(), events, self._exchange),
            (self._process.errors.fileno(), select.POLLIN, self._read_errors),
        ]

    def tick(self, now: float) -> None:
        if not self._process and not self.finished and now >= self._restart_at:
            self._start()
        self._flush()
        if self._process and self._unsent and now - self._fed_at > STUCK_AFTER_SECONDS:
            self._fed_at = now
            self._process.signal(signal.SIGKILL)
        if now >= self._verdict_due_at():
            self._receive()
            if not self.finished:
                self._finish()
                self._notify(b"sidecar: the monitor did not finish in time. The report may be missing.\n")
        self._plan()

    def child_ended(self, pid: int, status: int) -> None:
        if self._process and pid == self._process.pid:
            self._receive()
        if not self._process or pid != self._process.pid:
            return
        process, self._process = self._process, None
        code = os.waitstatus_to_exitcode(status)
        reason = signal.strsignal(-code) if code < 0 else process.last_words()
        self._backlog.put_back(process.close() + len(self._unsent))
        self._unsent = memoryview(b"")
        self._batch.set_calm(False)
        if time.monotonic() - process.started_at > STABLE_AFTER_SECONDS:
            self._deaths_in_a_row = 0
        self._plan_restart(reason or f"exit code {code}")

    def _send(self, message: Message, payload: bytes) -> None:
        if self.finished:
            return
        if message in (Message.BLOCKED, Message.WRITE_FAILED, Message.FILE_SHARED, Message.EXIT):
            self._standing[message] = payload
        self._backlog.add(message, payload)
        self._backlog.drop_oldest()
        self._flush()

    def _flush(self) -> None:
        """Sends what the socket takes now."""
        while self._process and (self._unsent or self._backlog):
            if not self._unsent:
                self._unsent = memoryview(self._backlog.take(self._process.capacity))
            if not (sent := self._process.send(self._unsent)):
                break
            self._unsent = self._unsent[sent:]
            self._fed_at = time.monotonic()
            self._batch.note_sent(self._fed_at)
        self._plan()

    def _plan(self) -> None:
        if self.finished:
            self.due_at = math.inf
        elif not self._process:
            self.due_at = min(self._restart_at, self._verdict_due_at())
        elif self._unsent:
            self.due_at = min(self._fed_at + STUCK_AFTER_SECONDS, self._verdict_due_at())
        else:
            self.due_at = min(self._batch.due_at if self._backlog else math.inf, self._verdict_due_at())

    def _verdict_due_at(self) -> float:
        if self.carries_on or self.finished:
            return math.inf
        busy_until = min(max(self._ended_at, self._fed_at), self._ended_at + MAX_BACKLOG_SECONDS)
        return max(busy_until + VERDICT_SECONDS, self._extended_until)

    def _start(self) -> None:
        try:
            self._process = MonitorProcess()
        except OSError as error:
            self._plan_restart(str(error))
            return
        news = {"restarts": self._state.monitors_started, "trainer_pid": self._state.trainer_pid}
        start = json.dumps(self._start_fields | news)
        self._state.monitors_started += 1
        self._unsent = memoryview(frame(Message.START, start.encode()))
        self._fed_at = time.monotonic()
        for message, payload in self._standing.items():
            if not self._backlog.holds(message):
                self._backlog.add(message, payload)

    def _plan_restart(self, reason: str) -> None:
        is_running = self._ended_at == math.inf or self.carries_on
        if is_running and self._deaths_in_a_row < len(RESTART_PAUSES):
            self._restart_at = time.monotonic() + RESTART_PAUSES[self._deaths_in_a_row]
            self._deaths_in_a_row += 1
        elif not is_running and self._deaths_after_the_job < RESTARTS_AFTER_THE_JOB:
            self._deaths_after_the_job += 1
        else:
            self._finish()
            outcome = "The job goes on, unwatched." if is_running else "There is no verdict."
            self._notify(f"sidecar: the monitor keeps crashing ({reason}). {outcome}\n".encode())
        self._plan()

    def _finish(self) -> None:
        if self._process:
            self._process.close()
        self._backlog.drop_oldest(keep=0)  # which gives the disk's room back
        self._process, self.finished, self._backlog, self._unsent = None, True, Backlog(), memoryview(b"")

    def _exchange(self) -> None:
        self._receive()
        if time.monotonic() - self._ended_at > LAST_PART_AFTER_SECONDS and not self.carries_on:
            self._backlog.drop_oldest(keep=LAST_PART_BYTES)
        if self._unsent:
            self._flush()

    def _read_errors(self) -> None:
        if self._process:
            self._process.read_errors()

    def _hold_the_job(self) -> None:
        """While we store the backlog, or wait for the monitor, we read nothing, so the job waits too."""
        began = time.monotonic()
        if began - self._held_at > HOLD_RENEWED_AFTER_SECONDS:
            self._hold_left = HOLD_SECONDS
        if self._hold_left <= 0:
            return
        while self._process and self._backlog.is_full() and (left := began + self._hold_left - time.monotonic()) > 0:
            if self._backlog.store_one():
                continue
            for flush in linux.ready([(self._process.socket.fileno(), select.POLLOUT, self._flush)], left):
                flush()
        self._held_at = time.monotonic()
        self._hold_left -= self._held_at - began

    def _receive(self) -> None:
        if not (process := self._process):
            return
        try:
            for message, payload in process.receive():
                self._obey(message, payload)
        except ValueError:
            process.signal(signal.SIGKILL)

    def _obey(self, message: Message, payload: bytes) -> None:
        match message:
            case Message.NOTICE:
                self._notify(payload)
            case Message.EXTEND:
                self._extended_until = max(self._extended_until, time.monotonic() + float(payload))
            case Message.STATUS:
                self._state.stop_status = int(payload) % 256
            case Message.CARRY_ON:
                self.carries_on, self._state.trainer_pid = True, int(payload)
            case Message.CALM:
                self._batch.set_calm(payload == b"1")
            case Message.DONE:
                self._finish()


class MonitorProcess:
    """One life of the monitor: its process and the socket to it."""

    def __init__(self) -> None:
        """Raises OSError if it cannot be started."""
        # We hold the monitor's ends as well, to see what it leaves unread. SIGCHLD tells of its death.
        self.socket, self._its_socket = socket.socketpair()
        self.errors, self._its_errors = socket.socketpair()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BYTES)
        self.capacity = 2 * self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        """More than the socket can hold."""
        self.started_at = time.monotonic()
        self._reader = FrameReader()
        self._error_text = b""
        self.pid = os.posix_spawn(
            sys.executable,
            [sys.executable, *_interpreter_flags(), "-c", _BOOTSTRAP, MODULE, *sys.path],
            _monitor_environment(),
            file_actions=[
                (os.POSIX_SPAWN_OPEN, STDIN, os.devnull, os.O_RDWR, 0),
                (os.POSIX_SPAWN_DUP2, STDIN, STDOUT),
                (os.POSIX_SPAWN_DUP2, self._its_errors.fileno(), STDERR),
                (os.POSIX_SPAWN_DUP2, self._its_socket.fileno(), MONITOR_FD),
            ],
            setsid=True,
            setsigmask=_SURVIVED,
        )

    def send(self, data: memoryview) -> int:
        """How many bytes the socket took."""
        try:
            return self.socket.send(data, socket.MSG_DONTWAIT)
        except OSError:
            return 0

    def receive(self) -> list[tuple[Message, bytes]]:
        """Raises ValueError for bytes that are no frame."""
        return self._reader.feed(_available(self.socket, self.capacity))

    def read_errors(self) -> None:
        self._error_text = (self._error_text + _available(self.errors, self.capacity))[-KEPT_ERROR_BYTES:]

    def last_words(self) -> str:
        self.read_errors()
        line = self._error_text.decode(errors="replace").strip().rpartition("\n")[2]
        return "".join(filter(str.isprintable, line))[:MAX_LAST_WORDS]

    def signal(self, number: int) -> None:
        """To the programs that it has started too."""
        with contextlib.suppress(OSError):
            os.killpg(self.pid, number)

    def close(self) -> int:
        """Ends it, and returns how many of the bytes sent it has not read."""
        self.signal(signal.SIGKILL)
        unread = len(_available(self._its_socket, self.capacity))
        for end in (self.socket, self._its_socket, self.errors, self._its_errors):
            end.close()
        return unread


def _monitor_environment() -> dict[str, str]:
    """Python's settings are the job's. An arena for each thread would use up a `ulimit -v`, at 64 MB each."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return kept | {"MALLOC_ARENA_MAX": "1"}


def _interpreter_flags() -> list[str]:
    flags = ["-I", "-B"] if sys.dont_write_bytecode else ["-I"]
    return [*flags, "-X", f"pycache_prefix={sys.pycache_prefix}"] if sys.pycache_prefix else flags


def _available(source: socket.socket, limit: int) -> bytes:
    data = b""
    with contextlib.suppress(OSError):
        while len(data) < limit and (piece := source.recv(READ_BYTES, socket.MSG_DONTWAIT)):
            data += piece
    return data
