"""The folder through which `sidecar-capture`, in the trainer's container, speaks to `attach --captured`.

Only the trainer's side writes, and it never waits for the reader. Standard library only: this runs beside the job.
"""

import contextlib
import fcntl
import json
import os
from typing import NamedTuple

LOG, OLD_LOG, STATE = "output.log", "output.log.1", "job.json"
MAX_LOG_BYTES = 16 << 20
STATE_BYTES = 256
"""The state is padded and rewritten in place, so that a full volume cannot keep the exit status out."""


class CapturedState(NamedTuple):
    pid: int
    pid_namespace: str
    signal: int | None = None
    """The last signal that told the job to end."""
    returncode: int | None = None
    """-N for a death by signal N."""
    dropped_bytes: int = 0
    """Output for which the volume had no room."""
    rotated_bytes: int = 0
    """Output that was logged before the current log began."""


def pid_namespace() -> str:
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def read_state(folder: str) -> tuple[CapturedState, bool] | None:
    """The state and whether its writer lives, or None if there is none to be read just now."""
    try:
        with open(os.path.join(folder, STATE), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                alive = False
            except BlockingIOError:
                alive = True
            return CapturedState(**json.loads(file.read(STATE_BYTES))), alive
    except (OSError, ValueError, TypeError):
        return None


class FolderWriter:
    """Writes the folder. It holds a lock on the state for life, so the kernel itself announces its death."""

    def __init__(self, folder: str, pid: int) -> None:
        """Raises OSError if the folder cannot be written. Nothing else here raises."""
        self._log_path, self._old_log_path = os.path.join(folder, LOG), os.path.join(folder, OLD_LOG)
        self._log: int | None = None
        self._log_bytes = 0
        self._state = CapturedState(pid, pid_namespace())
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._log_path)  # an earlier job's
        draft = os.path.join(folder, f".{STATE}")
        self.state_file = _create(draft)
        fcntl.flock(self.state_file, fcntl.LOCK_EX)
        self._write_state()
        os.replace(draft, os.path.join(folder, STATE))

    def resume(self) -> None:
        """In a new process: goes on from wherever the last one that wrote the folder had got to."""
        with contextlib.suppress(OSError, ValueError):
            self._state = CapturedState(**json.loads(os.pread(self.state_file, STATE_BYTES, 0)))
            self._log = os.open(self._log_path, os.O_WRONLY | os.O_APPEND)
            self._log_bytes = os.fstat(self._log).st_size

    def close(self) -> None:
        """Announces the job's end, though other processes may hold the state for a while yet."""
        fcntl.flock(self.state_file, fcntl.LOCK_UN)

    def note(self, **changes: int) -> None:
        with contextlib.suppress(OSError):
            self._state = self._state._replace(**changes)  # type: ignore[arg-type]
            self._write_state()

    def append(self, data: bytes) -> None:
        if self._log_bytes + len(data) > MAX_LOG_BYTES:
            # At a line's end if there is one, so that no message is cut in two.
            cut = data.rfind(b"\n", 0, MAX_LOG_BYTES - self._log_bytes) + 1
            data = data[self._write(data[:cut]) :]
            self._rotate()
        if data := data[self._write(data) :]:
            # The volume is full, and a job's last words matter more than its first.
            self._rotate()
            self._discard_old_log()
            if dropped := len(data) - self._write(data):
                self.note(dropped_bytes=self._state.dropped_bytes + dropped)

    def _write(self, data: bytes) -> int:
        try:
            if self._log is None:
                self._log = _create(self._log_path)
            written = os.write(self._log, data)
        except OSError:
            return 0
        self._log_bytes += written
        return written

    def _rotate(self) -> None:
        if self._log is not None and self._log_bytes:
            self.note(rotated_bytes=self._state.rotated_bytes + self._log_bytes)
            log, self._log, self._log_bytes = self._log, None, 0
            self._discard_old_log()
            with contextlib.suppress(OSError):
                os.close(log)
                os.replace(self._log_path, self._old_log_path)

    def _discard_old_log(self) -> None:
        with contextlib.suppress(OSError):
            os.truncate(self._old_log_path, 0)  # a slow reader that holds it open must not hold its room too
            os.unlink(self._old_log_path)

    def _write_state(self) -> None:
        os.pwrite(self.state_file, json.dumps(self._state._asdict()).encode().ljust(STATE_BYTES), 0)


def _create(path: str) -> int:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.fchmod(descriptor, 0o644)  # whatever the umask: the sidecar may be another user
    return descriptor
