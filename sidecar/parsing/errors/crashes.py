"""Finds the faulting frame in what a crash prints: the fault handler's dump, or a native stack trace."""

import re

from msgspec.structs import replace

from sidecar.observations.errors import Elaboration, Finding
from sidecar.parsing.errors.finding import with_frame
from sidecar.parsing.errors.frames import PrintedFrame, native_frame, python_frame
from sidecar.parsing.errors.line import LogLine

MAX_STRAY_LINES = 8
NATIVE_HEADER = "C++ Traceback (most recent call last)"

_THREAD = re.compile(r"(?:(?P<current>Current thread)|Thread) 0x|Stack \(most recent call first\)")


class CrashTrace:
    """Starts with a crash's message, and reads the frames below it. Paddle prints them above, innermost last."""

    def __init__(self) -> None:
        self._finding: Finding | None = None
        self._frame: PrintedFrame | None = None
        self._told: PrintedFrame | None = None
        self._thread: str | None = None
        self._settled = False
        self._lines_left = MAX_STRAY_LINES

    @property
    def over(self) -> bool:
        return self._lines_left <= 0

    def adopt(self, finding: Finding) -> Finding:
        """Takes a message of this crash, and returns it with the frame if that is known by now."""
        self._lines_left = MAX_STRAY_LINES
        if self._finding and finding.kind is self._finding.kind:
            finding = replace(finding, traceback_id=self._finding.traceback_id)
        if self._finding is None or finding.priority < self._finding.priority:
            self._finding = finding
        return with_frame(finding, self._frame)

    def elaborations(self) -> list[Elaboration]:
        if not self._finding or not self._frame or self._frame is self._told:
            return []
        self._told = self._frame
        return [Elaboration(finding=with_frame(self._finding, self._frame))]

    def read(self, line: LogLine) -> bool:
        """Whether the line is part of the trace."""
        if thread := _THREAD.search(line.text):
            self._start_thread(current=bool(thread["current"]))
        elif self._thread and (frame := python_frame(line)):
            self._offer(frame)
        elif frame := native_frame(line):
            if frame.own and not self._thread:
                self._settled &= self._finding is not None
                self._offer(frame)
        else:
            self._lines_left -= 1
            return False
        self._lines_left = MAX_STRAY_LINES
        return True

    def _start_thread(self, *, current: bool) -> None:
        """Without a current thread, the fault was outside Python; the main thread, listed last, says the most."""
        if self._thread in ("current", "past"):
            self._thread, self._settled = "past", True
        else:
            self._thread, self._settled, self._frame = "current" if current else "other", False, None

    def _offer(self, frame: PrintedFrame) -> None:
        if not self._settled and (frame.own or not self._frame):
            self._frame, self._settled = frame, frame.own
