"""Talks to the process that calls NVML, and never waits for it longer than asked."""

import contextlib
import importlib.util
import os
import select
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from msgspec import Struct, json

from sidecar.model import GpuReading

READ_BYTES = 1 << 16
MAX_REPLIES_AT_ONCE = 10_000

Question = tuple[Literal["start", "measure", "processes", "drain"], int | None]
"""What is asked, and of which GPU."""


class Device(Struct, frozen=True):
    index: int
    uuid: str
    name: str | None = None
    mig_instances: dict[str, int] | None = None
    """GPU instance ids by MIG UUID; None unless the GPU is in MIG mode."""
    reports_xids: bool = True
    """False without the privileges to hear of a MIG instance's, too."""


class Inventory(Struct, tag=True):
    driver: str | None
    devices: list[Device]
    unreadable: dict[int, str]


class Unavailable(Struct, tag=True):
    error: str
    absent: bool
    """There is no driver, as opposed to one that does not work."""


class Measured(Struct, tag=True):
    reading: GpuReading
    lost: str | None
    failing: str | None = None
    """The error with which every call failed, if the driver gave no reason."""
    events_fail: bool = False
    instance_memory: dict[int, tuple[int, int]] = {}
    """Used and total bytes, by MIG instance."""


class Processes(Struct, tag=True):
    index: int
    pids: list[int] | None


class XidEvent(Struct, frozen=True, tag=True):
    index: int
    code: int
    instance: int | None


class Drained(Struct, tag=True):
    pass


Reply = Inventory | Unavailable | Measured | Processes | XidEvent | Drained


class Nvml:
    """Starts the worker process, sends it questions and collects its replies.

    A thread would not do: one that is stuck inside the driver keeps its whole process from ending.
    """

    def __init__(self) -> None:
        binding = importlib.util.find_spec("pynvml")
        if binding is None or binding.origin is None:
            raise ModuleNotFoundError("the nvidia-ml-py package is not installed")
        worker = Path(__file__).with_name("nvml_worker.py")
        questions, self._questions = os.pipe()
        self._replies, replies = os.pipe()
        try:
            # It holds none of the user's streams, so nobody waits for it either.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", worker, Path(binding.origin).parent],
                stdin=questions,
                stdout=replies,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:
            self._close_pipes()
            raise
        finally:
            os.close(questions)
            os.close(replies)
        self._readable = select.poll()
        self._readable.register(self._replies, select.POLLIN)
        self._decoder: json.Decoder[Reply] = json.Decoder(Reply)
        self._partial = b""
        self._waiting_since = time.monotonic()
        self.unanswered: deque[Question] = deque([("start", None)])
        self.ended = False

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._waiting_since if self.unanswered else 0.0

    def ask(self, questions: Iterable[Question]) -> None:
        if not self.unanswered:
            self._waiting_since = time.monotonic()
        asked = list(questions)
        self.unanswered += asked
        with contextlib.suppress(BrokenPipeError):
            os.write(self._questions, "".join(f"{what} {gpu}\n" for what, gpu in asked).encode())

    def replies(self, timeout: float) -> list[Reply]:
        """All that has arrived, after waiting up to `timeout` seconds for the open questions."""
        deadline = time.monotonic() + timeout
        replies: list[Reply] = []
        while not self.ended and len(replies) < MAX_REPLIES_AT_ONCE:
            wait = max(0.0, deadline - time.monotonic()) if self.unanswered else 0.0
            if not self._readable.poll(wait * 1000):
                break
            data = os.read(self._replies, READ_BYTES)
            self.ended = not data
            *lines, self._partial = (self._partial + data).split(b"\n")
            for reply in map(self._decoder.decode, lines):
                replies.append(reply)
                if not isinstance(reply, XidEvent):
                    self.unanswered.popleft()
                    self._waiting_since = time.monotonic()
        return replies

    def close(self) -> None:
        self._process.kill()
        self._close_pipes()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)

    def _close_pipes(self) -> None:
        os.close(self._questions)
        os.close(self._replies)
