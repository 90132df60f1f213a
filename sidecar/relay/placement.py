"""Decides where a notice goes among the job's bytes. No I/O: the time is handed in."""

import re

# How long a notice waits for the job to end or redraw its line, before the line is ended for it.
BAR_PATIENCE_SECONDS = 1.0
TERMINAL_PATIENCE_SECONDS = 2.0
FILE_PATIENCE_SECONDS = 8.0  # longer, since a line in a file cannot be drawn again
MAX_WAITING_BYTES = 256 * 1024
REMEMBERED_BYTES = 16 * 1024
MAX_DISPLAY_ROWS = 100
ROWS_PRINTED_ABOVE_A_DISPLAY = 3

ERASE_BELOW = b"\x1b[J"
_REDRAW = re.compile(rb"\r(?=[^\r\n])")
_COLOUR = re.compile(rb"\x1b\[[0-9;:]*m")
_OTHER_ESCAPE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-ln-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x07")
_CURSOR_UP = re.compile(rb"\x1b\[(\d{0,3})[AF]")
_CLIMB = re.compile(rb"(?:\x1b\[\d{0,3}[AF](?:\r|\x1b\[\d?K)*)+")


class Placement:
    """Give it all that goes to the stream, and write what it returns."""

    def __init__(self, *, terminal: bool) -> None:
        self._terminal = terminal
        self._recent = bytearray()
        self.waiting = b""
        """The notices that have no place yet."""
        self._waiting_since = 0.0
        self._job_ended = False

    def output(self, data: bytes) -> tuple[bytes, bytes, bytes]:
        """The job's bytes up to their first line end or redraw, the waiting notices, and the job's other bytes."""
        cut = self._first_gap(data) if self.waiting else None
        if cut is None:
            return self._remember(data), b"", b""
        return self._remember(data[:cut]), self._place(redraw=False), self._remember(data[cut:])

    def resume_after(self, tail: bytes) -> None:
        """For a stream that the job writes by itself: `tail` is how the stream ends now."""
        self._recent[:] = tail

    def add(self, notice: bytes, now: float) -> None:
        if not self.waiting:
            self._waiting_since = now
        if notice and len(self.waiting) < MAX_WAITING_BYTES:
            self.waiting += notice if notice.endswith(b"\n") else notice + b"\n"

    def end_of_job(self) -> None:
        self._job_ended = True

    def due_at(self) -> float | None:
        """When `overdue` will have something, unless the job makes a gap before."""
        return self._waiting_since + self._patience() if self.waiting else None

    def overdue(self, now: float) -> bytes:
        due = self.due_at()
        return self._place(redraw=self._terminal and not self._job_ended) if due is not None and now >= due else b""

    def _patience(self) -> float:
        if self._job_ended:
            return 0.0
        if self._display_rows():
            return BAR_PATIENCE_SECONDS
        if not self._mid_line():
            return 0.0
        if b"\r" in self._line():
            return BAR_PATIENCE_SECONDS
        return TERMINAL_PATIENCE_SECONDS if self._terminal else FILE_PATIENCE_SECONDS

    def _first_gap(self, data: bytes) -> int | None:
        # In a display of several rows, a line end is the middle of the picture.
        line_end = 0 if self._display_rows() else data.find(b"\n") + 1
        redraw = _REDRAW.search(data, 0, line_end or len(data))
        return redraw.start() if redraw else line_end or None

    def _place(self, *, redraw: bool) -> bytes:
        text, self.waiting = self.waiting, b""
        if rows := 0 if self._job_ended else self._display_rows():
            # The job's next frame climbs so many rows and paints over them: let it have empty ones.
            text = ERASE_BELOW + text + b"\n" * rows
        if self._mid_line():
            text = b"\n" + text + (self._last_drawing() if redraw else b"")
        return self._remember(text)

    def _remember(self, data: bytes) -> bytes:
        self._recent += data[-REMEMBERED_BYTES:]
        del self._recent[:-REMEMBERED_BYTES]
        return data

    def _line(self) -> bytes:
        return bytes(self._recent[self._recent.rfind(b"\n") + 1 :])

    def _mid_line(self) -> bool:
        if not self._terminal:
            return bool(self._line())
        climbed_back = _CURSOR_UP.search(self._line())
        return bool(climbed_back or _COLOUR.sub(b"", self._last_drawing()).strip(b"\r"))

    def _last_drawing(self) -> bytes:
        """What shows the unfinished line again, with no effect on the rest of the screen."""
        line = _OTHER_ESCAPE.sub(b"", self._line())
        return line[line.rstrip(b"\r").rfind(b"\r") + 1 :]

    def _display_rows(self) -> int:
        """How far up the job moves the cursor to redraw (Rich, nested tqdm bars), or 0 if it has stopped doing so."""
        climbs = list(_CLIMB.finditer(self._recent)) if self._terminal else []
        if not climbs:
            return 0
        rows = sum(int(count or 1) for count in _CURSOR_UP.findall(climbs[-1].group()))
        still_shown = self._recent.count(b"\n", climbs[-1].end()) <= rows + ROWS_PRINTED_ABOVE_A_DISPLAY
        return min(rows, MAX_DISPLAY_ROWS) if still_shown else 0
