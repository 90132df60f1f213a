"""The frames that pass between the copier and the monitor, over one socket pair."""

import struct
from enum import IntEnum

HEADER = struct.Struct("!BI")


class Message(IntEnum):
    # From the copier. Numbers are decimal text.
    START = 1
    """Always first. JSON: {"config": as given to the relay, "pid", "wrapper_pid", "started_at", "started_tick",
    "restarts": monitors before, "trainer_pid": as sent with CARRY_ON, else 0}."""
    STDOUT = 2
    STDERR = 3
    MERGED = 4
    """Standard output and standard error, when they go to one place."""
    DROPPED = 5
    """So many bytes of the copy are missing here."""
    BLOCKED = 6
    """1 while the user's side takes no output, 0 when it does again."""
    SIGNAL = 7
    """The job was sent this signal. After EXIT it means: stop waiting."""
    EXIT = 8
    """After the job's last output. JSON: {"returncode": negative for a signal or null if unseen, "cpu_seconds"}."""
    WRITE_FAILED = 9
    """The user's stream refused the job's output with this errno, such as ENOSPC. Once for each errno."""
    WRAPPER_KILLED = 10
    """The wrapper, with this pid, is dead, and the job runs on."""
    FILE_SHARED = 11
    """Another process has begun to write to the file at this descriptor, which is not read while it does."""

    # From the monitor.
    NOTICE = 20
    """Whole lines for the user's standard error, to be shown between the job's lines."""
    EXTEND = 21
    """After EXIT: wait up to so many more seconds for DONE."""
    STATUS = 22
    """Exit with this code instead of as the job did."""
    DONE = 23
    CARRY_ON = 24
    """After EXIT: this pid, a trainer, was left running. The wrapper may exit, and DONE comes at the trainer's end."""
    CALM = 25
    """1 while routine output may wait longer, 0 when it no longer may."""


def frame(message: Message, payload: bytes | bytearray = b"") -> bytes:
    return HEADER.pack(message, len(payload)) + payload


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[Message, bytes]]:
        self._buffer += data
        frames, start = [], 0
        while len(self._buffer) - start >= HEADER.size:
            message, length = HEADER.unpack_from(self._buffer, start)
            end = start + HEADER.size + length
            if end > len(self._buffer):
                break
            frames.append((Message(message), bytes(self._buffer[end - length : end])))
            start = end
        del self._buffer[:start]
        return frames
